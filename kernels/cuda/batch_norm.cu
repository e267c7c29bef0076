// Batch norm over the channels of an NHWC array, which is (rows, channels) to these kernels.
// Threads   Each keeps one pack of channels for several rows, so it works out their factors once.
//           Sums over the rows are laid out as in lines.cuh.
// Pooling   With kPool, a row is a window of a max pool going forward, and a cell going back; see
//           small_window.cuh. Without it, kWindow makes each pixel an image of its own.
#include "lines.cuh"
#include "normaliser.cuh"
#include "small_window.cuh"

// Moments whose lanes share their count.
template <class Real, int kWidth>
struct Tally {
  using V = Vec<Real, kWidth>;
  Real count;
  V mean, m2;

  PYCNN_INLINE static Tally of(const Moments<V>& all) { return {all.count[0], all.mean, all.m2}; }
  PYCNN_INLINE Moments<V> moments() const { return {V(count), mean, m2}; }
};

template <class T, int kWidth, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void moments(Lines<Index> lines, const T* x, Real* mean,
                                                  Real* var, void* partials, int* tickets) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  using Found = Tally<Real, kWidth>;
  const LineGroup<Index> group(lines, false);

  V pivot(0), sum(0), squares(0);
  Real count = 0;
  group.for_each([&](const auto& place) { return Pack<T, kWidth>::load(x + place.at * kWidth); },
                 [&](const auto& pack, const auto&) {
                   if (count == 0) pivot = pack.values();
                   const V gap = pack.values() - pivot;
                   sum = sum + gap;
                   squares = squares + gap * gap;
                   count += 1;
                 });

  const Found none{0, V(0), V(0)};
  Found found = count ? Found::of(Moments<V>::around(pivot, V(count), sum, squares)) : none;
  const auto merge = [](const Found& a, const Found& b) {
    return Found::of(a.moments().merged(b.moments()));
  };
  if (!group.gather(found, none, partials, tickets, merge)) return;
  const V variance = found.moments().variance();
  L::store(mean + group.line * kWidth, found.count ? found.mean : variance);  // no rows: both NaN
  L::store(var + group.line * kWidth, variance);
}

// So many `threads` take turns at the rows of each pack of channels.
template <class Index>
struct RowPartition {
  Index rows, threads;
  int channels;
};

template <int kWidth, class Index>
struct Share {
  Index first_row;
  int channel;

  PYCNN_INLINE explicit Share(const RowPartition<Index>& partition) {
    const Index thread = thread_in_grid<Index>(), packs = partition.channels / kWidth;
    first_row = thread / packs;
    channel = thread % packs * kWidth;
  }

  // Calls use(load(pixel), pixel) for each of this thread's rows, in images of these extents.
  template <int kAtOnce, int kHeight, int kAcross, class Load, class Use>
  PYCNN_INLINE void for_each(const RowPartition<Index>& partition, Load load, Use use) const {
    if (first_row >= partition.threads) return;
    const auto pixel = [&](Index row) {
      return pixel_of<kHeight, kAcross>(row, channel, partition.channels);
    };
    in_batches<kAtOnce>(
        first_row, partition.threads, partition.rows,
        [&](Index row, int) { return load(pixel(row)); },
        [&](const auto& loaded, Index row, int) { use(loaded, pixel(row)); });
  }
};

// Null where they are not tracked.
template <class Real>
struct Running {
  Real *mean, *var;
  long long* batches;
  Real momentum, count;
};

template <class T, int kWidth, class Index, bool kPool, Window kWindow, bool kKeyed,
          Activation kActivation, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void normalise(RowPartition<Index> partition, const T* x,
                                                    Statistics<Real> statistics,
                                                    Running<Real> running,
                                                    ActivationData<T> activation, T* y,
                                                    unsigned char* mask) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  struct Loaded {
    Taps<T, kWidth, kWindow> x;
    ActivationInputs<T, kWidth, kActivation> inputs;
  };
  const Share<kWidth, Index> share(partition);
  const int c = share.channel;
  const Normaliser<Real, kWidth> normalised(statistics, c);

  share.template for_each<ceil_div(kBatch, kWindow.taps()), kWindow.rows.out, kWindow.cols.out>(
      partition,
      [&](const Pixel<Index>& own) {
        Loaded loaded;
        loaded.x.load(x, own, partition.channels);
        loaded.inputs.load(activation, own.at);
        return loaded;
      },
      [&](const Loaded& loaded, const Pixel<Index>& own) {
        V value = normalised(loaded.x.packs[0].values());
        if constexpr (kPool) {
          const auto best = loaded.x.template max<kKeyed>(
              own, [&](const V& tap) { return rounded<T>(normalised(tap)); });
          L::store(mask + own.at, best.tap);
          value = best.value;
        }
        const auto activated = loaded.inputs.activate(value);
        L::store(y + own.at, activated.value);
        activated.store_second(activation, own.at);
      });

  if (running.mean && share.first_row == 0) {
    V kept_mean = L::load(running.mean + c), kept_var = L::load(running.var + c);
    track_statistics(kept_mean, kept_var, normalised.mean, L::load(statistics.var + c),
                     V(running.count), V(running.momentum));
    L::store(running.mean + c, kept_mean);
    L::store(running.var + c, kept_var);
  }
  if (running.batches && thread_in_grid<Index>() == 0) ++*running.batches;
}

template <class T>
struct Backward {
  const T* dy;
  const unsigned char* mask;
  const T* x;
};

// A cell of x with its gradient.
template <class T, int kWidth, bool kPool, Window kWindow>
struct Gradients : Cell<T, kWidth, kWindow, kPool> {
  using Base = Cell<T, kWidth, kWindow, kPool>;
  static constexpr int kAtOnce = ceil_div(kBatch, Base::kPixels);
  Pack<T, kWidth> x[Base::kPixels];

  template <class Index>
  PYCNN_INLINE void load(const Backward<T>& inputs, const Pixel<Index>& own, int channels) {
    Base::for_each_pixel(own, channels, [&](int pixel, Index at) {
      x[pixel] = Pack<T, kWidth>::load(inputs.x + at);
    });
    Base::load(inputs.dy, inputs.mask, own, channels, 1);
  }
};

// With an activation's gradient, which a pool never has, it stores that as dx and sums it.
template <class T, int kWidth, class Index, bool kPool, Window kWindow, Activation kActivation,
          class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void normalise_backward_sums(
    Lines<Index> lines, Backward<T> inputs, Statistics<Real> statistics, Real* dgamma, Real* dbeta,
    T* dx, ActivationData<T> activation, void* partials, int* tickets) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  using G = Gradients<T, kWidth, kPool, kWindow>;
  struct Loaded {
    G cell;
    ActivationInputs<T, kWidth, kActivation> inputs;
  };
  const LineGroup<Index> group(lines, false);
  const int c = group.real ? group.line * kWidth : 0, channels = lines.inner * kWidth;
  const Normaliser<Real, kWidth, kActivation.reads_z> normalised(statistics, c);
  const auto cell_at = [&](const auto& place) {
    return pixel_of<G::kDown, G::kAcross>(place.position, c, channels);
  };

  const GradientSums<V> none{V(0), V(0)};
  GradientSums<V> sums = none;
  group.template for_each<G::kAtOnce>(
      [&](const auto& place) {
        Loaded loaded;
        loaded.cell.load(inputs, cell_at(place), channels);
        loaded.inputs.load(activation, cell_at(place).at);
        return loaded;
      },
      [&](const Loaded& loaded, const auto& place) {
        G::for_each_pixel(cell_at(place), channels, [&](int pixel, Index at) {
          const V x = loaded.cell.x[pixel].values();
          V dy = loaded.cell.gradient(pixel);
          if constexpr (kActivation.results) {
            dy = rounded<T>(loaded.inputs.activate(dy, normalised(x)).value);
            L::store(dx + at, dy);
          }
          sums = sums + GradientSums<V>{dy, dy * (x - normalised.mean)};
        });
      });

  if (group.gather(sums, none, partials, tickets)) statistics.store(sums, c, dgamma, dbeta);
}

template <class T, int kWidth, class Index, bool kPool, Window kWindow, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void normalise_backward(RowPartition<Index> partition,
                                                             Backward<T> inputs,
                                                             Statistics<Real> statistics,
                                                             const Real* dgamma, const Real* dbeta,
                                                             T* dx, Real count, bool frozen) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  using G = Gradients<T, kWidth, kPool, kWindow>;
  const Share<kWidth, Index> share(partition);
  const int c = share.channel;
  const BatchNormBackward<V> backward(
      L::load(statistics.mean + c), statistics.template inverse<kWidth>(c),
      L::load(statistics.gamma + c), L::load(dgamma + c), L::load(dbeta + c), V(count), frozen);

  share.template for_each<G::kAtOnce, G::kDown, G::kAcross>(
      partition,
      [&](const Pixel<Index>& own) {
        G cell;
        cell.load(inputs, own, partition.channels);
        return cell;
      },
      [&](const G& cell, const Pixel<Index>& own) {
        G::for_each_pixel(own, partition.channels, [&](int pixel, Index at) {
          L::store(dx + at, backward.dx(cell.gradient(pixel), cell.x[pixel].values()));
        });
      });
}

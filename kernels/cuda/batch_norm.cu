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

// Rows are dealt out in chunks, in which so many `threads` take turns until each has had `each`.
template <class Index>
struct RowPartition {
  Index rows;
  int threads, each, channels;
};

// The first blocks take the last rows. Those are what the kernel before has left in L2, and the
// kernel after then finds its first rows there.
template <int kWidth, class Index>
struct Share {
  Index first_row, end;
  int channel;

  PYCNN_INLINE explicit Share(const RowPartition<Index>& partition) {
    using Unsigned = Conditional<sizeof(Index) == 4, unsigned, unsigned long long>;
    const Unsigned thread = Unsigned(gridDim.x - 1 - blockIdx.x) * kBlock + threadIdx.x;
    const unsigned packs = partition.channels / kWidth, threads = partition.threads;
    const Unsigned turn = thread / packs, start = turn / threads * threads * partition.each;
    end = min(start + threads * partition.each, Unsigned(partition.rows));
    first_row = start + turn % threads;
    channel = thread % packs * kWidth;
  }

  // Calls use(factors, load(pixel), pixel) for each of this thread's rows, in images of these
  // extents. The first loads are in flight while `prepare` fetches and works out the factors.
  template <int kAtOnce, int kHeight, int kAcross, class Prepare, class Load, class Use>
  PYCNN_INLINE void for_each(const RowPartition<Index>& partition, Prepare prepare, Load load,
                             Use use) const {
    if (first_row >= end) return;
    Index first = first_row;
    const auto in_batch = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const Index row = first + i * partition.threads; row < end)
          visit(i, pixel_of<kHeight, kAcross>(row, channel, partition.channels));
      }
    };
    decltype(load(Pixel<Index>{})) loaded[kAtOnce];
    const auto load_one = [&](int i, const Pixel<Index>& own) { loaded[i] = load(own); };
    in_batch(load_one);
    const auto factors = prepare();
#pragma unroll 1
    for (;; in_batch(load_one)) {
      in_batch([&](int i, const Pixel<Index>& own) { use(factors, loaded[i], own); });
      if ((first += kAtOnce * partition.threads) >= end) return;
    }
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

  share.template for_each<ceil_div(kBatch, kWindow.taps()), kWindow.rows.out, kWindow.cols.out>(
      partition, [&] { return Normaliser<Real, kWidth>(statistics, c); },
      [&](const Pixel<Index>& own) {
        Loaded loaded;
        loaded.x.load(x, own, partition.channels);
        loaded.inputs.load(activation, own.at);
        return loaded;
      },
      [&](const auto& normalised, const Loaded& loaded, const Pixel<Index>& own) {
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

  if (const Index own = thread_in_grid<Index>() * kWidth;
      running.mean && own < partition.channels) {
    V kept_mean = L::load(running.mean + own), kept_var = L::load(running.var + own);
    track_statistics(kept_mean, kept_var, L::load(statistics.mean + own),
                     L::load(statistics.var + own), V(running.count), V(running.momentum));
    L::store(running.mean + own, kept_mean);
    L::store(running.var + own, kept_var);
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
  const auto prepare = [&] {
    return BatchNormBackward<V>(
        L::load(statistics.mean + c), statistics.template inverse<kWidth>(c),
        L::load(statistics.gamma + c), L::load(dgamma + c), L::load(dbeta + c), V(count), frozen);
  };

  share.template for_each<G::kAtOnce, G::kDown, G::kAcross>(
      partition, prepare,
      [&](const Pixel<Index>& own) {
        G cell;
        cell.load(inputs, own, partition.channels);
        return cell;
      },
      [&](const auto& backward, const G& cell, const Pixel<Index>& own) {
        G::for_each_pixel(own, partition.channels, [&](int pixel, Index at) {
          L::store(dx + at, backward.dx(cell.gradient(pixel), cell.x[pixel].values()));
        });
      });
}

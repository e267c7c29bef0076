// Batch norm over the channels of an NHWC array, which is (rows, channels) to these kernels.
// Threads   Each keeps one pack of channels for several rows, so it works out their factors once.
//           Sums over the rows are laid out as in lines.cuh.
// Pooling   2x2 windows side by side; an odd last row or column of the image belongs to none.
#include "lines.cuh"

#include "../common/elementwise.h"
#include "../common/normalisation.h"
#include "../common/pooling.h"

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
  int channels, height, width;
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

  // Calls use(load(row, at), at) for each of this thread's rows; `at` is its element in that row.
  template <int kAtOnce, class Load, class Use>
  PYCNN_INLINE void for_each(const RowPartition<Index>& partition, Load load, Use use) const {
    if (first_row >= partition.threads) return;
    const auto at = [&](Index row) { return row * partition.channels + channel; };
    in_batches<kAtOnce>(
        first_row, partition.threads, partition.rows,
        [&](Index row, int) { return load(row, at(row)); },
        [&](const auto& loaded, Index row, int) { use(loaded, at(row)); });
  }
};

template <class Real>
struct Statistics {
  const Real *mean, *var, *gamma;
  Real eps;
};

template <class Real>
struct Running {
  Real *mean, *var;  // null if they are not tracked
  Real momentum, count;
};

// With kPool, the partition's rows are the pooled pixels.
template <class T, int kWidth, bool kResidual, bool kPool, Activation kActivation, class Index,
          class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void normalise(RowPartition<Index> partition, const T* x,
                                                    Statistics<Real> statistics, const Real* beta,
                                                    const T* residual, Running<Real> running, T* y,
                                                    unsigned char* mask) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  constexpr int kTaps = kPool ? 4 : 1;
  struct Taps {
    Pack<T, kWidth> x[kTaps], residual[kTaps];
  };
  const Share<kWidth, Index> share(partition);
  const int c = share.channel;

  const V mean = L::load(statistics.mean + c), var = L::load(statistics.var + c);
  const V scale = L::load(statistics.gamma + c) * inverse_deviation(var, V(statistics.eps));
  const V shift = L::load(beta + c);

  const auto load = [&](Index row, Index at) {
    if constexpr (kPool) {
      const Index across = partition.width / 2, down = partition.height / 2, line = row / across;
      const Index top = line / down * partition.height + line % down * 2;
      at = (top * partition.width + row % across * 2) * partition.channels + c;
    }
    Taps taps;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const Index from = at + Index(tap / 2 * partition.width + tap % 2) * partition.channels;
      taps.x[tap] = Pack<T, kWidth>::load(x + from);
      if constexpr (kResidual) taps.residual[tap] = Pack<T, kWidth>::load(residual + from);
    }
    return taps;
  };
  share.template for_each<kBatch / kTaps>(partition, load, [&](const Taps& taps, Index at) {
    const auto normalised = [&](int tap) {
      V value = batch_norm(taps.x[tap].values(), mean, scale, shift);
      if constexpr (kResidual) value = value + taps.residual[tap].values();
      return kPool ? rounded<T>(value) : value;
    };
    Argmax<V> best{normalised(0), V(0)};
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) best.consider(normalised(tap), tap);
    L::store(y + at, activate(kActivation, best.value));
    if constexpr (kPool) L::store(mask + at, best.tap);
  });

  if (running.mean && share.first_row == 0) {
    V kept_mean = L::load(running.mean + c), kept_var = L::load(running.var + c);
    track_statistics(kept_mean, kept_var, mean, L::load(statistics.var + c), V(running.count),
                     V(running.momentum));
    L::store(running.mean + c, kept_mean);
    L::store(running.var + c, kept_var);
  }
}

// A pack of x with its gradient, which behind a pool is routed from the pooled one.
template <class T, int kWidth, bool kPooled>
struct Gradient {
  using V = Vec<Accumulator<T>, kWidth>;
  Pack<T, kWidth> x, source;
  Pack<unsigned char, kWidth> mask;
  int tap;  // -1 outside every window

  PYCNN_INLINE V dy() const {
    if constexpr (kPooled)
      return routed(source.values(), mask.template values<Accumulator<T>>(), tap);
    else
      return source.values();
  }
};

template <class T>
struct Backward {
  const T* dy;
  const unsigned char* mask;
  const T* x;

  template <int kWidth, bool kPooled, class Index>
  PYCNN_INLINE auto load(const RowPartition<Index>& partition, Index row, Index at) const {
    Gradient<T, kWidth, kPooled> loaded;
    loaded.x = Pack<T, kWidth>::load(x + at);
    if constexpr (kPooled) {
      const int across = partition.width / 2, down = partition.height / 2;
      const Index line = row / partition.width, image = line / partition.height;
      const int w = row - line * partition.width, h = line - image * partition.height;
      const bool inside = h / 2 < down && w / 2 < across;
      const Index window = inside ? (image * down + h / 2) * across + w / 2 : 0;
      at += (window - row) * partition.channels;
      loaded.tap = inside ? h % 2 * 2 + w % 2 : -1;
      loaded.mask = Pack<unsigned char, kWidth>::load(mask + at);
    }
    loaded.source = Pack<T, kWidth>::load(dy + at);
    return loaded;
  }
};

template <class T, int kWidth, bool kPooled, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void normalise_backward_sums(
    Lines<Index> lines, RowPartition<Index> partition, Backward<T> inputs,
    Statistics<Real> statistics, Real* dgamma, Real* dbeta, void* partials, int* tickets) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  struct Sums {
    V dy, dy_centred;

    PYCNN_INLINE Sums operator+(const Sums& other) const {
      return {dy + other.dy, dy_centred + other.dy_centred};
    }
  };
  const LineGroup<Index> group(lines, false);
  const Index c = group.real ? group.line * kWidth : 0;
  const V mean = L::load(statistics.mean + c);

  const Sums none{V(0), V(0)};
  Sums sums = none;
  group.for_each(
      [&](const auto& place) {
        return inputs.template load<kWidth, kPooled>(partition, place.position, place.at * kWidth);
      },
      [&](const auto& loaded, const auto&) {
        const V dy = loaded.dy();
        sums = sums + Sums{dy, dy * (loaded.x.values() - mean)};
      });

  if (!group.gather(sums, none, partials, tickets)) return;
  L::store(dgamma + c,
           sums.dy_centred * inverse_deviation(L::load(statistics.var + c), V(statistics.eps)));
  L::store(dbeta + c, sums.dy);
}

template <class T, int kWidth, bool kPooled, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void normalise_backward(RowPartition<Index> partition,
                                                             Backward<T> inputs,
                                                             Statistics<Real> statistics,
                                                             const Real* dgamma, const Real* dbeta,
                                                             bool frozen, T* dx) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const Share<kWidth, Index> share(partition);
  const int c = share.channel;
  const BatchNormBackward<V> backward(
      L::load(statistics.mean + c),
      inverse_deviation(L::load(statistics.var + c), V(statistics.eps)),
      L::load(statistics.gamma + c), L::load(dgamma + c), L::load(dbeta + c), V(partition.rows),
      frozen);

  share.template for_each<kBatch>(
      partition,
      [&](Index row, Index at) {
        return inputs.template load<kWidth, kPooled>(partition, row, at);
      },
      [&](const auto& loaded, Index at) {
        L::store(dx + at, backward.dx(loaded.dy(), loaded.x.values()));
      });
}

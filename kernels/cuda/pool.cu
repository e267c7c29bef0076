// Pooling of NHWC images, its gradients, and indexing by a max pool's indices.
// Threads   One for each pack of channels that is written. Gradients gather, so nothing is atomic.
// Requires  channels % kWidth == 0.
#include "flat.cuh"

#include "../common/pooling.h"

template <class Index>
struct Pixel {
  Index at;     // of this thread's pack
  Index image;  // of the same channels at the first pixel of this image on the pool's other side
  int row, column;
};

// Calls visit(window, pixel) unless this thread is beyond the last of `size` elements.
template <Window kWindow, bool kOutput, int kWidth, class Index, class Visit>
PYCNN_INLINE void at_own_pixel(Index size, int channels, Visit visit) {
  wait_for_earlier_kernels();
  constexpr Window window = kWindow;
  constexpr Axis rows = window.rows, cols = window.cols;
  constexpr int kHeight = kOutput ? rows.out : rows.size, kAcross = kOutput ? cols.out : cols.size;
  constexpr Index kOtherPixels =
      kOutput ? Index(rows.size) * cols.size : Index(rows.out) * cols.out;
  using Unsigned = Either<sizeof(Index) == 4, unsigned, unsigned long long>;

  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= size) return;
  const Unsigned pixel = Unsigned(at) / unsigned(channels), row = pixel / kAcross;
  const Index image =
      Index(row / kHeight) * kOtherPixels * channels + (at - Index(pixel) * channels);
  visit(window, Pixel<Index>{at, image, int(row % kHeight), int(pixel % kAcross)});
}

template <class T, int kWidth, Window kWindow, class Index, class Mask>
__global__ __launch_bounds__(kBlock) void max_pool(Index size, int channels, const T* x, T* y,
                                                   Mask* mask) {
  at_own_pixel<kWindow, true, kWidth>(size, channels, [&](const Window& window, auto own) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    const auto best = max_pool_at(lanes, window, channels, x + own.image, own.row, own.column);
    lanes.store(y + own.at, best.value);
    lanes.store(mask + own.at, best.tap);
  });
}

template <class T, int kWidth, Window kWindow, class Index, class Mask>
__global__ __launch_bounds__(kBlock) void max_pool_backward(Index size, int channels, const T* dy,
                                                            const Mask* mask, T* dx) {
  at_own_pixel<kWindow, false, kWidth>(size, channels, [&](const Window& window, auto own) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    lanes.store(dx + own.at, max_pool_grad_at(lanes, window, channels, dy + own.image,
                                              mask + own.image, own.row, own.column));
  });
}

template <class T, int kWidth, Window kWindow, class Index>
__global__ __launch_bounds__(kBlock) void avg_pool(Index size, int channels, const T* x, T* y,
                                                   int divisor) {
  at_own_pixel<kWindow, true, kWidth>(size, channels, [&](const Window& window, auto own) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    lanes.store(y + own.at,
                avg_pool_at(lanes, window, channels, divisor, x + own.image, own.row, own.column));
  });
}

template <class T, int kWidth, Window kWindow, class Index>
__global__ __launch_bounds__(kBlock) void avg_pool_backward(Index size, int channels, const T* dy,
                                                            T* dx, int divisor) {
  at_own_pixel<kWindow, false, kWidth>(size, channels, [&](const Window& window, auto own) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    lanes.store(dx + own.at, avg_pool_grad_at(lanes, window, channels, divisor, dy + own.image,
                                              own.row, own.column));
  });
}

template <Window kWindow, class Index, class Mask>
__global__ __launch_bounds__(kBlock) void pool_indices(Index size, int channels, const Mask* mask,
                                                       long long* indices) {
  at_own_pixel<kWindow, true, 1>(size, channels, [&](const Window& window, auto own) {
    indices[own.at] = pool_index(window, own.row, own.column, mask[own.at]);
  });
}

// `count` indices into each channel's `size` values, in arrays of (n, count or size, channels).
template <class Index>
struct Planes {
  Index indices, count, size, channels;

  // Where element `at` of the indices points, or -1 if it is out of range.
  PYCNN_INLINE Index target(Index at, long long index, long long* fault) const {
    if (!in_range(index, size, fault)) return -1;
    return (at / channels / count * size + Index(index)) * channels + at % channels;
  }
};

template <class T, class Index>
__global__ __launch_bounds__(kBlock) void take(Planes<Index> planes, const T* x,
                                               const long long* indices, long long* fault, T* y) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>();
  if (at >= planes.indices) return;
  const Index from = planes.target(at, indices[at], fault);
  y[at] = from < 0 ? T(0) : x[from];
}

// Scatter, in two steps. Each place, at first -1, learns the last element that points to it.
template <class Index>
__global__ __launch_bounds__(kBlock) void claim(Planes<Index> planes, const long long* indices,
                                                long long* fault, Index* winners) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>();
  if (at >= planes.indices) return;
  const Index to = planes.target(at, indices[at], fault);
  if (to >= 0) atomicMax(winners + to, at);
}

template <class T, class Index>
__global__ __launch_bounds__(kBlock) void collect(Index size, const T* x, const Index* winners,
                                                  T* y) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>();
  if (at < size) y[at] = winners[at] < 0 ? T(0) : x[winners[at]];
}

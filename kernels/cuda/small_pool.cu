// Max and average pooling with windows so small that a thread has all its loads in flight at once.
// Requires  fixed strides, no dilation, channels % kWidth == 0. Only a max pool has a mask.
#include "pixels.cuh"

#include "../common/pooling.h"

// A thread writes one pack of y.
template <class T, int kWidth, Window kWindow, class Index, bool kMax>
__global__ __launch_bounds__(kBlock) void small_pool(Index size, int channels, const T* x, T* y,
                                                     unsigned char* mask, int divisor) {
  wait_for_earlier_kernels();
  using L = Lanes<Accumulator<T>, kWidth>;
  using V = typename L::Vector;
  constexpr Window window = kWindow;
  constexpr Axis rows = window.rows, cols = window.cols;

  at_own_pixel<rows.out, cols.out, kWidth>(size, channels, [&](const Pixel<Index>& own) {
    const int top = rows.start(own.row), left = cols.start(own.column);
    const V nothing(kMax ? -infinity<Accumulator<T>>() : 0);
    const T* corner = x + place_in(own, rows.size, cols.size, channels, top, left);
    Pack<T, kWidth> taps[window.taps()];
#pragma unroll
    for (int tap = 0; tap < window.taps(); ++tap) {
      const int r = tap / cols.taps, s = tap % cols.taps;
      taps[tap] = Pack<T, kWidth>::of(nothing);
      if (rows.inside(top + r) && cols.inside(left + s))
        taps[tap] = Pack<T, kWidth>::load(corner + Index(r * cols.size + s) * channels);
    }

    // Padding never wins, so a window of -inf keeps its first real tap.
    Argmax<V> best{nothing, V(max(-top, 0) * cols.taps + max(-left, 0))};
    V sum(0);
#pragma unroll
    for (int tap = 0; tap < window.taps(); ++tap) {
      best.consider(taps[tap].values(), tap);
      sum = sum + taps[tap].values();
    }
    if constexpr (kMax) {
      L::store(y + own.at, best.value);
      L::store(mask + own.at, best.tap);
    } else {
      L::store(y + own.at, sum * (V(1) / V(pool_divisor(window, divisor, own.row, own.column))));
    }
  });
}

// A thread writes one cell of dx: the stride x stride pixels at the corner of window (row, column).
// The windows that cover them start there or a few cells before, always at the same taps.
template <class T, int kWidth, Window kWindow, class Index, bool kMax>
__global__ __launch_bounds__(kBlock) void small_pool_backward(Index size, int channels, const T* dy,
                                                              T* dx, const unsigned char* mask,
                                                              int divisor) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  constexpr Window window = kWindow;
  constexpr Axis rows = window.rows, cols = window.cols;
  constexpr int kDown = ceil_div(rows.size + rows.pad, rows.stride);
  constexpr int kAcross = ceil_div(cols.size + cols.pad, cols.stride);
  constexpr int kWide = ceil_div(cols.taps, cols.stride);
  constexpr int kReaders = ceil_div(rows.taps, rows.stride) * kWide;

  at_own_pixel<kDown, kAcross, kWidth>(size, channels, [&](const Pixel<Index>& own) {
    Pack<T, kWidth> gradients[kReaders] = {};
    Pack<unsigned char, kWidth> masks[kReaders] = {};
    Real shares[kReaders] = {};
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      const int p = own.row - reader / kWide, q = own.column - reader % kWide;
      if (unsigned(p) >= rows.out || unsigned(q) >= cols.out) continue;
      const Index at = place_in(own, rows.out, cols.out, channels, p, q);
      gradients[reader] = Pack<T, kWidth>::load(dy + at);
      if constexpr (kMax)
        masks[reader] = Pack<unsigned char, kWidth>::load(mask + at);
      else
        shares[reader] = Real(1) / pool_divisor(window, divisor, p, q);
    }

#pragma unroll
    for (int pixel = 0; pixel < rows.stride * cols.stride; ++pixel) {
      const int down = pixel / cols.stride, right = pixel % cols.stride;
      V sum(0);
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) {
        const int r = reader / kWide * rows.stride + down, s = reader % kWide * cols.stride + right;
        if (r >= rows.taps || s >= cols.taps) continue;
        const V gradient = gradients[reader].values();
        sum =
            sum + (kMax ? routed(gradient, masks[reader].template values<Real>(), r * cols.taps + s)
                        : gradient * V(shares[reader]));
      }
      const int h = rows.start(own.row) + down, w = cols.start(own.column) + right;
      if (rows.inside(h) && cols.inside(w))
        L::store(dx + place_in(own, rows.size, cols.size, channels, h, w), sum);
    }
  });
}

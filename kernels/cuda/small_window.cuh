// Pooling windows so small that a thread has all its loads in flight at once.
// Requires  fixed strides, no dilation, channels % kWidth == 0.
#pragma once

#include "expression.cuh"
#include "pixels.cuh"

#include "../common/pooling.h"

// The packs under the window of one output. Those in the padding are zero.
template <class T, int kWidth, Window kWindow>
struct Taps {
  using V = Vec<Accumulator<T>, kWidth>;
  Pack<T, kWidth> packs[kWindow.taps()];

  template <class Index>
  PYCNN_INLINE void load(const T* x, const Pixel<Index>& own, int channels) {
    constexpr Axis rows = kWindow.rows, cols = kWindow.cols;
    const T* corner = x + place_in(own, rows.size, cols.size, channels, rows.start(own.row),
                                   cols.start(own.column));
#pragma unroll
    for (int tap = 0; tap < rows.taps * cols.taps; ++tap) {
      const Index pixel = tap / cols.taps * cols.size + tap % cols.taps;
      packs[tap] = {};
      if (inside(own, tap)) packs[tap] = Pack<T, kWidth>::load(corner + pixel * channels);
    }
  }

  // Of value_of(tap). The first real tap always enters, so a window of -inf has a real winner.
  template <bool kKeyed, class Index, class Value>
  PYCNN_INLINE Argmax<V> max(const Pixel<Index>& own, Value value_of) const {
    constexpr Axis rows = kWindow.rows, cols = kWindow.cols;
    const int first = (rows.pad ? ::max(-rows.start(own.row), 0) * cols.taps : 0) +
                      (cols.pad ? ::max(-cols.start(own.column), 0) : 0);
    KeyedArgmax<V, kKeyed> best(V(0), V(-infinity<Accumulator<T>>()), first);
#pragma unroll
    for (int tap = 0; tap < rows.taps * cols.taps; ++tap) {
      if (!inside(own, tap)) continue;
      const V value = value_of(packs[tap].values());
      if (tap == first) best.value = value;
      best.consider(value, key_of<kKeyed>(value), tap);
    }
    return best.result();
  }

  template <class Index>
  PYCNN_INLINE static bool inside(const Pixel<Index>& own, int tap) {
    const auto along = [](Axis axis, int o, int step) {
      const bool always = axis.input(0, step) >= 0 && axis.input(axis.out - 1, step) < axis.size;
      return always || axis.inside(axis.input(o, step));
    };
    return along(kWindow.rows, own.row, tap / kWindow.cols.taps) &&
           along(kWindow.cols, own.column, tap % kWindow.cols.taps);
  }
};

// The gradient of a cell: the stride x stride pixels at the corner of window (row, column).
// The windows that cover them start there or a few cells before, always at the same taps.
template <class T, int kWidth, Window kWindow, bool kMax>
struct Cell {
  using Real = Accumulator<T>;
  using V = Vec<Real, kWidth>;
  static constexpr int kDown = ceil_div(kWindow.rows.size + kWindow.rows.pad, kWindow.rows.stride);
  static constexpr int kAcross =
      ceil_div(kWindow.cols.size + kWindow.cols.pad, kWindow.cols.stride);
  static constexpr int kPixels = kWindow.rows.stride * kWindow.cols.stride;
  static constexpr int kWide = ceil_div(kWindow.cols.taps, kWindow.cols.stride);
  static constexpr int kReaders = ceil_div(kWindow.rows.taps, kWindow.rows.stride) * kWide;

  Pack<T, kWidth> gradients[kReaders];
  Pack<unsigned char, kWidth> masks[kReaders];
  Real shares[kReaders];

  template <class Index>
  PYCNN_INLINE void load(const T* dy, const unsigned char* mask, const Pixel<Index>& own,
                         int channels, int divisor) {
    constexpr Window window = kWindow;
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      const int p = own.row - reader / kWide, q = own.column - reader % kWide;
      gradients[reader] = {}, masks[reader] = {}, shares[reader] = 0;
      if (unsigned(p) >= window.rows.out || unsigned(q) >= window.cols.out) continue;
      const Index at = place_in(own, window.rows.out, window.cols.out, channels, p, q);
      gradients[reader] = Pack<T, kWidth>::load(dy + at);
      if constexpr (kMax)
        masks[reader] = Pack<unsigned char, kWidth>::load(mask + at);
      else
        shares[reader] = Real(1) / pool_divisor(window, divisor, p, q);
    }
  }

  PYCNN_INLINE V gradient(int pixel) const {
    constexpr Axis rows = kWindow.rows, cols = kWindow.cols;
    if constexpr (!kMax && rows.taps * cols.taps * kPixels == 1)
      return gradients[0].values() * V(shares[0]);
    V sum(0);
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      const int r = reader / kWide * rows.stride + pixel / cols.stride;
      const int s = reader % kWide * cols.stride + pixel % cols.stride;
      if (r >= rows.taps || s >= cols.taps) continue;
      const V dy = gradients[reader].values();
      sum = sum + (kMax ? routed(dy, masks[reader].template values<Real>(), r * cols.taps + s)
                        : dy * V(shares[reader]));
    }
    return sum;
  }

  // Calls visit(pixel, its element in x) for those that are in the image.
  template <class Index, class Visit>
  PYCNN_INLINE static void for_each_pixel(const Pixel<Index>& own, int channels, Visit visit) {
    constexpr Axis rows = kWindow.rows, cols = kWindow.cols;
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const int h = rows.start(own.row) + pixel / cols.stride;
      const int w = cols.start(own.column) + pixel % cols.stride;
      if (rows.inside(h) && cols.inside(w))
        visit(pixel, place_in(own, rows.size, cols.size, channels, h, w));
    }
  }
};

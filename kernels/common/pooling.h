// Pooling at one pixel, for the few channels in `lanes`. Pointers address the first of those
// channels in one image, and `channels` is the distance between pixels. Gradients gather from the
// windows that cover their pixel, so nothing is summed atomically or in a varying order.
#pragma once

#include "window.h"

// A running maximum and its tap. The first maximum wins, but a NaN beats everything before it.
template <class V>
struct Argmax {
  V value, tap;

  PYCNN_INLINE void consider(V candidate, int candidate_tap) {
    const auto wins = (candidate > value) | (candidate != candidate);
    value = select(wins, candidate, value);
    tap = select(wins, V(candidate_tap), tap);
  }
};

// The part of a pooled gradient that belongs to one tap.
template <class V>
PYCNN_INLINE V routed(V dy, V mask, int tap) {
  return select(mask == V(tap), dy, V(0));
}

// Calls visit(tap, input pixel) for each real pixel in the window of output (p, q).
template <class Visit>
PYCNN_INLINE void for_each_tap(const Window& window, int p, int q, Visit visit) {
  const Axis &rows = window.rows, &cols = window.cols;
  for (int r = 0; r < rows.length(p); ++r) {
    for (int s = 0; s < cols.length(q); ++s) {
      const int h = rows.input(p, r), w = cols.input(q, s);
      if (rows.inside(h) && cols.inside(w)) visit(r * cols.taps + s, 1LL * h * cols.size + w);
    }
  }
}

// Calls visit(tap, p, q) for each output whose window holds input (h, w).
template <class Visit>
PYCNN_INLINE void for_each_reader(const Window& window, int h, int w, Visit visit) {
  const Axis &rows = window.rows, &cols = window.cols;
  const int last_p = rows.last_reader(h), first_q = cols.first_reader(w),
            last_q = cols.last_reader(w);
  for (int p = rows.first_reader(h); p <= last_p; ++p) {
    for (int q = first_q; q <= last_q; ++q) {
      const int r = rows.tap(p, h), s = cols.tap(q, w);
      if (r >= 0 && s >= 0) visit(r * cols.taps + s, p, q);
    }
  }
}

template <class Lanes, class T, class V = typename Lanes::Vector>
PYCNN_INLINE Argmax<V> max_pool_at(Lanes lanes, const Window& window, int channels, const T* x,
                                   int p, int q) {
  Argmax<V> best{V(0), V(0)};
  bool first = true;  // the first real pixel always enters, so a window of -inf has a real tap
  for_each_tap(window, p, q, [&](int tap, long long pixel) {
    const V value = lanes.load(x + pixel * channels);
    if (first)
      best = {value, V(tap)};
    else
      best.consider(value, tap);
    first = false;
  });
  return best;
}

template <class Lanes, class T, class Mask, class V = typename Lanes::Vector>
PYCNN_INLINE V max_pool_grad_at(Lanes lanes, const Window& window, int channels, const T* dy,
                                const Mask* mask, int h, int w) {
  V sum(0);
  for_each_reader(window, h, w, [&](int tap, int p, int q) {
    const long long at = (1LL * p * window.cols.out + q) * channels;
    sum = sum + routed(lanes.load(dy + at), lanes.load(mask + at), tap);
  });
  return sum;
}

// PyTorch's index of the pixel that a tap of output (p, q) reads.
PYCNN_INLINE long long pool_index(const Window& window, int p, int q, int tap) {
  const Axis &rows = window.rows, &cols = window.cols;
  return 1LL * rows.input(p, tap / cols.taps) * cols.size + cols.input(q, tap % cols.taps);
}

// What an average is divided by: one of these counts, or else the positive number given.
constexpr int kCountPadded = 0, kCountPixels = -1;

PYCNN_INLINE int pool_divisor(const Window& window, int divisor, int p, int q) {
  if (divisor > 0) return divisor;
  const auto count = [&](const Axis& axis, int o) {
    const int margin = divisor == kCountPadded ? axis.pad : 0;
    const int begin = axis.start(o), end = begin + axis.length(o);
    return (end < axis.size + margin ? end : axis.size + margin) -
           (begin > -margin ? begin : -margin);
  };
  return count(window.rows, p) * count(window.cols, q);
}

template <class Lanes, class T, class V = typename Lanes::Vector>
PYCNN_INLINE V avg_pool_at(Lanes lanes, const Window& window, int channels, int divisor, const T* x,
                           int p, int q) {
  // Compensated, as a global pool's window can hold millions of pixels.
  V sum(0), lost(0);
  for_each_tap(window, p, q, [&](int, long long pixel) {
    const V term = lanes.load(x + pixel * channels), next = sum + term;
    lost = lost + ((sum - next) + term);
    sum = next;
  });
  return (sum + select(lost == lost, lost, V(0))) / V(pool_divisor(window, divisor, p, q));
}

template <class Lanes, class T, class V = typename Lanes::Vector>
PYCNN_INLINE V avg_pool_grad_at(Lanes lanes, const Window& window, int channels, int divisor,
                                const T* dy, int h, int w) {
  V sum(0);
  for_each_reader(window, h, w, [&](int, int p, int q) {
    const V share = lanes.load(dy + (1LL * p * window.cols.out + q) * channels);
    sum = sum + share / V(pool_divisor(window, divisor, p, q));
  });
  return sum;
}

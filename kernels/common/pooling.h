// Pooling at one pixel, for the few channels in `lanes`. Pointers address the first of those
// channels in one image, and `channels` is the distance between pixels.
#pragma once

#include "window.h"

// A running maximum and its tap. The first maximum wins, but a NaN beats everything before it.
template <class V>
struct Argmax {
  V value, tap;

  // Tells which lanes it wins.
  template <class Tap>
  PYCNN_INLINE auto consider(V candidate, Tap candidate_tap) {
    const auto wins = (candidate > value) | (candidate != candidate);
    value = select(wins, candidate, value);
    tap = select(wins, V(candidate_tap), tap);
    return wins;
  }
};

// The same by a key, which each candidate has beside its value. Without kKeyed, the two are one.
template <class V, bool kKeyed>
struct KeyedArgmax {
  Argmax<V> keys;
  V value;

  template <class Tap>
  PYCNN_INLINE KeyedArgmax(V first, V key, Tap tap) : keys{key, V(tap)}, value(first) {}

  template <class Tap>
  PYCNN_INLINE void consider(V candidate, V key, Tap tap) {
    value = select(keys.consider(key, tap), candidate, value);
  }

  PYCNN_INLINE Argmax<V> result() const { return {kKeyed ? value : keys.value, keys.tap}; }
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

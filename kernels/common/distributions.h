// Uniform, normal and whole random numbers, from the counter-based generator.
#pragma once

#include "random.h"

// Independent streams of 32-bit words for the elements that share the high half of an index.
struct RandomStreams {
  Key keys[4];

  PYCNN_INLINE RandomStreams(Key key, long long index) {
    for (int i = 0; i < 4; ++i) keys[i] = draw_key(key, 4 * (index >> 32) + i);
  }

  // An element has two 64-bit numbers, 0 and 1.
  PYCNN_INLINE Key bits(int number, unsigned index) const {
    return Key(random32(keys[2 * number], index)) << 32 | random32(keys[2 * number + 1], index);
  }

  // In [0, 1), from as many of the leading bits as a Real holds exactly.
  template <class Real>
  PYCNN_INLINE Real uniform(int number, unsigned index) const {
    if constexpr (sizeof(Real) == 8)
      return Real((long long)(bits(number, index) >> 11)) * 0x1p-53;
    else
      return Real(random24(keys[2 * number], index)) * 0x1p-24f;
  }

  // In [low, last]: the high half of the 128-bit product of the bits and the range.
  PYCNN_INLINE long long integer(unsigned index, long long low, long long last) const {
    const Key a = bits(0, index), b = Key(last) - Key(low) + 1;
    const Key a0 = unsigned(a), a1 = a >> 32, b0 = unsigned(b), b1 = b >> 32;
    const Key middle = a1 * b0 + (a0 * b0 >> 32), carry = (a0 * b1 + unsigned(middle)) >> 32;
    return Key(low) + a1 * b1 + (middle >> 32) + carry;
  }
};

// sin(x) / x for |x| <= pi / 2, by its Taylor series from term kTerm on, to the precision of Real.
template <class Real, int kTerm = 1, class V>
PYCNN_INLINE V sinc_series(V square) {
  if constexpr (kTerm > (sizeof(Real) == 8 ? 10 : 6)) {
    return V(1);
  } else {
    const V factor = square * V(Real(1. / (2 * kTerm * (2 * kTerm + 1))));
    return V(1) - factor * sinc_series<Real, kTerm + 1>(square);
  }
}

// The Box-Muller transform of two uniform numbers. Half a turn gives the sine its whole range.
template <class Real, class V>
PYCNN_INLINE V standard_normal(V first, V second) {
  constexpr Real kHalfStep = sizeof(Real) == 8 ? 0x1p-54 : 0x1p-25;  // centres the angles on zero
  const V angle = (second - V(0.5f) + V(kHalfStep)) * V(Real(3.141592653589793));
  return sqrt(V(-2) * log(V(1) - first)) * angle * sinc_series<Real>(angle * angle);
}

struct RandomScaling {
  double shift, scale, limit;

  template <class V>
  PYCNN_INLINE V operator()(V z) const {
    const V value = V(shift) + V(scale) * z;
    return select(value < V(limit), value, V(limit));
  }
};

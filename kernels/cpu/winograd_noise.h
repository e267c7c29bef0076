// Quantising leaves noise in a result, in proportion to the quanta of its two factors and whatever
// the result's own size. So one rule holds in every pass: each row and each column of results must
// be *clear*, which is kMargin times as large as its noise, or else be computed directly.
#pragma once

#include <span>

#include "simd.h"

namespace VARIANT {

// The noise is reckoned for random factors. The worst patterns double it.
constexpr double kMargin = 100;

// Rounding the factors to bfloat16 has left errors in proportion to a sum's terms. So a filter's
// results may be up to this many times too small, if its terms are clear. Without batch norm, a
// layer's inputs are mostly their mean, on which many filters cancel so far.
constexpr double kCancelling = 3;

// The energy of independent errors.
struct Noise {
  double sum = 0, largest = 0;

  void add(Noise other) { sum += other.sum, largest = std::max(largest, other.largest); }
  void add(double part) { add({part, part}); }

  // Where one part makes most of it, too few errors average out, so that part counts three times.
  double bound() const { return sum + 2 * largest; }
};

inline Noise noise_of(std::span<const Real> quanta) {
  Noise noise;
  for (const double quantum : quanta) noise.add(quantum * quantum);
  return noise;
}

// Results with noise of this energy are clear if, times this scale, their squares add up to 1.
inline Real clear_scale(double noise) {
  return std::min<double>(1 / (kMargin * std::sqrt(noise)), std::numeric_limits<Real>::max());
}

PYCNN_INLINE Real total(Vec values) {
  return across_lanes(values, [](Vec a, Vec b) { return a + b; }).lanes[0];
}

PYCNN_INLINE Real least(Vec values) { return across_lanes(values, fast_min).lanes[0]; }

}  // namespace VARIANT

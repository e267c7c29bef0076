// Winograd's minimal filtering at six points: 0, +a, -a, +b, -b and infinity. Six inputs give
// 7 - R outputs of an R-tap filter, so one set of transforms serves F(4, 3) and F(2, 5):
//   y  = sum_powers(evaluate(w)  * transform_input(x), kScales)
//   dw = sum_powers(evaluate(dy) * transform_input(x), kScales)
#pragma once

#include <array>

#include "simd.h"

namespace VARIANT {

constexpr int kPoints = 6;

template <size_t n>
using Vecs = std::array<Vec, n>;
using PerPoint = std::array<double, kPoints>;

// Closer to 1 than the customary 1 and 2, these points round several times less.
constexpr double kA = 0.625, kB = 1.5, kAA = kA * kA, kBB = kB * kB;

// The reciprocal of each point's Lagrange denominator.
constexpr double kScaleA = 1 / (2 * kAA * (kAA - kBB)), kScaleB = 1 / (2 * kBB * (kBB - kAA));
constexpr PerPoint kScales = {1 / (kAA * kBB), kScaleA, kScaleA, kScaleB, kScaleB, 1};

PYCNN_INLINE constexpr double power(double base, int exponent) {
  double result = 1;
  for (; exponent > 0; --exponent) result *= base;
  return result;
}

// Each result weights x by the coefficients of the polynomial that vanishes at the other points.
PYCNN_INLINE Vecs<kPoints> transform_input(const Vecs<kPoints>& x) {
  const Vec even_a = x[4] - Vec(kBB) * x[2], odd_a = x[3] - Vec(kBB) * x[1];
  const Vec even_b = x[4] - Vec(kAA) * x[2], odd_b = x[3] - Vec(kAA) * x[1];
  const auto end = [&](int i) PYCNN_ALWAYS_INLINE {
    return x[i + 4] - Vec(kAA + kBB) * x[i + 2] + Vec(kAA * kBB) * x[i];
  };
  return {end(0),
          even_a + Vec(kA) * odd_a,
          even_a - Vec(kA) * odd_a,
          even_b + Vec(kB) * odd_b,
          even_b - Vec(kB) * odd_b,
          end(1)};
}

// The polynomial with these coefficients, at each point.
template <size_t n>
PYCNN_INLINE Vecs<kPoints> evaluate(const Vecs<n>& coefficients) {
  const auto half = [&](double point, auto parity) PYCNN_ALWAYS_INLINE {
    Vec sum = coefficients[parity] * Vec(power(point, parity));
    unroll<(n - parity - 1) / 2>([&](auto i) PYCNN_ALWAYS_INLINE {
      sum += coefficients[2 * i + 2 + parity] * Vec(power(point, 2 * i + 2 + parity));
    });
    return sum;
  };
  constexpr std::integral_constant<int, 0> even;
  constexpr std::integral_constant<int, 1> odd;
  return {coefficients[0],
          half(kA, even) + half(kA, odd),
          half(kA, even) - half(kA, odd),
          half(kB, even) + half(kB, odd),
          half(kB, even) - half(kB, odd),
          coefficients[n - 1]};
}

// The transpose of `evaluate`: result i is the sum of each value times its scale and its point
// to the power i. Opposite points have the same scale.
template <size_t n>
PYCNN_INLINE Vecs<n> sum_powers(const Vecs<kPoints>& values, const PerPoint& scales) {
  const Vec at_a[] = {values[1] + values[2], values[1] - values[2]};
  const Vec at_b[] = {values[3] + values[4], values[3] - values[4]};
  Vecs<n> sums;
  unroll<n>([&](auto i) {
    constexpr double a = power(kA, i), b = power(kB, i);
    sums[i] = Vec(a * scales[1]) * at_a[i % 2] + Vec(b * scales[3]) * at_b[i % 2];
  });
  sums[0] += Vec(scales[0]) * values[0];
  sums[n - 1] += Vec(scales[5]) * values[5];
  return sums;
}

constexpr auto kInput = [](const auto& x) PYCNN_ALWAYS_INLINE { return transform_input(x); };
constexpr auto kEvaluate = [](const auto& coefficients)
                               PYCNN_ALWAYS_INLINE { return evaluate(coefficients); };

// The most by which a filter with coefficients of these sizes, applied at that stride, can multiply
// a signal's norm. Quantising divides it out, so that no point's values can overflow.
constexpr double gain(const PerPoint& sizes, int stride) {
  PerPoint phases{};
  for (int i = 0; i < kPoints; ++i) phases[i % stride] += sizes[i];
  double squares = 0, root = 1;
  for (const double phase : phases) squares += phase * phase;
  for (int i = 0; i < 32; ++i) root = (root + squares / root) / 2;  // std::sqrt is not constexpr
  return kNarrow ? root : 1;
}

constexpr PerPoint input_gains(int stride) {
  const double end = gain({kAA * kBB, 0, kAA + kBB, 0, 1}, stride),
               a = gain({kA * kBB, kBB, kA, 1}, stride), b = gain({kB * kAA, kAA, kB, 1}, stride);
  return {end, a, a, b, b, end};
}

constexpr PerPoint evaluation_gains(int n) {
  PerPoint a{}, b{};
  for (int i = 0; i < n; ++i) a[i] = power(kA, i), b[i] = power(kB, i);
  return {1, gain(a, n), gain(a, n), gain(b, n), gain(b, n), 1};
}

// The scales for the products of two factors that were divided by these gains.
constexpr PerPoint scales_undoing(const PerPoint& first, const PerPoint& second) {
  PerPoint scales = kScales;
  for (int i = 0; i < kPoints; ++i) scales[i] *= first[i] * second[i];
  return scales;
}

// Applies a transform of n values down the columns of get(i, j), then along the rows, and calls
// put(i, j, value) with each result.
template <size_t n, class Transform, class Get, class Put>
PYCNN_INLINE void transform_square(Transform transform, Get get, Put put) {
  Vecs<n> line;
  decltype(transform(line)) columns[n];
  constexpr int m = std::size(decltype(transform(line)){});
  unroll<n>([&](auto j) {
    unroll<n>([&](auto i) { line[i] = get(i, j); });
    columns[j] = transform(line);
  });
  unroll<m>([&](auto i) {
    unroll<n>([&](auto j) { line[j] = columns[j][i]; });
    const auto row = transform(line);
    unroll<m>([&](auto j) { put(i, j, row[j]); });
  });
}

}  // namespace VARIANT

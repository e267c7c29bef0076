// Winograd's minimal filtering at six points: 0, +a, -a, +b, -b and infinity. Six inputs give
// 7 - R outputs of an R-tap filter, so one set of transforms serves F(4, 3) and F(2, 5):
//   y  = sum_powers(scale * evaluate(w)  * transform_input(x))
//   dw = sum_powers(scale * evaluate(dy) * transform_input(x))
#pragma once

#include <array>

#include "simd.h"

namespace VARIANT {

constexpr int kPoints = 6;

template <size_t n>
using Vecs = std::array<Vec, n>;

// Closer to 1 than the customary 1 and 2, these points round several times less.
constexpr double kA = 0.625, kB = 1.5, kAA = kA * kA, kBB = kB * kB;

// The reciprocal of each point's Lagrange denominator.
constexpr double kScaleA = 1 / (2 * kAA * (kAA - kBB)), kScaleB = 1 / (2 * kBB * (kBB - kAA));
constexpr double kScales[kPoints] = {1 / (kAA * kBB), kScaleA, kScaleA, kScaleB, kScaleB, 1};

constexpr double power(double base, int exponent) {
  return exponent ? base * power(base, exponent - 1) : 1;
}

// Each result weights x by the coefficients of the polynomial that vanishes at the other points.
PYCNN_INLINE Vecs<kPoints> transform_input(const Vecs<kPoints>& x) {
  const Vec even_a = x[4] - Vec(kBB) * x[2], odd_a = x[3] - Vec(kBB) * x[1];
  const Vec even_b = x[4] - Vec(kAA) * x[2], odd_b = x[3] - Vec(kAA) * x[1];
  const auto end = [&](int i) {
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
  const auto half = [&](double point, auto parity) {
    Vec sum = coefficients[parity] * Vec(power(point, parity));
    unroll<(n - parity - 1) / 2>([&](auto i) {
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

// The transpose of `evaluate`: result i is the sum of each value times its point to the power i.
template <size_t n>
PYCNN_INLINE Vecs<n> sum_powers(const Vecs<kPoints>& values) {
  const Vec at_a[] = {values[1] + values[2], values[1] - values[2]};
  const Vec at_b[] = {values[3] + values[4], values[3] - values[4]};
  Vecs<n> sums;
  unroll<n>([&](auto i) {
    constexpr double a = power(kA, i), b = power(kB, i);
    sums[i] = Vec(a) * at_a[i % 2] + Vec(b) * at_b[i % 2];
  });
  sums[0] += values[0];
  sums[n - 1] += values[5];
  return sums;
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

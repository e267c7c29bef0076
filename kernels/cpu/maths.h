// Elementary functions of vectors: short polynomials for float, the C library lane by lane
// otherwise.
#pragma once

#include "simd.h"

namespace VARIANT {

constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr bool kSingle = std::is_same_v<Real, float>;

template <class Function, class... Vecs>
PYCNN_INLINE Vec lanewise(Function function, Vecs... args) {
  Native result;
  for (int i = 0; i < kLanes; ++i) result[i] = Real(function(args.lanes[i]...));
  return result;
}

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
PYCNN_INLINE Vec polynomial(Vec x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest)) return Vec(c0) + x * polynomial(x, rest...);
  return Vec(c0);
}

PYCNN_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return Native(_mm512_sqrt_ps(x.lanes));
#elif defined(__AVX2__)
  return Native(_mm256_sqrt_ps(x.lanes));
#else
  return lanewise([](Real lane) { return std::sqrt(lane); }, x);
#endif
}

PYCNN_INLINE Vec rsqrt(Vec x) { return Vec(1) / sqrt(x); }

PYCNN_INLINE Vec pow(Vec base, Vec exponent) {
  return lanewise([](Real a, Real b) { return std::pow(a, b); }, base, exponent);
}

PYCNN_INLINE Vec fmod(Vec a, Vec b) {
  return lanewise(
      []<class Number>(Number x, Number y) {
        if constexpr (std::is_integral_v<Number>)
          return y == 0 || y == -1 ? 0 : x % y;  // either could trap
        else
          return std::fmod(x, y);
      },
      a, b);
}

// To the nearest whole number, and ties to even.
PYCNN_INLINE Vec rint(Vec x) {
#if defined(__AVX512F__)
  return Native(_mm512_roundscale_ps(x.lanes, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Native(_mm256_round_ps(x.lanes, _MM_FROUND_TO_NEAREST_INT));
#else
  return lanewise([](Real lane) { return std::rint(lane); }, x);
#endif
}

PYCNN_INLINE Vec floor(Vec x) {
  const Vec nearest = rint(x);
  return select(nearest > x, nearest - Vec(1), nearest);
}

// ln 2, split so that a small whole number times the first part is exact.
constexpr double kLn2High = 0.693359375, kLn2Low = 0.6931471805599453 - kLn2High;
constexpr double kLog2E = 1.4426950408889634;
constexpr int kMantissaBits = 23, kExponentBias = 127;

// 2^n e^r, with |r| at most ln(2) / 2.
PYCNN_INLINE Vec exp(Vec x) {
  if constexpr (!kSingle) return lanewise([](Real lane) { return std::exp(lane); }, x);
  x = fast_max(Vec(-105), fast_min(Vec(89), x));
  const Vec rounder(1.5 * (1 << kMantissaBits));  // adding it leaves a whole number in the low bits
  const Vec shifted = x * Vec(kLog2E) + rounder, n = shifted - rounder;
  const Vec r = x - n * Vec(kLn2High) - n * Vec(kLn2Low);
  const Vec series = polynomial(r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
#ifdef __AVX512F__
  return Native(_mm512_scalef_ps(series.lanes, n.lanes));
#endif
  // Scaling in two halves reaches the denormals and infinity.
  const Bits whole = Bits(shifted.lanes) - Bits(rounder.lanes), half = whole >> 1;
  const auto two_to = [](Bits power) {
    return Vec(Native((power + kExponentBias) << kMantissaBits));
  };
  return series * two_to(half) * two_to(whole - half);
}

// n ln 2 + 2 atanh((m - 1) / (m + 1)), with x = 2^n m and m within a factor sqrt(2) of 1.
PYCNN_INLINE Vec log(Vec x) {
  if constexpr (!kSingle) return lanewise([](Real lane) { return std::log(lane); }, x);
  const Bits denormal = x < Vec(std::numeric_limits<float>::min());
  const Bits bits = Bits(select(denormal, x * Vec(1 << kMantissaBits), x).lanes) & INT32_MAX;
  const Bits exponent = (bits - Bits(Vec(0.7071067811865476).lanes)) >> kMantissaBits;
  const Vec m = Native(bits - (exponent << kMantissaBits));
  const Vec n =
      Vec(__builtin_convertvector(exponent, Native)) - select(denormal, Vec(kMantissaBits), Vec(0));
  const Vec s = (m - Vec(1)) / (m + Vec(1));
  const Vec series = s * polynomial(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
  const Vec finite = n * Vec(kLn2High) + (series + n * Vec(kLn2Low));
  const Vec undefined =
      select(x == Vec(0), Vec(-kInfinity), Vec(std::numeric_limits<Real>::quiet_NaN()));
  return select(x > Vec(0), select(x == Vec(kInfinity), x, finite), undefined);
}

PYCNN_INLINE Vec expm1(Vec x) {
  if constexpr (!kSingle) return lanewise([](Real lane) { return std::expm1(lane); }, x);
  const Vec near_zero =
      x * polynomial(x, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320);
  return select(x * x < Vec(0.25), near_zero, exp(x) - Vec(1));
}

// The quotient makes up for the rounding of 1 + x.
PYCNN_INLINE Vec log1p(Vec x) {
  const Vec sum = Vec(1) + x;
  return select((sum == Vec(1)) | (x == Vec(kInfinity)), x, log(sum) * (x / (sum - Vec(1))));
}

// The sine of x plus so many quarter turns, from what is left of x after its own quarter turns.
// Pi / 2 is split so that the products are exact; that holds only for a few thousand turns.
template <int kQuarters>
PYCNN_INLINE Vec sine(Vec x) {
  if (!kSingle || across_lanes(select(x * x < Vec(4e7), Vec(0), Vec(1)), fast_max).lanes[0])
    return lanewise([](Real lane) { return kQuarters ? std::cos(lane) : std::sin(lane); }, x);
  const Vec n = rint(x * Vec(0.6366197723675814));
  const Vec r =
      x - n * Vec(1.5703125) - n * Vec(4.837512969970703e-4) - n * Vec(7.549789954891882e-8);
  const Vec odd = r * polynomial(r * r, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880);
  const Vec even = polynomial(r * r, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
  const Bits quarter = __builtin_convertvector(n.lanes, Bits) + kQuarters;
  const Vec value = select((quarter & 1) != 0, even, odd);
  return select((quarter & 2) != 0, -value, value);
}

PYCNN_INLINE Vec sin(Vec x) { return sine<0>(x); }
PYCNN_INLINE Vec cos(Vec x) { return sine<1>(x); }

PYCNN_INLINE Vec tanh(Vec x) {
  if constexpr (!kSingle) return lanewise([](Real lane) { return std::tanh(lane); }, x);
  const Vec near_zero = x * polynomial(x * x, 1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835);
  return select(x * x < Vec(0.09), near_zero, Vec(1) - Vec(2) / (exp(x + x) + Vec(1)));
}

// A minimax rational function, good to 3e-7 of its value. It passes 1 where erf rounds to 1.
PYCNN_INLINE Vec erf(Vec x) {
  if constexpr (!kSingle) return lanewise([](Real lane) { return std::erf(lane); }, x);
  const auto clamped = [](Vec v, int bound) {
    return fast_max(Vec(-bound), fast_min(Vec(bound), v));
  };
  x = clamped(x, 5);
  const Vec above = polynomial(x * x, 1.12837911, 0.191549838, 0.0528753847, 0.00380814169,
                               0.000284687354, 2.02591286e-06);
  const Vec below =
      polynomial(x * x, 1, 0.503089309, 0.114559427, 0.0150550501, 0.00117072102, 3.78318327e-05);
  return clamped(x * above / below, 1);
}

#ifdef STORED

// A Vec whose functions are about to be rounded to 16 bits, so that four digits of them are plenty.
// The ops in common/elementwise.h find these overloads by their argument's type.
struct Rough : Vec {
  using Vec::Vec;
  PYCNN_INLINE Rough(Vec value) : Vec(value) {}
};

// 2^floor(x) times a minimax polynomial of the rest.
PYCNN_INLINE Vec rough_exp2(Vec x) {
  const Vec rest = Native(_mm512_reduce_ps(x.lanes, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
  return Native(
      _mm512_scalef_ps(polynomial(rest, 1, 0.6951171, 0.2276436, 0.0770683).lanes, x.lanes));
}

PYCNN_INLINE Vec rough_inverse(Vec x) { return Native(_mm512_rcp14_ps(x.lanes)); }

PYCNN_INLINE Rough sigmoid(Rough x) { return rough_inverse(Vec(1) + rough_exp2(x * Vec(-kLog2E))); }

PYCNN_INLINE Rough normal_density(Rough x) {
  return Vec(0.3989422804014327) * rough_exp2(x * x * Vec(-kLog2E / 2));
}

// Formula 26.2.16 of Abramowitz and Stegun. Its error shrinks with the tail.
PYCNN_INLINE Rough normal_cdf(Rough x) {
  const Vec t = rough_inverse(Vec(1) + Vec(0.33267) * Native(_mm512_abs_ps(x.lanes)));
  const Vec tail = normal_density(x) * t * polynomial(t, 0.4361836, -0.1201676, 0.937298);
  return select(x < Vec(0), tail, Vec(1) - tail);
}

#else
using Rough = Vec;
#endif

}  // namespace VARIANT

// The factors of a matrix product. A lane holds one Real, or a pair of 16-bit numbers that are
// adjacent along the summed axis, which one instruction multiplies and adds. A Vec then only
// carries their bits.
#pragma once

#include "simd.h"

namespace VARIANT {

// How many factors a lane holds.
constexpr Index kDepth = sizeof(Real) / sizeof(Stored);

// Winograd's factors. They need more than the 8 digits of a bfloat16, so they are scaled integers.
using Quantised = std::conditional_t<kNarrow, int16_t, Real>;

template <class Factor>
PYCNN_INLINE Vec load_factors(const Factor* from) {
  Native lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class Factor>
PYCNN_INLINE void store_factors(Factor* to, Vec factors) {
  std::memcpy(static_cast<void*>(to), &factors.lanes, sizeof factors.lanes);
}

// One lane's factors, in every lane.
template <class Factor>
PYCNN_INLINE Vec broadcast_factors(const Factor* from) {
  std::remove_reference_t<decltype(Bits{}[0])> lane;
  std::memcpy(&lane, from, sizeof lane);
  return Native(Bits{} + lane);
}

// Lane i gets the factors of lane picks[i].
template <class Factor>
PYCNN_INLINE Vec picked_factors(const Factor* from, Bits picks) {
  const Native all = load_factors(from).lanes;
#if defined(__AVX512F__)
  return Native(_mm512_permutexvar_ps(__m512i(picks), all));
#elif defined(__AVX2__)
  return Native(_mm256_permutevar8x32_ps(all, __m256i(picks)));
#else
  Native picked;
  for (int i = 0; i < kLanes; ++i) picked[i] = all[picks[i]];
  return picked;
#endif
}

#ifdef STORED

PYCNN_INLINE __mmask32 factor_mask(Index count) {
  return (1ull << std::min(count, kDepth * kLanes)) - 1;
}

// Up to a vector of factors. Those past `count` are zero, and their memory is never touched.
PYCNN_INLINE Vec load_factors(const Stored* from, Index count) {
  return Native(_mm512_maskz_loadu_epi16(factor_mask(count), from));
}

PYCNN_INLINE void store_factors(Stored* to, Vec factors, Index count) {
  _mm512_mask_storeu_epi16(to, factor_mask(count), __m512i(factors.lanes));
}

// Lane i gets element i of each row. The second row is zeros if it is null.
PYCNN_INLINE Vec interleaved(Lanes lanes, const Stored* first, const Stored* second) {
  constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto row = [&](const Stored* from) {
    return _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(lanes.mask(), from));
  };
  return Native(_mm512_permutex2var_epi16(row(first), __m512i(kLane | (kLane + 32) << 16),
                                          second ? row(second) : _mm512_setzero_si512()));
}

// In assembly, because GCC copies and spills the sums around the intrinsics.
template <class Factor>
PYCNN_INLINE void multiply_add(Native& sums, Vec a, Vec b) {
  if constexpr (std::is_integral_v<Factor>)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a.lanes), "v"(b.lanes));
  else
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a.lanes), "v"(b.lanes));
}

// Adding this leaves the nearest integer in a float's lowest bits.
PYCNN_INLINE Bits quantised(Vec value) { return Bits((value + Vec(0x1.8p23)).lanes); }

// Stores a value as kLanes adjacent factors.
PYCNN_INLINE void store_quantised(Quantised* to, Vec value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtepi32_epi16(__m512i(quantised(value))));
}

// Makes a value factor number kPlace of each lane. The first must be set before the second.
template <int kPlace>
PYCNN_INLINE void set_quantised(Vec& factors, Vec value) {
  constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i bits = __m512i(quantised(value));
  factors = Native(kPlace ? _mm512_mask_permutexvar_epi16(__m512i(factors.lanes), 0xaaaaaaaa,
                                                          __m512i(kLane << 17), bits)
                          : bits);
}

// Factor number kPlace of each lane.
template <int kPlace>
PYCNN_INLINE Vec factor(Vec factors) {
  return Native(kPlace ? Bits(factors.lanes) & ~0xffff : Bits(factors.lanes) << 16);
}

#else

PYCNN_INLINE Vec load_factors(const Real* from, Index count) { return Lanes(count).load(from); }

PYCNN_INLINE void store_factors(Real* to, Vec factors, Index count) {
  Lanes(count).store(to, factors);
}

PYCNN_INLINE Vec interleaved(Lanes lanes, const Real* only, const Real*) {
  return lanes.load(only);
}

template <class Factor>
PYCNN_INLINE void multiply_add(Native& sums, Vec a, Vec b) {
  sums += a.lanes * b.lanes;
}

PYCNN_INLINE void store_quantised(Real* to, Vec value) { store(to, value); }

template <int>
PYCNN_INLINE void set_quantised(Vec& factors, Vec value) {
  factors = value;
}

template <int>
PYCNN_INLINE Vec factor(Vec factors) {
  return factors;
}

#endif

// What multiply_add has summed.
template <class Factor>
PYCNN_INLINE Vec as_reals(Native sums) {
  return std::is_integral_v<Factor> ? __builtin_convertvector(Bits(sums), Native) : sums;
}

// Calls visit(i, count) for each vector of `count` factors from i on.
template <class Visit>
PYCNN_INLINE void for_factors(Index total, Visit visit) {
  constexpr Index kWhole = kDepth * kLanes;
  Index i = 0;
  for (; i + kWhole <= total; i += kWhole) visit(i, kWhole);
  if (i < total) visit(i, total - i);
}

// For runs too short to be worth a call of memcpy.
PYCNN_INLINE void copy_factors(const Stored* from, Index total, Stored* to) {
  for_factors(total, [&](Index i, Index count) {
    store_factors(to + i, load_factors(from + i, count), count);
  });
}

// Writes whole vectors, with zeros past `count`.
PYCNN_INLINE void interleave(const Stored* first, const Stored* second, Index count, Stored* to) {
  for_lanes(count, [&](Lanes lanes, Index i) {
    store_factors(to + i * kDepth, interleaved(lanes, first + i, second ? second + i : nullptr));
  });
}

}  // namespace VARIANT

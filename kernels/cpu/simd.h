// The variant's vector of `Real`s, and access to as many of its lanes as a loop has left.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernel.h"

#ifdef __SANITIZE_ADDRESS__  // instrumenting every inlined copy would take many minutes to compile
#define PYCNN_ALWAYS_INLINE
#define PYCNN_FLATTEN
#else
#define PYCNN_ALWAYS_INLINE __attribute__((always_inline))
// Inlines all that a function calls, lambdas included, whatever the compiler thinks of their size.
#define PYCNN_FLATTEN __attribute__((flatten))
#endif
#define PYCNN_INLINE PYCNN_ALWAYS_INLINE inline
#define UNROLLED _Pragma("GCC unroll 32")
// Never inlined, so that its loops have the registers to themselves.
#define PYCNN_NOINLINE __attribute__((noinline))

template <class T>
  requires std::is_arithmetic_v<T>
PYCNN_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

// Each variant has its own namespace, or the linker would merge their inline functions.
namespace VARIANT {

// Rounds to nearest, ties to even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

using Real = REAL;  // the type of arithmetic, and of whatever a layer keeps for each channel
#ifdef STORED
using Stored = STORED;  // the type of images and weights in memory
#else
using Stored = Real;
#endif
constexpr bool kNarrow = sizeof(Stored) < sizeof(Real);

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLanes = kVectorBytes / sizeof(Real);

using Native = Real __attribute__((vector_size(kVectorBytes)));
using Bits = decltype(Native{} < Native{});  // integers as wide as Real; a comparison's result

struct Vec {
  Native lanes;

  Vec() = default;
  PYCNN_INLINE Vec(Native lanes) : lanes(lanes) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  PYCNN_INLINE explicit Vec(Number value) : lanes(Real(value) - Native{}) {}

  PYCNN_INLINE Vec operator-() const { return -lanes; }
  PYCNN_INLINE Vec operator+(Vec other) const { return lanes + other.lanes; }
  PYCNN_INLINE Vec operator-(Vec other) const { return lanes - other.lanes; }
  PYCNN_INLINE Vec operator*(Vec other) const { return lanes * other.lanes; }
  PYCNN_INLINE Vec operator/(Vec other) const { return lanes / other.lanes; }
  PYCNN_INLINE void operator+=(Vec other) { lanes += other.lanes; }
};

PYCNN_INLINE Bits operator<(Vec a, Vec b) { return a.lanes < b.lanes; }
PYCNN_INLINE Bits operator>(Vec a, Vec b) { return a.lanes > b.lanes; }
PYCNN_INLINE Bits operator<=(Vec a, Vec b) { return a.lanes <= b.lanes; }
PYCNN_INLINE Bits operator>=(Vec a, Vec b) { return a.lanes >= b.lanes; }
PYCNN_INLINE Bits operator==(Vec a, Vec b) { return a.lanes == b.lanes; }
PYCNN_INLINE Bits operator!=(Vec a, Vec b) { return a.lanes != b.lanes; }
PYCNN_INLINE Vec select(Bits condition, Vec a, Vec b) { return condition ? a.lanes : b.lanes; }

// One instruction each; they give b if either is NaN.
PYCNN_INLINE Vec fast_max(Vec a, Vec b) { return a.lanes > b.lanes ? a.lanes : b.lanes; }
PYCNN_INLINE Vec fast_min(Vec a, Vec b) { return a.lanes < b.lanes ? a.lanes : b.lanes; }

// A typedef, because in an alias Clang ignores the alignment.
typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
PYCNN_INLINE Vec load(const Real* from) {
  return Native(*reinterpret_cast<const Unaligned*>(from));
}
PYCNN_INLINE void store(Real* to, Vec value) { *reinterpret_cast<Unaligned*>(to) = value.lanes; }

constexpr Index kLineBytes = 64, kLineElements = kLineBytes / sizeof(Stored);

// Far enough ahead of a stream, in elements, for memory to answer in time.
constexpr Index kLookahead = kNarrow ? 2048 : 1024;

// Into the second-level cache. Any address will do: a bad one is ignored.
PYCNN_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // or GCC drops the calls of a function that does nothing else
}

// The vector whose lane i is lane pick(i) of a and b laid end to end.
template <auto pick, class Vector>
PYCNN_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) -> Vector {
#ifdef __clang__
    return __builtin_shufflevector(a, b, pick(i)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){pick(i)...});
#endif
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <auto pick>
PYCNN_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<pick>(a.lanes, b.lanes);
}

// Combines all lanes, leaving the result in each.
template <int distance = kLanes / 2, class Combine>
PYCNN_INLINE Vec across_lanes(Vec value, Combine combine) {
  value = combine(value, shuffle<[](int i) { return i ^ distance; }>(value, value));
  if constexpr (distance > 1) return across_lanes<distance / 2>(value, combine);
  return value;
}

PYCNN_INLINE Vec lane_numbers() {
  Native numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

#ifdef __AVX512F__
PYCNN_INLINE Vec from_bfloat16(__m256i values) {
  // One shuffle puts each value in the upper half of its lane, and clears the lower half.
  constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Native(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(kLane << 16),
                                               _mm512_castsi256_si512(values)));
}

PYCNN_INLINE __m256i to_bfloat16(Vec values) {
#ifdef __AVX512BF16__
  return __m256i(_mm512_cvtneps_pbh(values.lanes));  // takes denormals for zero
#else
  using Unsigned = uint32_t __attribute__((vector_size(kVectorBytes)));
  const Unsigned wide = Unsigned(values.lanes), nearest = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  return _mm512_cvtepi32_epi16(__m512i(values != values ? Unsigned{} + 0x7fc0 : nearest));
#endif
}
#endif

// The values as they would be read back from memory.
PYCNN_INLINE Vec rounded(Vec values) {
#ifdef STORED
  return from_bfloat16(to_bfloat16(values));
#else
  return values;
#endif
}

// The first `count` lanes. The others load as zero, and their memory is never touched.
struct Lanes {
  using Vector = Vec;
  int count;

  PYCNN_INLINE explicit Lanes(Index left) : count(std::min<Index>(left, kLanes)) {}

  PYCNN_INLINE Vec or_else(Vec value, Vec filler) const {
    return select(lane_numbers() < Vec(count), value, filler);
  }

  template <class T>
  PYCNN_INLINE Vec load(const T* from) const {
    Native value{};
    if (count == kLanes) {
      for (int i = 0; i < kLanes; ++i) value[i] = Real(from[i]);
    } else {
      Real few[kLanes] = {};
      std::copy_n(from, count, few);
      value = VARIANT::load(few).lanes;
    }
    return value;
  }

  template <class T>
  PYCNN_INLINE void store(T* to, Vec value) const {
    if (count == kLanes) {
      for (int i = 0; i < kLanes; ++i) to[i] = T(value.lanes[i]);
    } else {
      Real few[kLanes];
      VARIANT::store(few, value);
      std::transform(few, few + count, to, [](Real each) { return T(each); });
    }
  }

#if defined(__AVX512F__)
  PYCNN_INLINE __mmask16 mask() const { return (1u << count) - 1; }
  PYCNN_INLINE Vec load(const float* from) const {
    return Native(_mm512_maskz_loadu_ps(mask(), from));
  }
  PYCNN_INLINE void store(float* to, Vec value) const {
    _mm512_mask_storeu_ps(to, mask(), value.lanes);
  }
  PYCNN_INLINE Vec load(const BFloat16* from) const {
    return from_bfloat16(_mm256_maskz_loadu_epi16(mask(), from));
  }
  PYCNN_INLINE void store(BFloat16* to, Vec value) const {
    _mm256_mask_storeu_epi16(to, mask(), to_bfloat16(value));
  }
  PYCNN_INLINE Vec load(const uint8_t* from) const {
    return Native(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask(), from))));
  }
  PYCNN_INLINE void store(uint8_t* to, Vec value) const {
    _mm_mask_storeu_epi8(to, mask(), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value.lanes)));
  }
#else
  // Bytes double or halve their spacing with each shuffle. GCC would convert them one by one.
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  using Words = uint64_t __attribute__((vector_size(kVectorBytes)));
  PYCNN_INLINE Vec load(const uint8_t* from) const {
    uint64_t word = 0;
    if (count == kLanes)
      std::memcpy(&word, from, kLanes);
    else
      for (int i = count; i--;) word = word << 8 | from[i];
    Bytes bytes = Bytes(Words{word});
    for (size_t spacing = 1; spacing < sizeof(Real); spacing *= 2)
      bytes = shuffle<[](int i) { return i / 2 + i % 2 * kVectorBytes; }>(bytes, Bytes{});
    return __builtin_convertvector(Bits(bytes), Native);
  }
  PYCNN_INLINE void store(uint8_t* to, Vec value) const {
    Bytes bytes = Bytes(__builtin_convertvector(value.lanes, Bits));
    for (size_t spacing = sizeof(Real); spacing > 1; spacing /= 2)
      bytes = shuffle<[](int i) { return 2 * i; }>(bytes, bytes);
    uint64_t word = Words(bytes)[0];
    if (count == kLanes)
      std::memcpy(to, &word, kLanes);
    else
      for (int i = 0; i < count; ++i, word >>= 8) to[i] = uint8_t(word);
  }
#ifdef __AVX2__
  PYCNN_INLINE __m256i mask() const { return __m256i(lane_numbers() < Vec(count)); }
  PYCNN_INLINE Vec load(const float* from) const {
    return count == kLanes ? VARIANT::load(from) : Native(_mm256_maskload_ps(from, mask()));
  }
  PYCNN_INLINE void store(float* to, Vec value) const {
    count == kLanes ? VARIANT::store(to, value) : _mm256_maskstore_ps(to, mask(), value.lanes);
  }
#else
  PYCNN_INLINE Vec load(const Real* from) const {
    return count == kLanes ? VARIANT::load(from) : load<Real>(from);
  }
  PYCNN_INLINE void store(Real* to, Vec value) const {
    count == kLanes ? VARIANT::store(to, value) : store<Real>(to, value);
  }
#endif
#endif
};

// Calls visit(lanes, i) for i = 0, kLanes, ... below count.
template <class Visit>
PYCNN_INLINE void for_lanes(Index count, Visit visit) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes)
    visit(Lanes(kLanes), i);  // needs no masks, which are slow
  if (i < count) visit(Lanes(count - i), i);
}

// Calls visit(i) with each compile-time i below count, so that arrays it indexes stay in registers.
template <int count, class Visit>
PYCNN_INLINE void unroll(Visit visit) {
  [&]<int... i>(std::integer_sequence<int, i...>) PYCNN_ALWAYS_INLINE {
    (visit(std::integral_constant<int, i>{}), ...);
  }(std::make_integer_sequence<int, count>{});
}

// Calls visit with `value`, from 0 to count - 1, as a compile-time constant.
template <int count, class Visit>
PYCNN_INLINE void dispatch(int value, Visit visit) {
  unroll<count>([&](auto constant) {
    if (value == constant) visit(constant);
  });
}

}  // namespace VARIANT

namespace signature {

template <class Out>
constexpr void describe(Out& out, Tag<VARIANT::BFloat16>) {
  out.add('g'), out.add('2');
}

}  // namespace signature

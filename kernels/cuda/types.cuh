// Stored types, the types that they are computed in, and conversions between the two.
#pragma once

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct ConditionalType {
  using Type = A;
};
template <class A, class B>
struct ConditionalType<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Conditional = typename ConditionalType<kFirst, A, B>::Type;

template <class To, class From>
PYCNN_INLINE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// The 16-bit types only store. They convert to float, and explicitly from it, to nearest even.
struct half {
  unsigned short bits;

  half() = default;
  PYCNN_INLINE explicit half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }

  PYCNN_INLINE operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bfloat16 {
  unsigned short bits;

  bfloat16() = default;
  PYCNN_INLINE explicit bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const unsigned wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }

  PYCNN_INLINE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <class T>
constexpr bool kIsHalf = kSame<T, half> || kSame<T, bfloat16>;

// The type in which arithmetic on T is done, and in which its statistics are kept.
template <class T>
using Accumulator = Conditional<kIsHalf<T>, float, T>;

// The value that x would have after being stored as a T.
template <class T>
PYCNN_INLINE Accumulator<T> rounded(Accumulator<T> x) {
  return T(x);
}

// Two adjacent 16-bit values in one register.
template <class T>
PYCNN_INLINE unsigned pack_pair(float low, float high) {
  static_assert(kIsHalf<T>);
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  if constexpr (kSame<T, half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return T(low).bits | unsigned(T(high).bits) << 16;
#endif
}

// Half number `which` of such a register.
template <class T>
PYCNN_INLINE float unpack_pair(unsigned pair, int which) {
  if constexpr (kSame<T, bfloat16>)
    return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
  else
    return bit_cast<T>((unsigned short)(which ? pair >> 16 : pair));
}

template <class Real>
PYCNN_INLINE Real infinity() {
  return Real(__uint_as_float(0x7f800000u));
}

PYCNN_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// Good to about 1e-6 for x from -16 to 0, in two instructions where exp takes ten.
PYCNN_INLINE float quick_exp(float x) { return quick_exp2(x * 1.442695041f); }

template <class V>
PYCNN_INLINE V select(bool condition, V a, V b) {
  return condition ? a : b;
}

template <class Index>
PYCNN_INLINE constexpr Index ceil_div(Index value, int divisor) {
  return (value + divisor - 1) / divisor;
}

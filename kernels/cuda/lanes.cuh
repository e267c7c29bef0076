// A few adjacent elements handled by one thread, so that memory moves 16 bytes at a time.
#pragma once

#include "types.cuh"

// The most elements of T in one access.
template <class T>
constexpr int kPackWidth = 16 / sizeof(T);

// N values in registers, with arithmetic lane by lane.
template <class Real, int N>
struct Vec {
  Real lane[N];

  Vec() = default;
  PYCNN_INLINE explicit Vec(Real all) {
#pragma unroll
    for (int i = 0; i < N; ++i) lane[i] = all;
  }

  PYCNN_INLINE Real& operator[](int i) { return lane[i]; }
  PYCNN_INLINE Real operator[](int i) const { return lane[i]; }
};

#define PYCNN_LANEWISE(Result, signature, expression)                     \
  template <class Real, int N>                                            \
  PYCNN_INLINE Vec<Result, N> signature {                                 \
    Vec<Result, N> result;                                                \
    _Pragma("unroll") for (int i = 0; i < N; ++i) result[i] = expression; \
    return result;                                                        \
  }
#define PYCNN_OPERATOR(Result, op) \
  PYCNN_LANEWISE(Result, operator op(Vec<Real, N> a, Vec<Real, N> b), a[i] op b[i])
#define PYCNN_FUNCTION(name) PYCNN_LANEWISE(Real, name(Vec<Real, N> a), name(a[i]))

// clang-format off
PYCNN_OPERATOR(Real, +)  PYCNN_OPERATOR(Real, -)  PYCNN_OPERATOR(Real, *)  PYCNN_OPERATOR(Real, /)
PYCNN_OPERATOR(bool, <)  PYCNN_OPERATOR(bool, <=) PYCNN_OPERATOR(bool, >)  PYCNN_OPERATOR(bool, >=)
PYCNN_OPERATOR(bool, ==) PYCNN_OPERATOR(bool, !=) PYCNN_OPERATOR(bool, |)  PYCNN_OPERATOR(bool, &)
PYCNN_FUNCTION(exp)  PYCNN_FUNCTION(log) PYCNN_FUNCTION(log1p)
PYCNN_FUNCTION(sqrt) PYCNN_FUNCTION(tanh) PYCNN_FUNCTION(rsqrt)
PYCNN_LANEWISE(Real, fmax(Vec<Real, N> a, Vec<Real, N> b), fmax(a[i], b[i]))
PYCNN_LANEWISE(Real, operator-(Vec<Real, N> a), -a[i])
PYCNN_LANEWISE(Real, select(Vec<bool, N> c, Vec<Real, N> a, Vec<Real, N> b), c[i] ? a[i] : b[i])
#undef PYCNN_LANEWISE
#undef PYCNN_OPERATOR
#undef PYCNN_FUNCTION

// N elements as they are stored, N a power of two. Its address must be a multiple of its size, or
// of 16 if that is less. Holding whole words keeps the compiler from splitting the access.
template <class T, int N = kPackWidth<T>>
struct Pack {
  // clang-format on
  static constexpr int kBytes = N * sizeof(T);
  using Word = Conditional<
      (kBytes >= 16), uint4,
      Conditional<kBytes == 8, uint2,
                  Conditional<kBytes == 4, unsigned,
                              Conditional<kBytes == 2, unsigned short, unsigned char>>>>;
  Word words[kBytes / sizeof(Word)];

  PYCNN_INLINE static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  PYCNN_INLINE void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  // For the end of an array, where fewer than N elements may be left. The missing ones load as 0.
  template <class Count>
  PYCNN_INLINE static Pack load(const T* from, Count left) {
    if (left >= N || N == 1) return load(from);
    Vec<T, N> some{};
#pragma unroll
    for (int i = 0; i < N - 1; ++i) {
      if (i < left) some[i] = from[i];
    }
    return bit_cast<Pack>(some);
  }

  template <class Count>
  PYCNN_INLINE void store(T* to, Count left) const {
    if (left >= N || N == 1) return store(to);
#pragma unroll
    for (int i = 0; i < N - 1; ++i) {
      if (i < left) to[i] = bit_cast<Vec<T, N>>(*this).lane[i];
    }
  }

  template <class Real>
  PYCNN_INLINE static Pack of(const Vec<Real, N>& values) {
    if constexpr (kIsHalf<T> && N > 1) {
      Vec<unsigned, N / 2> pairs;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      return bit_cast<Pack>(pairs);
    } else {
      Vec<T, N> stored;
#pragma unroll
      for (int i = 0; i < N; ++i) stored[i] = T(values[i]);
      return bit_cast<Pack>(stored);
    }
  }

  template <class Real = Accumulator<T>>
  PYCNN_INLINE Vec<Real, N> values() const {
    Vec<Real, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kIsHalf<T> && N > 1)
        result[i] = unpack_pair<T>(bit_cast<Vec<unsigned, N / 2>>(*this).lane[i / 2], i % 2);
      else
        result[i] = Real(bit_cast<Vec<T, N>>(*this).lane[i]);
    }
    return result;
  }
};

// Loads and stores N adjacent elements of any stored type as a Vec of Real.
template <class Real, int N>
struct Lanes {
  using Vector = Vec<Real, N>;

  template <class T, class... Left>
  PYCNN_INLINE static Vector load(const T* from, Left... left) {
    return Pack<T, N>::load(from, left...).template values<Real>();
  }

  template <class T, class... Left>
  PYCNN_INLINE static void store(T* to, const Vector& values, Left... left) {
    Pack<T, N>::of(values).store(to, left...);
  }
};

template <class T, int N>
PYCNN_INLINE Vec<Accumulator<T>, N> rounded(const Vec<Accumulator<T>, N>& values) {
  return Pack<T, N>::of(values).values();
}

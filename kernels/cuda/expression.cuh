// Elementwise expressions. The planner writes each as a function, which NVRTC inlines.
#pragma once

#include "prelude.cuh"

#include "../common/elementwise.h"

// pycnn/backends/cuda/expression.py defines those that a kernel uses.
template <class Real>
PYCNN_INLINE void expression(const Real* x, Real z, Real* y);
template <class Real>
PYCNN_INLINE void pool_key(const Real* x, Real z, Real* y);

template <class Real, int N, int kInputs, int kResults>
PYCNN_INLINE void evaluate(const Vec<Real, N> (&x)[kInputs], const Vec<Real, N>& z,
                           Vec<Real, N> (&y)[kResults]) {
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    Real inputs[kInputs], results[kResults];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) inputs[i] = x[i][lane];
    expression(inputs, z[lane], results);
#pragma unroll
    for (int i = 0; i < kResults; ++i) y[i][lane] = results[i];
  }
}

// What a max pool compares.
template <bool kKeyed, class Real, int N>
PYCNN_INLINE Vec<Real, N> key_of(const Vec<Real, N>& x) {
  Vec<Real, N> key = x;
  if constexpr (kKeyed) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) pool_key(&x.lane[lane], Real(0), &key[lane]);
  }
  return key;
}

// The outline of an expression that is fused behind a kernel's own result.
struct Activation {
  int tensors;  // that it reads beside that result, and that are laid out alike
  int results;  // 0: there is no activation
  bool reads_z;
};

template <class T>
struct ActivationData {
  const T* x[3];
  T* second;
};

template <class T, int N, Activation kActivation>
struct Activated {
  Vec<Accumulator<T>, N> value, second;

  template <class Index>
  PYCNN_INLINE void store_second(const ActivationData<T>& data, Index at) const {
    if constexpr (kActivation.results > 1) Pack<T, N>::of(second).store(data.second + at);
  }
};

// A pack of each of an activation's tensors.
template <class T, int N, Activation kActivation>
struct ActivationInputs {
  using V = Vec<Accumulator<T>, N>;
  static constexpr int kTensors = kActivation.tensors;
  Pack<T, N> packs[kTensors ? kTensors : 1];

  template <class Index>
  PYCNN_INLINE void load(const ActivationData<T>& data, Index at) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) packs[i] = Pack<T, N>::load(data.x[i] + at);
  }

  PYCNN_INLINE Activated<T, N, kActivation> activate(const V& value, const V& z = V(0)) const {
    if constexpr (kActivation.results == 0) {
      return {value, value};
    } else {
      V x[1 + kTensors] = {value}, y[kActivation.results];
#pragma unroll
      for (int i = 0; i < kTensors; ++i) x[1 + i] = packs[i].values();
      evaluate(x, z, y);
      return {y[0], y[kActivation.results - 1]};
    }
  }
};

// Batch norm's factors for one pack of channels.
#pragma once

#include "prelude.cuh"

#include "../common/normalisation.h"

// Those that a kernel does not need are null.
template <class Real>
struct Statistics {
  const Real *mean, *var, *gamma, *beta;
  Real eps;

  template <int N>
  PYCNN_INLINE Vec<Real, N> inverse(int channel) const {
    return inverse_deviation(Lanes<Real, N>::load(var + channel), Vec<Real, N>(eps));
  }

  template <int N>
  PYCNN_INLINE void store(const GradientSums<Vec<Real, N>>& sums, int channel, Real* dgamma,
                          Real* dbeta) const {
    Lanes<Real, N>::store(dgamma + channel, sums.dy_centred * inverse<N>(channel));
    Lanes<Real, N>::store(dbeta + channel, sums.dy);
  }
};

// Without kWhole, it has only the mean.
template <class Real, int N, bool kWhole = true>
struct Normaliser {
  using V = Vec<Real, N>;
  V mean{0}, scale{0}, beta{0};

  Normaliser() = default;
  PYCNN_INLINE Normaliser(const Statistics<Real>& statistics, int channel) {
    using L = Lanes<Real, N>;
    mean = L::load(statistics.mean + channel);
    if constexpr (kWhole) {
      beta = L::load(statistics.beta + channel);
      scale = L::load(statistics.gamma + channel) * statistics.template inverse<N>(channel);
    }
  }

  PYCNN_INLINE V operator()(const V& x) const { return batch_norm(x, mean, scale, beta); }
};

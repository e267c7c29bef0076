// What is computed from a convolution's sums, for N adjacent channels of one pixel.
//   forward  bias, pool with its mask, activation, dropout
//   dgrad    the gradients of dropout and of the activation that made x
#pragma once

#include "tensors.cuh"

#include "../../common/pooling.h"
#include "../../common/random.h"

template <class Conv, int N>
class Fusion {
  using T = typename Conv::T;
  using Real = typename Conv::Real;
  using Index = typename Conv::Index;
  using Values = Vec<Real, N>;
  using IO = Lanes<Real, N>;
  static constexpr Layer kLayer = Conv::kLayer;
  static constexpr bool kPool = Conv::kForward && kLayer.pool;

 public:
  // Dgrad's statistics are the GradientSums of the batch norm before the activation.
  static constexpr bool kGradientSums = Conv::kDgrad && kLayer.statistics;
  static constexpr int kLoads = kLayer.activation.tensors + kGradientSums;

  // Whether anything happens besides the bias, the pool and rounding.
  static constexpr bool kElementwise = kLayer.activation.results || kLayer.dropout;

  struct Loaded {
    ActivationInputs<T, N, kLayer.activation> inputs;
    Pack<T, N> x;  // the batch norm's input
  };

  // `value` is rounded if statistics are taken of it.
  struct Result : Activated<T, N, kLayer.activation> {
    Values tap, centred;
  };

  PYCNN_INLINE Fusion(const Arguments<T, Index>& args, int channel, bool real) : args(args) {
    if (kLayer.bias && real) bias = IO::load(args.data.bias + channel);
    if (kGradientSums && real) normalised = {args.norm, channel};
    if (kLayer.dropout) key = *args.data.key;
  }

  PYCNN_INLINE Loaded load(Index offset) const {
    Loaded loaded;
    loaded.inputs.load(args.data.activation, offset);
    if constexpr (kGradientSums) loaded.x = Pack<T, N>::load(args.data.x + offset);
    return loaded;
  }

  // Starts to bring the line that `load` will read into L2.
  PYCNN_INLINE static void prefetch(const Arguments<T, Index>& args, Index offset) {
#pragma unroll
    for (int i = 0; i < kLayer.activation.tensors; ++i)
      prefetch_l2(args.data.activation.x[i] + offset);
    if constexpr (kGradientSums) prefetch_l2(args.data.x + offset);
  }

  // sum(tap) gives the sums at one tap of the pool's window, or at tap 0 without a pool.
  template <class Sum>
  PYCNN_INLINE Result finish(Sum sum, const Loaded& loaded, Index offset) const {
    const auto biased = [&](int tap) { return kLayer.bias ? sum(tap) + bias : sum(tap); };
    Argmax<Values> found{biased(0), Values(0)};
    if constexpr (kPool) {
      const Values first = rounded<T>(found.value);
      KeyedArgmax<Values, kLayer.pool_key> best(first, key_of<kLayer.pool_key>(first), 0);
#pragma unroll
      for (int tap = 1; tap < 4; ++tap) {
        const Values value = rounded<T>(biased(tap));
        best.consider(value, key_of<kLayer.pool_key>(value), tap);
      }
      found = best.result();
    }
    const Values x = kGradientSums ? loaded.x.values() : Values(0);
    if constexpr (Conv::kDgrad) drop_out(found.value, offset);
    Result result{loaded.inputs.activate(found.value, normalised(x)), found.tap,
                  x - normalised.mean};
    if constexpr (Conv::kForward) drop_out(result.value, offset);
    if constexpr (kLayer.statistics) result.value = rounded<T>(result.value);
    return result;
  }

  PYCNN_INLINE void store(const Result& result, Index offset) const {
    store_result<kLayer.transposed>(args.data.result, offset, result.value);
    store_others(result, offset);
  }

  PYCNN_INLINE void store_others(const Result& result, Index offset) const {
    result.store_second(args.data.activation, offset);
    if constexpr (kPool) IO::store(args.data.y_mask + offset, result.tap);
  }

  // Of one channel: the sums of `value`, and of `value * centred`.
  PYCNN_INLINE static void store_sums(const Arguments<T, Index>& args, int channel, Real sum,
                                      Real products) {
    using One = Vec<Real, 1>;
    args.norm.store(GradientSums<One>{One(sum), One(products)}, channel, args.data.dw,
                    args.data.db);
  }

 private:
  PYCNN_INLINE void drop_out(Values& values, Index offset) const {
#pragma unroll
    for (int i = 0; kLayer.dropout && i < N; ++i)
      values[i] = dropout(values[i], key, offset + i, args.drop_threshold, args.scale);
  }

  const Arguments<T, Index>& args;
  Values bias{0};
  Normaliser<Real, N, kLayer.activation.reads_z> normalised;
  Key key = 0;
};

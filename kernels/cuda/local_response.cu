// Local response norm across the channels of an NHWC array, and its gradient.
// Threads   One for each pack. It also loads the packs beside its own, which are mostly in L1.
// Requires  channels % kWidth == 0. A wide window takes kWidth = 1, which unrolls nothing.
#include "flat.cuh"

#include "../common/normalisation.h"

// The channels within kReach of a pack, numbered from its first. Beyond the pixel they are zero.
template <class T, int kWidth, int kReach>
struct Neighbours {
  using Real = Accumulator<T>;
  static constexpr int kSide = kWidth == 1 ? 0 : (kReach + kWidth - 1) / kWidth;
  const T* own;
  int channel, channels;
  Vec<Real, kWidth> packs[2 * kSide + 1];

  PYCNN_INLINE Neighbours(const T* own, int channel, int channels)
      : own(own), channel(channel), channels(channels) {
#pragma unroll
    for (int i = -kSide; i <= kSide; ++i) {
      Pack<T, kWidth> pack{};
      if (inside(i * kWidth)) pack = Pack<T, kWidth>::load(own + i * kWidth);
      packs[kSide + i] = pack.values();
    }
  }

  PYCNN_INLINE bool inside(int i) const { return unsigned(channel + i) < unsigned(channels); }

  PYCNN_INLINE Real operator[](int i) const {
    if constexpr (kWidth == 1) return inside(i) ? Real(own[i]) : 0;
    const int at = kSide * kWidth + i;
    return packs[at / kWidth][at % kWidth];
  }

  PYCNN_INLINE Real base(const ResponseRule& rule, int i) const {
    Real squares = 0;
#pragma unroll(kWidth == 1 ? 1 : 2 * kReach + 1)
    for (int j = -rule.before(); j <= rule.after(); ++j) squares += (*this)[i + j] * (*this)[i + j];
    return rule.base(squares);
  }
};

template <class T, int kWidth, ResponseRule kRule, class Index>
__global__ __launch_bounds__(kBlock) void local_response(Index size, int channels, const T* x,
                                                         T* y) {
  wait_for_earlier_kernels();
  constexpr ResponseRule rule = kRule;
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= size) return;
  const Neighbours<T, kWidth, rule.before()> inputs(x + at, at % channels, channels);
  Vec<Accumulator<T>, kWidth> result;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) result[i] = inputs[i] * rule.damping(inputs.base(rule, i));
  Pack<T, kWidth>::of(result).store(y + at);
}

template <class T, int kWidth, ResponseRule kRule, class Index>
__global__ __launch_bounds__(kBlock) void local_response_backward(Index size, int channels,
                                                                  const T* dy, const T* x, T* dx) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  constexpr ResponseRule rule = kRule;
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= size) return;
  const Neighbours<T, kWidth, rule.size - 1> inputs(x + at, at % channels, channels);
  const Neighbours<T, kWidth, rule.before()> gradients(dy + at, at % channels, channels);

  Vec<Real, kWidth> result(0);
#pragma unroll(kWidth == 1 ? 1 : kWidth + rule.size)
  for (int j = -rule.after(); j < kWidth + rule.before(); ++j) {
    const Real base = inputs.base(rule, j), damping = rule.damping(base);
    const Real feedback =
        inputs.inside(j) ? rule.feedback(gradients[j], inputs[j] * damping, base) : 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (j >= i - rule.after() && j <= i + rule.before()) result[i] += inputs[i] * feedback;
      if (j == i) result[i] += gradients[i] * damping;
    }
  }
  Pack<T, kWidth>::of(result).store(dx + at);
}

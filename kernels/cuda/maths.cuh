// Float forms of the shared mathematics that keep a kernel waiting for memory, not for arithmetic.
// They replace the templates of the same names, so this comes before those.
#pragma once

#include "types.cuh"

namespace op {

// Never contracted with a sum that follows, so that fusing two ops leaves their result alone.
PYCNN_INLINE float mul(float a, float b) { return __fmul_rn(a, b); }

// The reciprocal is good to one unit in the last place, and has no branch.
PYCNN_INLINE float sigmoid(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(1 + exp(-x)));
  return y;
}

// Good to 2e-7, in half of erf's instructions: the tail's logarithm is nearly a polynomial.
PYCNN_INLINE float normal_cdf(float x) {
  constexpr float kMinimax[] = {-1.57391435e-6f, 2.58726413e-5f, -1.29746477e-4f,
                                -2.54437618e-4f, 7.19237886e-3f, -5.25685772e-2f,
                                -0.459189832f,   -1.15110672f,   -1};
  float power = kMinimax[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) power = power * fabsf(x) + kMinimax[i];
  const float tail = quick_exp2(power);
  return x < 0 ? tail : 1 - tail;
}

PYCNN_INLINE float normal_density(float x) {
  return quick_exp2(-0.7213475204f * x * x - 1.3257480647f);
}

}  // namespace op

PYCNN_INLINE long long fmod(long long a, long long b) { return b == 0 || b == -1 ? 0 : a % b; }
PYCNN_INLINE float round_float16(float x) { return rounded<half>(x); }
PYCNN_INLINE float round_bfloat16(float x) { return rounded<bfloat16>(x); }

// Threads working together. Every reduction combines in a fixed order, so its bits repeat.
// Blocks are one-dimensional and hold whole warps.
#pragma once

#include "lanes.cuh"

constexpr int kWarp = 32;

struct Sum {
  template <class V>
  PYCNN_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// The value held by lane `own lane ^ mask`, for any V that is made of whole words.
template <class V>
PYCNN_INLINE V shuffle_xor(const V& value, int mask) {
  auto words = bit_cast<Vec<unsigned, sizeof(V) / 4>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(V) / 4; ++i) words[i] = __shfl_xor_sync(~0u, words[i], mask);
  return bit_cast<V>(words);
}

// Combines the values of lanes that differ only in the bits from kFirst up to (not including)
// kEnd; each of them gets the result. The whole warp must call it.
template <int kEnd = kWarp, int kFirst = 1, class V, class Combine = Sum>
PYCNN_INLINE V warp_reduce(V value, Combine combine = {}) {
#pragma unroll
  for (int mask = kFirst; mask < kEnd; mask *= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// Combines the values of a block's kThreads threads, a power of two; each gets the result.
template <int kThreads, class V, class Combine = Sum>
PYCNN_INLINE V block_reduce(V value, Combine combine = {}) {
  value = warp_reduce(value, combine);
  if constexpr (kThreads > kWarp) {
    constexpr int kWarps = kThreads / kWarp;
    __shared__ V of_warp[kWarps];
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = warp_reduce<kWarps>(of_warp[threadIdx.x % kWarps], combine);
    __syncthreads();  // the next call writes of_warp again
  }
  return value;
}

// True, for all its threads, in just the last of `blocks` blocks to get here with this ticket.
// That block sees all that the others wrote before, if it reads through no `__restrict__` pointer.
// The ticket wraps back to zero, ready for the next kernel.
PYCNN_INLINE bool last_block_done(int* ticket, int blocks) {
  __syncthreads();  // thread 0's fence then covers the whole block's stores
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(reinterpret_cast<unsigned*>(ticket), blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// The first statement of a kernel whose launch may overlap the end of the one before. Such a
// kernel has no `__restrict__` pointers: the compiler may move loads through them above this wait.
PYCNN_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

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

// True for just the last of `count` threads to get here with this ticket. That thread sees all that
// the others wrote before, if it reads through no `__restrict__` pointer. The ticket wraps back to
// zero, ready for the next kernel.
PYCNN_INLINE bool last_to_arrive(int* ticket, int count) {
  __threadfence();
  const bool last = atomicInc(reinterpret_cast<unsigned*>(ticket), count - 1) == count - 1;
  __threadfence();
  return last;
}

// The threads that make up a block for `last_block_done`. A kernel may define a smaller crew.
struct WholeBlock {
  PYCNN_INLINE static bool leads() { return threadIdx.x == 0; }
  PYCNN_INLINE static void sync() { __syncthreads(); }
  PYCNN_INLINE static bool any(bool vote) { return __syncthreads_or(vote); }
};

// The same for whole blocks: true for every thread of the last of `blocks` to get here.
template <class Crew = WholeBlock>
PYCNN_INLINE bool last_block_done(int* ticket, int blocks) {
  Crew::sync();  // the leader's fence then covers the whole crew's stores
  return Crew::any(Crew::leads() && last_to_arrive(ticket, blocks));
}

// The first statement of a kernel whose launch may overlap the end of the one before. Such a
// kernel has no `__restrict__` pointers: the compiler may move loads through them above this wait.
// No kernel releases its successor before it ends: blocks that started early would crowd onto the
// first SMs to fall idle, and a grid of one wave would then take two.
PYCNN_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Threads, blocks and kernels working together. Blocks are one-dimensional and hold whole warps.
#pragma once

#include "lanes.cuh"

constexpr int kWarp = 32;

// The value held by lane `own lane ^ mask`, for any V that is made of whole words.
template <class V>
PYCNN_INLINE V shuffle_xor(const V& value, int mask) {
  auto words = bit_cast<Vec<unsigned, sizeof(V) / 4>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(V) / 4; ++i) words[i] = __shfl_xor_sync(~0u, words[i], mask);
  return bit_cast<V>(words);
}

// True for just the last of `count` threads to get here with this ticket. That thread sees all that
// the others wrote before, if it reads through no `__restrict__` pointer. The ticket wraps back to
// zero, ready for the next kernel.
PYCNN_INLINE bool last_to_arrive(int* ticket, int count) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(__cvta_generic_to_global(ticket)), "r"(count - 1)
               : "memory");
  return earlier == count - 1;
}

// The threads that make up a block for `last_block_done`. A kernel may define a smaller group.
struct WholeBlock {
  PYCNN_INLINE static bool leads() { return threadIdx.x == 0; }
  PYCNN_INLINE static void sync() { __syncthreads(); }
  PYCNN_INLINE static bool any(bool vote) { return __syncthreads_or(vote); }
};

// The same for whole blocks: true for every thread of the last of `blocks` to get here.
template <class ThreadGroup = WholeBlock>
PYCNN_INLINE bool last_block_done(int* ticket, int blocks) {
  ThreadGroup::sync();  // the leader's release then covers the whole group's stores
  return ThreadGroup::any(ThreadGroup::leads() && last_to_arrive(ticket, blocks));
}

// The first statement of a kernel whose launch may overlap the end of the one before. Such a
// kernel has no `__restrict__` pointers: the compiler may move loads through them above this wait.
// Releasing the next kernel at once hides its launch. But its blocks may then crowd onto the first
// SMs to fall idle, so that a grid of one wave takes two. A graph is therefore timed both ways.
PYCNN_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#if PYCNN_RELEASES_EARLY
  asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
}

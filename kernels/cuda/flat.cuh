// What the memory-bound kernels share. Most give each thread one pack: with every SM full, that
// keeps more bytes in flight than the memory's latency needs.
#pragma once

#include "prelude.cuh"

constexpr int kBlock = 256;

template <class Index>
PYCNN_INLINE Index thread_in_grid() {
  const Index index = Index(blockIdx.x) * kBlock + Index(threadIdx.x);
  __builtin_assume(index >= 0);  // which makes division cheaper
  return index;
}

// Whether an index is from 0 to bound - 1. If not, the device keeps the first such for the host.
PYCNN_INLINE bool in_range(long long index, long long bound, long long* fault) {
  if (index >= 0 && index < bound) return true;
  if (atomicCAS(reinterpret_cast<unsigned long long*>(fault), 0, bound) == 0) fault[1] = index;
  return false;
}

// Random fills: uniform, normal and whole numbers.
// Threads   One for each pack that is written.
#include "flat.cuh"

#include "../common/distributions.h"

template <class T, bool kNormal>
__global__ __launch_bounds__(kBlock) void random_reals(long long size, const Key* key,
                                                       RandomScaling scaling, T* y) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  constexpr int kWidth = kPackWidth<T>;
  const long long at = thread_in_grid<long long>() * kWidth;
  if (at >= size) return;
  const RandomStreams streams(*key, at);
  Vec<Real, kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    Real z = streams.uniform<Real>(0, at + i);
    if constexpr (kNormal) z = standard_normal<Real>(z, streams.uniform<Real>(1, at + i));
    values[i] = scaling(z);
  }
  Lanes<Real, kWidth>::store(y + at, values, size - at);
}

template <class T>
__global__ __launch_bounds__(kBlock) void random_integers(long long size, const Key* key, T low,
                                                          T last, T* y) {
  wait_for_earlier_kernels();
  const long long at = thread_in_grid<long long>();
  if (at < size) y[at] = RandomStreams(*key, at).integer(at, low, last);
}

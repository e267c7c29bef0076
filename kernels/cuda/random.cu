// The generator's next keys, dropout, and fills of uniform, normal and whole numbers.
// Threads   One for each pack that is written.
#include "flat.cuh"

#include "../common/distributions.h"

template <int kCount>
struct Keys {
  Key* at[kCount];
};

// The grid's last thread draws the keys. The others cast x to y, which saves that a launch.
template <int kCount, class X, class Y, int kWidth>
__global__ __launch_bounds__(kBlock) void draw(Key* generator, Keys<kCount> keys, long long size,
                                               const X* x, Y* y) {
  wait_for_earlier_kernels();
  using L = Lanes<Conditional<sizeof(X) == 8 || sizeof(Y) == 8, double, float>, kWidth>;
  const long long at = thread_in_grid<long long>() * kWidth;
  if (at < size) L::store(y + at, L::load(x + at, size - at), size - at);
  if (blockIdx.x < gridDim.x - 1 || threadIdx.x < kBlock - 1) return;
  const Key seed = generator[0], count = generator[1];
#pragma unroll
  for (int i = 0; i < kCount; ++i) *keys.at[i] = draw_key(seed, count + i);
  generator[1] = count + kCount;
}

template <class T, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void drop(long long size, const T* x, const Key* key,
                                               int threshold, Real scale, T* y) {
  wait_for_earlier_kernels();
  constexpr int kWidth = kPackWidth<T>;
  const long long at = thread_in_grid<long long>() * kWidth;
  if (at >= size) return;
  const Key stream = *key;
  auto values = Lanes<Real, kWidth>::load(x + at, size - at);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = dropout(values[i], stream, at + i, threshold, scale);
  Lanes<Real, kWidth>::store(y + at, values, size - at);
}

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

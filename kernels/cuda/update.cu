// One optimiser step for up to kTensors parameters, each with its own buffers.
// Blocks    Each owns kBlock packs of one parameter; even an empty parameter has one.
// Steps     All of a parameter's blocks read its step count, and the last to have read it adds one.
//           A further warp does that, and the step's double-precision arithmetic, so that the
//           others' loads and stores are in flight meanwhile.
#include "flat.cuh"

#include "../common/optimiser.h"

constexpr int kThreads = kBlock + kWarp;

template <class T, class Copy>
struct Tensor {
  const T* grad;
  T* param;
  long long* steps;
  Accumulator<T>*m, *v;
  Copy* weight_copy;  // or null
  long long size;
};

template <class T, class Copy, int kTensors>
struct Tensors {
  Tensor<T, Copy> at[kTensors];
  int first_block[kTensors];  // in rising order; past the last tensor, the size of the grid

  PYCNN_INLINE int owner(int block) const {
    int tensor = 0;
#pragma unroll
    for (int step = kTensors / 2; step; step /= 2) {
      if (first_block[tensor + step] <= block) tensor += step;
    }
    return tensor;
  }
};

template <Rule kRule, class T, class Copy, int kTensors>
__global__ __launch_bounds__(kThreads) void update(
    const __grid_constant__ Tensors<T, Copy, kTensors> tensors, const Settings* settings,
    const float* guard, const long long* fault, int* tickets) {
  wait_for_earlier_kernels();
  constexpr int kWidth = kPackWidth<T>;
  using L = Lanes<Accumulator<T>, kWidth>;
  using Updater = Stepper<kRule, Accumulator<T>>;
  __shared__ Vec<Accumulator<T>, sizeof(Updater) / sizeof(Accumulator<T>)> shared_updater;

  const int number = tensors.owner(blockIdx.x);
  const Tensor<T, Copy>& tensor = tensors.at[number];
  const long long block = blockIdx.x - tensors.first_block[number];
  const long long at = (block * kBlock + threadIdx.x) * kWidth;
  const long long left = threadIdx.x < kBlock ? tensor.size - at : 0;
  const bool counts_steps = threadIdx.x == kBlock;

  typename L::Vector grad(0), param(0), m(0), v(0);
  long long steps = 0;
  if (left > 0) {
    grad = L::load(tensor.grad + at, left);
    param = L::load(tensor.param + at, left);
    if constexpr (Updater::kKeepsM) m = L::load(tensor.m + at, left);
    if constexpr (Updater::kKeepsV) v = L::load(tensor.v + at, left);
  } else if (counts_steps) {
    steps = *tensor.steps;
    shared_updater = bit_cast<decltype(shared_updater)>(Updater(*settings, steps));
  }
  const bool skips = skips_step(guard, fault);
  __syncthreads();
  if (skips) return;

  if (left > 0) {
    param = bit_cast<Updater>(shared_updater).step(param, grad, m, v);
    L::store(tensor.param + at, param, left);
    if constexpr (Updater::kKeepsM) L::store(tensor.m + at, m, left);
    if constexpr (Updater::kKeepsV) L::store(tensor.v + at, v, left);
    if (tensor.weight_copy) L::store(tensor.weight_copy + at, param, left);
  } else if (counts_steps) {
    const int blocks = tensor.size ? ceil_div(tensor.size, kBlock * kWidth) : 1;
    if (last_to_arrive(tickets + number, blocks)) *tensor.steps = steps + 1;
  }
}

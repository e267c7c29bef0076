// One optimiser step for up to kMostTensors parameters, each with its own buffers.
// Blocks    Each owns kBlock packs of one parameter; even an empty parameter has one.
// Steps     All of a parameter's blocks read its step count, and the last to have read it adds one.
#include "flat.cuh"

#include "../common/optimiser.h"

// As many as fit in 4096 bytes of kernel parameters.
constexpr int kMostTensors = 64;

template <class T, class Shadow>
struct Tensor {
  const T* grad;
  T* param;
  long long* steps;
  Accumulator<T>*m, *v;
  Shadow* shadow;  // or null
  long long size;
};

template <class T, class Shadow>
struct Tensors {
  Tensor<T, Shadow> at[kMostTensors];
};

// The first block of each tensor, in rising order; past the last tensor, the size of the grid.
struct FirstBlocks {
  int of[kMostTensors];

  PYCNN_INLINE int owner(int block) const {
    int tensor = 0;
#pragma unroll
    for (int step = kMostTensors / 2; step; step /= 2) {
      if (of[tensor + step] <= block) tensor += step;
    }
    return tensor;
  }
};

template <Rule kRule, class T, class Shadow>
__global__ __launch_bounds__(kBlock) void update(const __grid_constant__ Tensors<T, Shadow> tensors,
                                                 const __grid_constant__ FirstBlocks first_blocks,
                                                 const Settings* settings, const float* guard,
                                                 const long long* fault, int* tickets) {
  wait_for_earlier_kernels();
  constexpr int kWidth = kPackWidth<T>;
  using L = Lanes<Accumulator<T>, kWidth>;
  using Step = Stepper<kRule, Accumulator<T>>;
  __shared__ Vec<Accumulator<T>, sizeof(Step) / sizeof(Accumulator<T>)> shared_step;
  if (skips_step(guard, fault)) return;

  const int number = first_blocks.owner(blockIdx.x);
  const Tensor<T, Shadow>& tensor = tensors.at[number];
  const long long block = blockIdx.x - first_blocks.of[number];
  const long long at = (block * kBlock + threadIdx.x) * kWidth, left = tensor.size - at;

  // These loads are in flight while one thread does the step's double-precision arithmetic.
  typename L::Vector grad(0), param(0), m(0), v(0);
  if (left > 0) {
    grad = L::load(tensor.grad + at, left);
    param = L::load(tensor.param + at, left);
    if constexpr (Step::kKeepsM) m = L::load(tensor.m + at, left);
    if constexpr (Step::kKeepsV) v = L::load(tensor.v + at, left);
  }
  long long steps = 0;
  if (threadIdx.x == 0) {
    steps = *tensor.steps;
    shared_step = bit_cast<decltype(shared_step)>(Step(*settings, steps));
  }
  __syncthreads();

  if (left > 0) {
    param = bit_cast<Step>(shared_step).step(param, grad, m, v);
    L::store(tensor.param + at, param, left);
    if constexpr (Step::kKeepsM) L::store(tensor.m + at, m, left);
    if constexpr (Step::kKeepsV) L::store(tensor.v + at, v, left);
    if (tensor.shadow) L::store(tensor.shadow + at, param, left);
  }
  const int blocks = tensor.size ? ceil_div(tensor.size, kBlock * kWidth) : 1;
  if (threadIdx.x == 0 && last_to_arrive(tickets + number, blocks)) *tensor.steps = steps + 1;
}

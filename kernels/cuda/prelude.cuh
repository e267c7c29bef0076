// What every CUDA kernel starts from. No toolkit header is included anywhere: NVRTC alone compiles
// the kernels, and parsing those headers would take longer than most kernels do.
#pragma once

#define PYCNN_INLINE __device__ __forceinline__

#include "block.cuh"
#include "lanes.cuh"
#include "maths.cuh"
#include "types.cuh"

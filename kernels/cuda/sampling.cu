// Augmented batches.
// Threads   One for each pack that is written, except in distort_batch.
#include "flat.cuh"

#include "../common/distortion.h"
#include "../common/random.h"

template <class Source>
struct DataSet {
  const Source* images;
  const long long* labels;
  long long count;
  const float *scale, *offset;  // for each channel
};

// Requires  the elements of one crop to be a multiple of kWidth.
template <class Source, class T, int kWidth, CropRule kRule, int kChannels, class Index>
__global__ __launch_bounds__(kBlock) void gather_batch(Index size, DataSet<Source> data,
                                                       const long long* indices, const Key* key,
                                                       long long* fault, T* x, long long* y) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  constexpr CropRule rule = kRule;
  constexpr Index kCrop = Index(rule.h) * rule.w * kChannels;
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= size) return;

  const int slot = at / kCrop;
  const long long index = in_range(indices[slot], data.count, fault) ? indices[slot] : 0;
  const Source* image = data.images + index * rule.stored_h * rule.stored_w * kChannels;
  const Crop crop = choose_crop(rule, *key, slot);
  Vec<Real, kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const Index within = at % kCrop + i, pixel = within / kChannels;
    const int c = within % kChannels;
    const Real value =
        sample_crop<Real>(rule, crop, image + c, kChannels, pixel / rule.w, pixel % rule.w);
    values[i] = value * data.scale[c] + data.offset[c];
  }
  Lanes<Real, kWidth>::store(x + at, values);
  if (at % kCrop == 0) y[slot] = data.labels[index];
}

// The sum over a block, for every thread, in a fixed order.
template <int kThreads, class Real>
PYCNN_INLINE Real block_sum(Real own) {
  __shared__ Real of_warp[kThreads / kWarp];
#pragma unroll
  for (int mask = kWarp / 2; mask > 0; mask /= 2) own += shuffle_xor(own, mask);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  Real sum = 0;
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += of_warp[warp];
  return sum;
}

// gather_batch with a rotation or a change of colour.
// Threads   The gridDim.y blocks of a crop take its pixels in turn, one to a thread.
// Contrast  It needs the crop's mean first. Each block finds that for itself, from pixels that are
//           in the cache, which saves a launch and a round trip of the batch through memory.
template <class Source, class T, int kThreads, CropRule kRule, int kChannels, bool kRotates,
          bool kRecolours>
__global__ __launch_bounds__(kThreads) void distort_batch(DataSet<Source> data,
                                                          DistortionRule limits,
                                                          const long long* indices, const Key* key,
                                                          long long* fault, T* x, long long* y) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  constexpr CropRule rule = kRule;
  constexpr int kPixels = rule.h * rule.w;
  const int slot = blockIdx.x;
  const long long index = in_range(indices[slot], data.count, fault) ? indices[slot] : 0;
  const Source* image = data.images + index * rule.stored_h * rule.stored_w * kChannels;
  const Crop crop = choose_crop(rule, *key, slot);
  const Distortion<Real> distortion(limits, *key, slot);
  if (blockIdx.y == 0 && threadIdx.x == 0) y[slot] = data.labels[index];

  const auto sample = [&](int pixel, auto put) {
    const int row = pixel / rule.w, column = pixel % rule.w;
    if constexpr (kRotates) {
      sample_rotated(rule, crop, distortion, image, kChannels, row, column, put);
    } else {
      for (int c = 0; c < kChannels; ++c)
        put(c, sample_crop<Real>(rule, crop, image + c, kChannels, row, column));
    }
  };

  Real mean = 0;
  if (kRecolours && limits.contrast > 0) {
    for (int pixel = threadIdx.x; pixel < kPixels; pixel += kThreads) {
      sample(pixel, [&](int c, Real value) {
        mean += distortion.brighten(value) * grey_weight<Real>(c, kChannels);
      });
    }
    mean = block_sum<kThreads>(mean) / Real(kPixels);
  }

  for (int pixel = blockIdx.y * kThreads + threadIdx.x; pixel < kPixels;
       pixel += gridDim.y * kThreads) {
    T* const out = x + (1LL * slot * kPixels + pixel) * kChannels;
    const auto store = [&](int c, Real value) {
      out[c] = T(value * data.scale[c] + data.offset[c]);
    };
    const auto lit = [&](Real value) {
      return kRecolours ? distortion.add_contrast(distortion.brighten(value), mean) : value;
    };
    if constexpr (kRecolours && kChannels == 3) {
      Real r, g, b;
      sample(pixel, [&](int c, Real value) { (c == 0 ? r : c == 1 ? g : b) = lit(value); });
      distortion.tint(r, g, b);
      store(0, r), store(1, g), store(2, b);
    } else {
      sample(pixel, [&](int c, Real value) { store(c, lit(value)); });
    }
  }
}

// The kernels that use the counter-based generator: its next key, dropout and augmented batches.
// Threads   One for each pack that is written.
#include "flat.cuh"

#include "../common/batch.h"
#include "../common/random.h"

template <class Word>
__global__ __launch_bounds__(1) void draw(Word* generator, Word* key) {
  wait_for_earlier_kernels();
  const Word seed = generator[0], count = generator[1];
  *key = draw_key(seed, count);
  generator[1] = count + 1;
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

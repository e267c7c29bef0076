// Resampling of NHWC images by two sparse matrices, as in pycnn/problems/resampling.py.
// Threads   One for each pack of y. Neighbours read the same pixels of x, from the cache.
#include "flat.cuh"

template <class Real>
struct Taps {
  const int *starts, *sources;
  const Real* weights;
};

template <class Index>
struct Resizing {
  Index packs;  // of y
  int channels, height, width, out_height, out_width;
};

template <class T, int kWidth, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void resample(Resizing<Index> shape, const T* x,
                                                   Taps<Real> taps, T* y) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const Index pack = thread_in_grid<Index>();
  if (pack >= shape.packs) return;
  const int across = shape.channels / kWidth;
  const Index pixel = pack / across, line = pixel / shape.out_width,
              image = line / shape.out_height;
  const int p = line - image * shape.out_height, q = pixel - line * shape.out_width;
  x += (pack - pixel * across) * kWidth;

  const int left = taps.starts[shape.out_height + q], right = taps.starts[shape.out_height + q + 1];
  V sum(0);
#pragma unroll 1
  for (int i = taps.starts[p], bottom = taps.starts[p + 1]; i < bottom; ++i) {
    const Index row = (image * shape.height + taps.sources[i]) * shape.width;
    const Real weight = taps.weights[i];
#pragma unroll 2
    for (int j = left; j < right; ++j)
      sum =
          sum + V(weight * taps.weights[j]) * L::load(x + (row + taps.sources[j]) * shape.channels);
  }
  L::store(y + pack * kWidth, sum);
}

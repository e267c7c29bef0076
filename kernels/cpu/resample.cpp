// Resampling of NHWC images: each row of the result is a blend of rows, and then of their pixels.
#include "simd.h"

namespace VARIANT {
namespace {

// A sparse matrix, as in pycnn/problems/resampling.py.
struct Taps {
  const int32_t *starts, *sources;
  const Real* weights;

  // Makes `to` the blend that line o asks for of x's items, each of `size` elements.
  PYCNN_INLINE void blend(Index o, const Real* x, Index size, Real* to) const {
    const Index first = starts[o], count = starts[o + 1] - first;
    const auto term = [&](Index tap) {
      return [item = x + sources[tap] * size, weight = Vec(weights[tap])](Lanes lanes, Index i) {
        return weight * lanes.load(item + i);
      };
    };
    const auto fill = [&](auto... terms) {
      for_lanes(size, [&](Lanes lanes, Index i) { lanes.store(to + i, (terms(lanes, i) + ...)); });
    };
    if (count == 1) return fill(term(first));
    if (count == 2) return fill(term(first), term(first + 1));
    fill([&](Lanes lanes, Index i) {
      Vec sum(0);
      for (Index tap = first; tap < first + count; ++tap) sum += term(tap)(lanes, i);
      return sum;
    });
  }

  bool copies(Index o) const { return starts[o + 1] == starts[o] + 1 && weights[starts[o]] == 1; }
};

struct Resizing {
  Index images, channels, height, width, out_height, out_width;
};

PYCNN_FLATTEN void resample(Share share, const Real* x, const Taps taps, Real* y,
                            const Resizing shape) {
  const Index channels = shape.channels, row_size = shape.width * channels;
  Scratch scratch;
  Real* const blended = scratch.take<Real>(row_size);
  for (const Index line : share.of(shape.images * shape.out_height)) {
    const Index p = line % shape.out_height;
    const Real* row = x + line / shape.out_height * shape.height * row_size;
    if (taps.copies(p))
      row += taps.sources[taps.starts[p]] * row_size;
    else
      taps.blend(p, std::exchange(row, blended), row_size, blended);
    for (Index q = 0; q < shape.out_width; ++q)
      taps.blend(shape.out_height + q, row, channels, y + (line * shape.out_width + q) * channels);
  }
}

EXPORT_KERNELS(KERNEL(resample));

}  // namespace
}  // namespace VARIANT

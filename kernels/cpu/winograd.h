// Winograd convolution for square filters of kTaps = 3 or 5 at stride 1. A 6x6 patch of input gives
// a cell of 4x4 or 2x2 outputs through 36 independent matrix products, one for each pair of points.
// The `patches` window has 6 taps, and the cell's side as its stride.
//
// Where that would be inexact, the same kernels multiply directly: around an outlier, and where
// results are so small beside their factors that quantising would show.
#pragma once

#include "magnitudes.h"
#include "multiply.h"
#include "panels.h"
#include "winograd_transforms.h"

namespace VARIANT {

constexpr int kProducts = kPoints * kPoints;
constexpr int side_of(int taps) { return kPoints + 1 - taps; }

// 36 matrices.
template <class T>
struct Planes {
  Index row_stride, plane_stride;
  T* data;

  // An odd number of lines keeps the planes from all falling into one set of the cache.
  Planes(Scratch& scratch, Index rows, Index columns, Index sets = 1)
      : row_stride(round_up(columns, kLanes)),
        plane_stride(round_up(rows * row_stride, kLine) | kLine),
        data(scratch.take<T>(sets * kProducts * plane_stride)) {}

  T* plane(Index product) const { return data + product * plane_stride; }
  T* plane(int i, int j) const { return plane(i * kPoints + j); }

  Planes moved(Index offset) const {
    Planes planes = *this;
    planes.data += offset;
    return planes;
  }

 private:
  static constexpr Index kLine = kLineBytes / sizeof(T);
};

// Some adjacent cells of a band.
struct Run {
  Index first, count;
};

// For each run of at most `cells` cells, calls visit(run, panel number) for each of this thread's
// panels, after begin(run, panel) for the first of each group.
template <class Begin, class Visit>
void for_each_run(Share filter_share, Index band_cells, Index cells, const Panels& panels,
                  Begin begin, Visit visit) {
  for (Share part{0, ceil_div(band_cells, cells)}; part.thread < part.threads; ++part.thread) {
    const Run run{part.begin(band_cells), part.end(band_cells) - part.begin(band_cells)};
    Index group = -1;
    for (const Index number : filter_share.of(panels.count())) {
      if (const Panel panel = panels[number]; std::exchange(group, panel.group) != panel.group)
        begin(run, panel);
      visit(run, number);
    }
  }
}

inline bool all_finite(const Real* values, Index count) {
  return std::all_of(values, values + count, [](Real value) { return value < kInfinity; });
}

// Tells whether sums of quantised factors stand clear of the noise that rounding them made.
struct Clarity {
  Vec peak{0};

  PYCNN_INLINE void consider(Vec sums) {
    if constexpr (kNarrow) peak = fast_max(peak, sums * sums);
  }

  // The noise does not depend on the data, as the factors' norms are fixed.
  PYCNN_INLINE bool is_clear_of(Real noise) const {
    constexpr Real kMargin = 250;
    return !kNarrow || across_lanes(peak, fast_max).lanes[0] >= kMargin * kMargin * noise * noise;
  }
};

// The results of each channel and each filter must have this many times the energy of their noise.
constexpr Real kAudible = 32 * 32;

PYCNN_INLINE Real total(Vec values) {
  return across_lanes(values, [](Vec a, Vec b) { return a + b; }).lanes[0];
}

// Of the quanta that are not zero.
struct Extremes {
  Real least, largest;
};

PYCNN_INLINE Extremes extremes_of(const Real* quanta, Index count) {
  Vec least(kInfinity), largest(0);
  for_lanes(count, [&](Lanes lanes, Index i) {
    const Vec some = lanes.load(quanta + i);
    least = select(some > Vec(0), fast_min(least, some), least);
    largest = fast_max(largest, some);
  });
  return {across_lanes(least, fast_min).lanes[0], across_lanes(largest, fast_max).lanes[0]};
}

// Writes the square of each quantum over the largest, in whole vectors: its share of the noise.
// Returns their sum.
PYCNN_INLINE Real weigh(const Real* quanta, Index count, Real* weights) {
  const Vec scale = quantising_scale(Vec(extremes_of(quanta, count).largest));
  Vec sum(0);
  for_lanes(count, [&](Lanes lanes, Index i) {
    const Vec ratio = lanes.load(quanta + i) * scale;
    store(weights + i, ratio * ratio);
    sum += ratio * ratio;
  });
  return total(sum);
}

#define FOR_BOTH_SIZES(name) KERNEL_AS(#name "_3", name<3>), KERNEL_AS(#name "_5", name<5>)

}  // namespace VARIANT

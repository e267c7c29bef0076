// What the launches of Winograd's weight gradient share.
#pragma once

#include "winograd.h"

namespace VARIANT {

// Each row of the thread grid sums its own cells into a [filter][tap][channel] of `size` elements.
struct Partials {
  Real *dw, *others;
  Index count, size;

  Real* operator[](Index n) const { return n ? others + (n - 1) * size : dw; }

  PYCNN_INLINE Vec sum(Lanes lanes, Index at) const {
    Vec sum = lanes.load(dw + at);
    for (Index n = 0; n < count - 1; ++n) sum += lanes.load(others + n * size + at);
    return sum;
  }
};

// The patches of x and the cells of dy, a band at a time.
class CellBands {
 public:
  CellBands(Scratch& scratch, const Images& x, const Window& patches, const Division& division,
            const Images& dy, const Panels& panels)
      : inputs(scratch, x, patches, division, Access::channel_vectors, panels.channels),
        gradients(scratch, dy, tiling(dy, patches.rows.out, patches.cols.out, patches.rows.stride),
                  division, Access::channel_vectors, panels.filters),
        side_(patches.rows.stride),
        x_corners_(inputs.corners(scratch)),
        dy_corners_(gradients.corners(scratch)) {}

  Patches x(Run run, Index channel, Index count) const {
    return {inputs, {x_corners_ + run.first, size_t(run.count)}, kPoints, channel, count};
  }
  Patches dy(Run run, Index filter, Index count) const {
    return {gradients, {dy_corners_ + run.first, size_t(run.count)}, side_, filter, count};
  }

  Bands inputs, gradients;

 private:
  Index side_;
  const Index *x_corners_, *dy_corners_;
};

}  // namespace VARIANT

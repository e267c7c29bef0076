// The size of the terms that Winograd's forward pass stands for: each is an input times a weight.
// A result that is small beside them has cancelled, where one that is small with them has not.
#pragma once

#include "winograd.h"

namespace VARIANT {

class Terms {
 public:
  Terms(Scratch& scratch, const Panels& panels, Index taps)
      : panels_(panels),
        taps_(taps),
        row_size_(round_up(panels.channels, kLanes)),
        inputs_(scratch.take<Real>(taps * taps * row_size_)) {}

  // Sums the squares of the scaled inputs that each weight meets. One window stands for each cell.
  PYCNN_FLATTEN void take(const Patches& patches, const Survey& survey, const Cells& cells,
                          Real scale) {
    std::fill_n(inputs_, taps_ * taps_ * row_size_, Real(0));
    for (Index cell = 0; cell < cells.count(); ++cell) {
      if (survey.has_outlier(cell)) continue;
      const Cells::Place place = cells[cell];
      const Vec windows(place.rows * place.columns);
      for (Index tap = 0; tap < taps_ * taps_; ++tap) {
        const Stored* const pixel =
            patches.data() + patches.corners[cell] +
            patches.bands.tap(place.rows / 2 + tap / taps_, place.columns / 2 + tap % taps_);
        for (Index c = 0; c < row_size_; c += kLanes) {
          const Vec x = Lanes(kLanes).load(pixel + c) * Vec(scale);
          Real* const sum = inputs_ + tap * row_size_ + c;
          store(sum, load(sum) + windows * x * x);
        }
      }
    }
  }

  // The sum of the squares of the terms, for a vector of packed filters times this scale.
  PYCNN_FLATTEN Vec energy(const Stored* weights, Vec scale) const {
    Vec sums[kDepth] = {};
    for (Index tap = 0; tap < taps_ * taps_; ++tap) {
      const Real* const inputs = inputs_ + tap * row_size_;
      for (Index c = 0; c < panels_.channels; c += kDepth, weights += kDepth * panels_.width) {
        unroll<kDepth>([&](auto n) {
          const Vec weight = factor<n>(load_factors(weights)) * scale;
          sums[n] += weight * weight * Vec(inputs[c + n]);
        });
      }
    }
    return kDepth > 1 ? sums[0] + sums[kDepth - 1] : sums[0];
  }

 private:
  Panels panels_;
  Index taps_, row_size_;
  Real* inputs_;
};

}  // namespace VARIANT

// Per-channel moments that each thread gathers in (count, mean, m2) rows of its own.
#pragma once

#include "maths.h"

#include "../common/normalisation.h"

namespace VARIANT {

struct RunningMoments {
  Real* rows;
  Index channels;

  static RunningMoments of_thread(Real* all, Index channels, Index thread) {
    return {all + thread * 3 * round_up(channels, kLanes), round_up(channels, kLanes)};
  }

  void clear() const { std::fill_n(rows, 3 * channels, Real(0)); }

  Moments<Vec> get(Lanes lanes, Index c) const {
    return {lanes.load(rows + c), lanes.load(rows + channels + c),
            lanes.load(rows + 2 * channels + c)};
  }

  // Takes in the few values that for_each_value passes to its argument.
  template <class ForEach>
  PYCNN_INLINE void add(Lanes lanes, Index c, ForEach for_each_value) const {
    Index count = 0;
    Vec pivot(0), sum(0), squares(0);
    for_each_value([&](Vec value) {
      if (count++ == 0) pivot = value;
      sum += value - pivot;
      squares += (value - pivot) * (value - pivot);
    });
    if (count == 0) return;
    const auto all = get(lanes, c).merged(Moments<Vec>::around(pivot, Vec(count), sum, squares));
    lanes.store(rows + c, all.count);
    lanes.store(rows + channels + c, all.mean);
    lanes.store(rows + 2 * channels + c, all.m2);
  }
};

}  // namespace VARIANT

// Batch norm's statistics, and the per-channel sums that each thread gathers in rows of its own.
#pragma once

#include "maths.h"

#include "../common/normalisation.h"

namespace VARIANT {

// Those that a kernel does not need are null.
struct Statistics {
  const Real *mean, *var, *gamma, *beta;
  double eps;

  Vec inverse(Lanes lanes, Index c) const {
    return inverse_deviation(lanes.load(var + c), Vec(eps));
  }
  Vec scale(Lanes lanes, Index c) const { return lanes.load(gamma + c) * inverse(lanes, c); }
};

// The GradientSums so far, then what rounding has lost of them, then each channel's scale.
struct RunningSums {
  static constexpr int kRows = 5;
  Real* rows;
  Index channels;

  static RunningSums of_thread(Real* all, Index channels, Index thread) {
    return {all + thread * kRows * round_up(channels, kLanes), round_up(channels, kLanes)};
  }

  Real* scales() const { return rows + 4 * channels; }
  void clear() const { std::fill_n(rows, 4 * channels, Real(0)); }

  GradientSums<Vec> get(Lanes lanes, Index c) const {
    const auto total = [&](const Real* sum) {
      const Vec lost = lanes.load(sum + 2 * channels);
      return lanes.load(sum) + select(lost == lost, lost, Vec(0));
    };
    return {total(rows + c), total(rows + channels + c)};
  }

  PYCNN_INLINE void add(Lanes lanes, Index c, const GradientSums<Vec>& more) const {
    const auto add_to = [&](Real* sum, Vec term) {
      const Vec before = lanes.load(sum), after = before + term;
      lanes.store(sum, after);
      lanes.store(sum + 2 * channels, lanes.load(sum + 2 * channels) + ((before - after) + term));
    };
    add_to(rows + c, more.dy), add_to(rows + channels + c, more.dy_centred);
  }
};

// Rows of count, mean and m2.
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
    merge(lanes, c, Moments<Vec>::around(pivot, Vec(count), sum, squares));
  }

  PYCNN_INLINE void merge(Lanes lanes, Index c, const Moments<Vec>& more) const {
    const auto all = get(lanes, c).merged(more);
    lanes.store(rows + c, all.count);
    lanes.store(rows + channels + c, all.mean);
    lanes.store(rows + 2 * channels + c, all.m2);
  }
};

}  // namespace VARIANT

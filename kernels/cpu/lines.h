// Working along the middle axis of an (outer, length, inner) array. If inner is 1, a line is
// contiguous and its vectors lie along it; otherwise each lane follows a line of its own.
#pragma once

#include "maths.h"

#include "../common/elementwise.h"

namespace VARIANT {

struct Extent {
  Index outer, length, inner;
};

// A term is a function of (lanes, element offset) that gives a vector.
template <bool kContiguous>
struct Line {
  Index start, length, stride;
  Lanes across;  // the lanes of a result, one for each line

  Index steps() const { return kContiguous ? ceil_div(length, kLanes) : length; }
  Lanes lanes(Index step) const { return kContiguous ? Lanes(length - step * kLanes) : across; }
  Index at(Index step) const { return start + step * (kContiguous ? kLanes : stride); }

  template <class Visit>
  PYCNN_INLINE void for_each(Visit visit) const {
    for (Index step = 0; step < steps(); ++step) visit(lanes(step), at(step));
  }

  template <class Term>
  PYCNN_INLINE Vec sum(Term term) const {
    const Vec sums =
        pairwise_sum(0, steps(), [&](Index step) { return padded(term, step, Vec(0)); });
    return kContiguous ? across_lanes(sums, op::add<Vec>) : sums;
  }

  // Of a line that is not empty.
  PYCNN_INLINE Vec max(const Real* x) const {
    const Vec first = kContiguous ? Vec(x[start]) : across.load(x + start);
    const auto value = [&](Lanes lanes, Index i) { return lanes.load(x + i); };
    Vec best = first;
    for (Index step = 0; step < steps(); ++step)
      best = op::maximum(best, padded(value, step, first));
    return kContiguous ? across_lanes(best, op::maximum<Vec>) : best;
  }

  template <class Term>
  PYCNN_INLINE Vec padded(Term term, Index step, Vec filler) const {
    const Vec value = term(lanes(step), at(step));
    return kContiguous && lanes(step).count < kLanes ? lanes(step).or_else(value, filler) : value;
  }
};

// Calls visit(line, result offset) for this thread's lines, each cut into `pieces`; results are
// laid out as (outer, pieces, inner).
template <class Visit>
PYCNN_INLINE void for_each_line(Share share, Extent e, Index pieces, Visit visit) {
  const Index vectors = ceil_div(e.inner, kLanes);
  for (const Index task : share.of(e.outer * pieces * vectors)) {
    const Index row = task / vectors, column = task % vectors * kLanes;
    const Share piece{row % pieces, pieces};
    const Index start = (row / pieces * e.length + piece.begin(e.length)) * e.inner + column;
    const Index length = piece.end(e.length) - piece.begin(e.length);
    if (e.inner == 1)
      visit(Line<true>{start, length, 1, Lanes(1)}, row);
    else
      visit(Line<false>{start, length, e.inner, Lanes(e.inner - column)}, row * e.inner + column);
  }
}

}  // namespace VARIANT

// Working along the middle axis of an (outer, length, inner) array. If inner is 1, a line is
// contiguous and its vectors lie along it; otherwise each lane follows a line of its own.
#pragma once

#include <functional>

#include "maths.h"

#include "../common/elementwise.h"

namespace VARIANT {

struct Extent {
  Index outer, length, inner;
};

// Combines term(i) over a few i, in four chains so that none waits on the last.
template <class Term, class Combine>
PYCNN_INLINE Vec reduce_run(Index begin, Index end, Vec neutral, const Term& term,
                            Combine combine) {
  Vec chains[] = {neutral, neutral, neutral, neutral};
  for (; begin + 4 <= end; begin += 4)
    unroll<4>([&](auto n) { chains[n] = combine(chains[n], term(begin + n)); });
  for (; begin < end; ++begin) chains[0] = combine(chains[0], term(begin));
  return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
}

constexpr Index kMaxRun = 256;

// The same over any number, by halves, so that a sum's error does not grow with its length.
template <class Term, class Combine>
PYCNN_FLATTEN PYCNN_NOINLINE Vec reduce_pairwise(Index begin, Index end, Vec neutral,
                                                 const Term term, Combine combine) {
  if (end - begin <= kMaxRun) return reduce_run(begin, end, neutral, term, combine);
  const Index middle = begin + (end - begin) / 2;
  const Vec first = reduce_pairwise(begin, middle, neutral, term, combine);
  return combine(first, reduce_pairwise(middle, end, neutral, term, combine));
}

// A term is a function of (lanes, element offset) that gives a vector.
template <bool kContiguous>
struct Line {
  Index start, length, stride;
  Lanes across;  // the lanes of a result, one for each line

  template <class Visit>
  PYCNN_INLINE void for_each(Visit visit) const {
    if (kContiguous)
      return for_lanes(length, [&](Lanes lanes, Index i) { visit(lanes, start + i); });
    for (Index i = 0; i < length; ++i) visit(across, start + i * stride);
  }

  template <class Term, class Combine>
  PYCNN_INLINE Vec reduce(Vec neutral, Term term, Combine combine) const {
    const Index steps = kContiguous ? length / kLanes : length;
    const auto step = [line = *this, term](Index i) {
      return kContiguous ? term(Lanes(kLanes), line.start + i * kLanes)
                         : term(line.across, line.start + i * line.stride);
    };
    Vec result = steps <= kMaxRun ? reduce_run(0, steps, neutral, step, combine)
                                  : reduce_pairwise(0, steps, neutral, step, combine);
    if (!kContiguous) return result;
    if (const Lanes tail(length % kLanes); tail.count)
      result = combine(result, tail.or_else(term(tail, start + steps * kLanes), neutral));
    return across_lanes(result, combine);
  }

  template <class Term>
  PYCNN_INLINE Vec sum(Term term) const {
    return reduce(Vec(0), term, std::plus{});
  }

  // Of a line that is not empty; NaN if it holds one.
  PYCNN_INLINE Vec max(const Real* x) const {
    return extreme(x, [](Vec a, Vec b) { return op::maximum(a, b); });
  }

  // Quicker, but may miss a NaN.
  PYCNN_INLINE Vec peak(const Real* x) const {
    return extreme(x, [](Vec a, Vec b) { return fast_max(a, b); });
  }

  template <class Combine>
  PYCNN_INLINE Vec extreme(const Real* x, Combine combine) const {
    const Vec first = kContiguous ? Vec(x[start]) : across.load(x + start);
    return reduce(first, [x](Lanes lanes, Index i) { return lanes.load(x + i); }, combine);
  }
};

// Calls visit(line, result offset) for this thread's lines, each cut into `pieces`; results are
// laid out as (outer, pieces, inner).
template <class Visit>
PYCNN_INLINE void for_each_line(Share share, Extent e, Index pieces, Visit visit) {
  if (e.inner == 1 && pieces == 1) {  // often many short rows, so without the divisions below
    for (const Index row : share.of(e.outer))
      visit(Line<true>{row * e.length, e.length, 1, Lanes(1)}, row);
    return;
  }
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

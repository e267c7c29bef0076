// Reading and writing by index, along the middle axis of an (images, length, channels) array.
#include "fault.h"
#include "simd.h"

#include "../common/indexing.h"

namespace VARIANT {
namespace {

// `count` indices into each line of `size` values.
struct Indexing {
  const Index* indices;
  Fault* fault;
  Index images, channels, size, count, lowest;
  bool shared;  // one line of indices serves all

  // Calls visit(a channel, the element that its index names or else -1, how many channels from
  // there on have that index) over a row of indices.
  template <class Visit>
  PYCNN_INLINE void for_each(Index image, Index j, Visit visit) const {
    const auto element = [&](Index index, Index c) {
      index = wrapped(index, lowest);
      return fault->in_range(index, size) ? (image * size + index) * channels + c : -1;
    };
    if (shared) return visit(0, element(indices[j], 0), channels);
    const Index* const row = indices + (image * count + j) * channels;
    for (Index c = 0; c < channels; ++c) visit(c, element(row[c], c), 1);
  }

  bool has_fault() const {
    for (const Index index : std::span(indices, shared ? count : images * count * channels))
      fault->in_range(wrapped(index, lowest), size);
    return fault->bound;
  }
};

// From this length on the C library's copy is quicker than a loop, as it need not read its target.
constexpr Index kLongRow = 256;

PYCNN_INLINE void copy_row(const Real* __restrict from, Index length, Real* __restrict to) {
  if (length == 1)
    *to = *from;
  else if (length >= kLongRow)
    std::copy_n(from, length, to);
  else
    for_lanes(length, [&](Lanes lanes, Index c) { lanes.store(to + c, lanes.load(from + c)); });
}

PYCNN_FLATTEN void take(Share share, const Real* x, Real* y, const Indexing by) {
  const Index first = share.begin(by.images * by.count);
  Index image = first / by.count, j = first % by.count;
  for (const Index row : share.of(by.images * by.count)) {
    Real* const to = y + row * by.channels;
    by.for_each(image, j, [&](Index c, Index from, Index length) {
      if (from >= 0)
        copy_row(x + from, length, to + c);
      else
        std::fill_n(to + c, length, Real(0));
    });
    if (++j == by.count) j = 0, ++image;
  }
}

// Each element of y belongs to one thread, which fixes the order of its sums. Threads take whole
// images, or else one of several `pieces` of an image's rows, and skip the indices into the others.
template <bool kAccumulate>
PYCNN_FLATTEN void scatter(Share share, const Real* x, Real* y, const Indexing by, Index pieces,
                           bool in_place) {
  if (in_place && by.has_fault()) return;
  for (const Index task : share.of(by.images * pieces)) {
    const Share piece{task % pieces, pieces};
    const Index image = task / pieces;
    const Index begin = (image * by.size + piece.begin(by.size)) * by.channels;
    const Index end = (image * by.size + piece.end(by.size)) * by.channels;
    if (!in_place) std::fill(y + begin, y + end, Real(0));
    for (Index j = 0; j < by.count; ++j) {
      const Real* const from = x + (image * by.count + j) * by.channels;
      by.for_each(image, j, [&](Index c, Index to, Index length) {
        if (to < begin || to >= end) return;
        if (!kAccumulate) return copy_row(from + c, length, y + to);
        for (Index i = 0; i < length; ++i) y[to + i] += from[c + i];
      });
    }
  }
}

EXPORT_KERNELS(KERNEL(take), KERNEL_AS("scatter", scatter<false>),
               KERNEL_AS("scatter_add", scatter<true>));

}  // namespace
}  // namespace VARIANT

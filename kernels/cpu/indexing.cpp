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

  // Calls visit(c, whether its index is in range, the element named) for some channels of a row of
  // indices. A shared index is checked once, which leaves a loop over adjacent elements.
  template <class Visit>
  PYCNN_INLINE void for_each(Index image, Index j, Index begin, Index end, Visit visit) const {
    const auto row = [&](Index index) {
      index = wrapped(index, lowest);
      return fault->in_range(index, size) ? (image * size + index) * channels : -1;
    };
    if (!shared) {
      for (Index c = begin; c < end; ++c) {
        const Index first = row(indices[(image * count + j) * channels + c]);
        visit(c, first >= 0, first + c);
      }
    } else if (const Index first = row(indices[j]); first >= 0) {
      for (Index c = begin; c < end; ++c) visit(c, true, first + c);
    } else {
      for (Index c = begin; c < end; ++c) visit(c, false, 0);
    }
  }
};

PYCNN_FLATTEN void take(Share share, const Real* x, Real* y, const Indexing by) {
  const Index first = share.begin(by.images * by.count);
  Index image = first / by.count, j = first % by.count;
  for (const Index row : share.of(by.images * by.count)) {
    Real* const to = y + row * by.channels;
    by.for_each(image, j, 0, by.channels,
                [&](Index c, bool valid, Index from) { to[c] = valid ? x[from] : 0; });
    if (++j == by.count) j = 0, ++image;
  }
}

// Each line belongs to one thread, which fixes the order of its sums. Threads take whole images,
// or else one of several `pieces` of an image's channels.
template <bool kAccumulate>
PYCNN_FLATTEN void scatter(Share share, const Real* x, Real* y, const Indexing by, Index pieces) {
  for (const Index task : share.of(by.images * pieces)) {
    const Share piece{task % pieces, pieces};
    const Index image = task / pieces, begin = piece.begin(by.channels),
                end = piece.end(by.channels);
    Real* const plane = y + image * by.size * by.channels;
    if (pieces == 1) {
      std::fill_n(plane, by.size * by.channels, Real(0));
    } else {
      for (Index i = 0; i < by.size; ++i)
        std::fill_n(plane + i * by.channels + begin, end - begin, Real(0));
    }
    for (Index j = 0; j < by.count; ++j) {
      const Real* const from = x + (image * by.count + j) * by.channels;
      by.for_each(image, j, begin, end, [&](Index c, bool valid, Index to) {
        if (valid) y[to] = kAccumulate ? y[to] + from[c] : from[c];
      });
    }
  }
}

EXPORT_KERNELS(KERNEL(take), KERNEL_AS("scatter", scatter<false>),
               KERNEL_AS("scatter_add", scatter<true>));

}  // namespace
}  // namespace VARIANT

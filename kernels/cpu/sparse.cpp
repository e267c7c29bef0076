// Both gradients of a convolution that a 2x2 stride-2 max pool follows, straight from the pooled
// gradient and its mask. Only the argmax of a window has a gradient, and behind a ReLU often not
// even that, so each works from lists of the values that are not zero.
//   Vectors   lie along a filter row, whose S * C elements are contiguous in the image too.
//   Weights   are [filter][r][S * C, padded to whole vectors].
//   Requires  one group, no dilation across, and an even number of output rows and columns.
#include "bands.h"
#include "epilogue.h"
#include "multiply.h"

namespace VARIANT {
namespace {

struct Term {
  int offset;
  Real value;
};

struct SparseRow {
  const Term *begin, *end;
  Real* sums;
};

// One vector of a filter: where it lies in what is read, and in the sums.
struct Slot {
  Index from, to, count;
};

// Without a mask, which GCC would keep here even when it is full.
template <class T>
PYCNN_INLINE Vec load_reals(const T* from) {
#ifdef STORED
  if constexpr (std::is_same_v<T, Stored>)
    return from_bfloat16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  else
#endif
    return load(from);
}

// sums[slot.to] += term.value * dense[term.offset + slot.from], over all terms and kSlots slots.
template <int kSlots, class T>
PYCNN_FLATTEN void add_terms(std::span<const SparseRow> rows, const T* dense, const Slot* slots) {
  const T* from[kSlots];
  Index to[kSlots];
  Bits used[kSlots];
  unroll<kSlots>([&](auto j) {
    from[j] = dense + slots[j].from;
    to[j] = slots[j].to;
    used[j] = lane_numbers() < Vec(slots[j].count);
  });
  for (const SparseRow row : rows) {
    Vec sums[kSlots];
    unroll<kSlots>([&](auto j) { sums[j] = Vec(0); });
    for (const Term term : std::span(row.begin, row.end)) {
      unroll<kSlots>(
          [&](auto j) { sums[j] += Vec(term.value) * load_reals(from[j] + term.offset); });
    }
    unroll<kSlots>([&](auto j) {
      // Whole vectors, because the next row's loads would have to wait for a masked store.
      store(row.sums + to[j], load(row.sums + to[j]) + select(used[j], sums[j], Vec(0)));
    });
  }
}

template <class T>
void sparse_multiply(std::span<const SparseRow> rows, const T* dense, std::span<const Slot> slots) {
  constexpr int kMaxSlots = 10;  // each takes a general register
  const Index passes = ceil_div(slots.size(), kMaxSlots);
  for (Share pass{0, passes}; pass.thread < passes; ++pass.thread) {
    const Index first = pass.begin(slots.size());
    dispatch<kMaxSlots>(pass.end(slots.size()) - first - 1,
                        [&](auto last) { add_terms<last + 1>(rows, dense, &slots[first]); });
  }
}

// A filter's slots, from the image (whose filter rows are `down` apart) to the weights.
std::span<Slot> filter_slots(Scratch& scratch, const Window& window, Index channels, Index down) {
  const Index run = window.cols.taps * channels, vectors = ceil_div(run, kLanes),
              count = window.rows.taps * vectors;
  Slot* slots = scratch.take<Slot>(count);
  for (Index i = 0; i < count; ++i) {
    const Index along = i % vectors * kLanes;
    slots[i] = {i / vectors * down + along, i * kLanes, std::min<Index>(kLanes, run - along)};
  }
  return {slots, size_t(count)};
}

// A row for each filter, listing the windows of x that it gave a maximum at.
// Each row of the thread grid leaves its own gradient in `partials`.
void sparse_wgrad(Share share, Images x, Window window, Division division, Images dy,
                  Real* partials) {
  Scratch scratch;
  Bands bands(scratch, x, window, division, Access::row_vectors, window.cols.taps * x.channels);
  const auto slots = filter_slots(scratch, window, x.channels, bands.tap(1, 0));
  const Index filters = dy.channels, filter_size = slots.size() * kLanes;
  const Share split = share.row(division.filter_splits),
              filter_share = share.column(division.filter_splits);
  Real* const dw = partials + split.thread * filters * filter_size;
  std::fill(dw + filter_share.begin(filters) * filter_size,
            dw + filter_share.end(filters) * filter_size, Real(0));

  const Index across = window.cols.out / 2, most = division.images * division.rows / 2 * across;
  int* corners = scratch.take<int>(most);
  for (Index i = 0; i < most; ++i)
    corners[i] = bands.corner(i / across / (division.rows / 2),
                              i / across % (division.rows / 2) * 2, i % across * 2);
  const int shifts[] = {0, int(bands.corner(0, 0, 1)), int(bands.corner(0, 1, 0)),
                        int(bands.corner(0, 1, 1))};
  Term* terms = scratch.take<Term>(filters * most);
  SparseRow* rows = scratch.take<SparseRow>(filters);

  bands.for_each(split, [&](const Band& band, const Band&) {
    const Index first =
        (band.first_image * (window.rows.out / 2) + band.first_row / 2) * across * filters;
    Term* next = terms;
    SparseRow* row = rows;
    for (const Index k : filter_share.of(filters)) {
      const Term* begin = next;
      for (Index i = 0, at = first + k, count = bands.outputs(band) / 4; i < count;
           ++i, at += filters) {
        const Real value = dy.data[at];
        *next = {corners[i] + shifts[dy.mask[at] & 3], value};
        next += value != 0;
      }
      *row++ = {begin, next, dw + k * filter_size};
    }
    sparse_multiply({rows, row}, bands.data(), slots);
  });
}

// A row for each pixel before the pool, listing the filters whose maximum it was. Their weights are
// added into a padded image, which then goes through the epilogue.
void sparse_dgrad(Share share, Images dy, Window window, Index channels, const Real* weights,
                  Epilogue epilogue) {
  epilogue.begin(share);
  constexpr Index kRunWindows = 64;
  const Axis &down = window.rows, &across = window.cols;
  const auto padded = [](const Axis& axis) {
    return Index(std::max(axis.size, axis.start(axis.out - 1) + axis.span()) + axis.pad);
  };
  const Index row_stride = padded(across) * channels, image_size = padded(down) * row_stride;
  const Index filters = dy.channels, windows = down.out / 2 * (across.out / 2);
  Scratch scratch;
  Real* dx = scratch.take<Real>(image_size + kLanes);
  const auto slots = filter_slots(scratch, window, channels, down.dilation * row_stride);
  for (Slot& slot : slots) std::swap(slot.from, slot.to);
  const int filter_size = slots.size() * kLanes;
  const Index* places = multiples(scratch, across.size, channels);
  Term* terms = scratch.take<Term>(4 * kRunWindows * filters);
  SparseRow rows[4 * kRunWindows];

  for (const Index image : share.of(dy.count)) {
    const Index result_size = down.size * across.size * channels;
    Lookahead ahead;
    epilogue.request(ahead, image * result_size, result_size, 1, 0);
    std::fill_n(dx, image_size + kLanes, Real(0));
    for (Index first = 0; first < windows; first += kRunWindows) {
      SparseRow* row = rows;
      for (Index i = first; i < std::min(windows, first + kRunWindows); ++i) {
        ahead.fetch(ceil_div(8 * channels, kLineElements));  // two tensors under one window
        Term* const lists = terms + (i - first) * 4 * filters;
        Term* ends[] = {lists, lists + filters, lists + 2 * filters, lists + 3 * filters};
        for (Index k = 0, at = (image * windows + i) * filters; k < filters; ++k, ++at) {
          const Real value = dy.data[at];
          Term*& end = ends[dy.mask[at] & 3];
          *end = {int(k) * filter_size, value};
          end += value != 0;
        }
        const Index p = i / (across.out / 2) * 2, q = i % (across.out / 2) * 2;
        for (int tap = 0; tap < 4; ++tap) {
          *row = {lists + tap * filters, ends[tap],
                  dx + (p + tap / 2) * down.stride * row_stride +
                      (q + tap % 2) * across.stride * channels};
          row += row->end > row->begin;
        }
      }
      sparse_multiply({rows, row}, weights, slots);
    }
    for (Index h = 0; h < down.size; ++h) {
      epilogue.finish({dx + (h + down.pad) * row_stride + across.pad * channels, channels, places,
                       across.size, (image * down.size + h) * across.size * channels, 0, channels});
    }
  }
}

EXPORT_KERNELS(KERNEL(sparse_wgrad), KERNEL(sparse_dgrad));

}  // namespace
}  // namespace VARIANT

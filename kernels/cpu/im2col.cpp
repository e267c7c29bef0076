// Convolution as a plain matrix product, with the windows written out as rows of a matrix.
#include "epilogue.h"
#include "multiply.h"
#include "panels.h"

#include "../common/window.h"

namespace VARIANT {
namespace {

struct Matrices {
  const Stored* data;
  Index group_stride;
  Strides strides;

  const Stored* at(Index group, Index row, Index column) const {
    return data + group * group_stride + row * strides.row + column * strides.column;
  }

  void request(Lookahead& ahead, Lookahead::Kind kind, const Stored* first, Index rows,
               Index columns) const {
    if (strides.column == 1)
      ahead.request(kind, first, columns, rows, strides.row);
    else
      ahead.request(kind, first, rows, columns, strides.column);
  }
};

// y[:, group] = epilogue(a[group] b[group]), with `panels.channels` as its K. b is packed a
// slice at a time as it is needed, so a dense layer's weights, which dwarf its batch, are read only
// once. The epilogue may not pool. Given `sums`, the product is stored there instead, or added with
// `accumulate`.
void gemm(Share share, Matrices a, Matrices b, Index rows, Panels panels, Index filter_splits,
          Epilogue epilogue, Real* sums, Layout layout, bool accumulate) {
  constexpr Index kRows = 480, kSliceK = 128 * kDepth;
  const Index slices = std::max<Index>(1, ceil_div(panels.channels, kSliceK));
  const Index slice_k = round_up(ceil_div(panels.channels, slices), kDepth * kLanes);
  // a is read where it lies, unless the factors of a lane are apart or the last lane is short.
  const bool packs_a = kNarrow && (a.strides.column != 1 || panels.channels % kDepth);
  const Index a_width = round_up(std::min(rows, kRows), kLanes) | kLanes;
  const Strides a_strides = packs_a ? Strides{kDepth, a_width} : a.strides;
  Scratch scratch;
  Stored* packed_a = scratch.take<Stored>(packs_a * panels.steps() * kDepth * a_width);
  const Index* a_rows = multiples(scratch, kRows, a_strides.row);
  const Index* a_steps = multiples(scratch, kSliceK / kDepth, kDepth * a_strides.column);
  const Index* places = multiples(scratch, kRows, layout.row);
  Stored* slice = scratch.take<Stored>(kSliceK * panels.width);
  Real* tile = scratch.take<Real>(kRows * panels.width);
  epilogue.begin(share);

  // A narrow product waits for a. Rows that are too long would leave the cache before their turn.
  const bool streams_a =
      panels.groups == 1 && panels.filters < panels.channels && panels.channels <= 2 * kSliceK;
  Lookahead ahead;
  const Index end = share.row(filter_splits).end(rows);
  for (Index first = share.row(filter_splits).begin(rows); first < end; first += kRows) {
    const Index count = std::min(kRows, end - first);
    if (streams_a)
      a.request(ahead, Lookahead::kInput, a.at(0, first + count, 0),
                std::min(kRows, end - first - count), panels.channels);
    Index group = -1;
    for (const Index number : share.column(filter_splits).of(panels.count())) {
      const Panel panel = panels[number];
      if (packs_a && std::exchange(group, panel.group) != panel.group) {
        pack_matrix(a.at(group, first, 0), {a.strides.column, a.strides.row}, panels.channels,
                    count, packed_a, a_width);
      }
      const Stored* const left = packs_a ? packed_a : a.at(panel.group, first, 0);
      const Index origin = layout.place(panel.group, first, 0);
      const Panel next = panels[(number + 1) % panels.count()];
      const Index next_origin = layout.place(next.group, first, 0) + next.first;
      if (sums)
        ahead.request(Lookahead::kOutput, sums + next_origin, next.columns, count, layout.row);
      else
        epilogue.request(ahead, next_origin, next.columns, count, layout.row);
      for (Index done = 0; done < panels.channels; done += slice_k) {
        const Index gemm_k = std::min(slice_k, panels.channels - done);
        pack_matrix(b.at(panel.group, done, panel.first), b.strides, gemm_k, panel.columns, slice,
                    panels.width);
        const Index after = done + gemm_k < panels.channels ? done + gemm_k : 0;
        const Panel& upcoming = after ? panel : next;
        b.request(ahead, Lookahead::kWeights, b.at(upcoming.group, after, upcoming.first),
                  std::min(slice_k, panels.channels - after), upcoming.columns);
        multiply<Stored>({.a = left + done * a_strides.column,
                          .rows = a_rows,
                          .steps = a_steps,
                          .b = slice,
                          .b_stride = kDepth * panels.width,
                          .c = sums ? sums + origin + panel.first : tile,
                          .c_stride = sums ? layout.row : panels.width,
                          .row_count = count,
                          .step_count = ceil_div(gemm_k, kDepth),
                          .columns = panel.columns,
                          .accumulate = accumulate || done > 0},
                         ahead);
      }
      if (!sums)
        epilogue.finish({tile, panels.width, places, count, origin + panel.first - panel.channel,
                         panel.channel, panel.columns});
    }
  }
}

// The same product for a few rows, where packing b would cost far more than multiplying by it.
// Both factors are contiguous along K, so each result is a dot product.
PYCNN_FLATTEN void dots(Share share, Matrices a, Matrices b, Index rows, Panels panels,
                        Epilogue epilogue, Layout layout) {
  constexpr int kTogether = 4;
  Scratch scratch;
  Real* tile = scratch.take<Real>(rows * panels.width);
  const Index* places = multiples(scratch, rows, layout.row);
  epilogue.begin(share);
  for (const Index number : share.of(panels.count())) {
    const Panel panel = panels[number];
    for (Index j = 0; j < panel.columns; j += kTogether) {
      const Stored* columns[kTogether];
      unroll<kTogether>([&](auto n) {
        columns[n] = b.at(panel.group, 0, panel.first + std::min(j + n, panel.columns - 1));
      });
      for (Index i = 0; i < rows; ++i) {
        const Stored* row = a.at(panel.group, i, 0);
        Native sums[kTogether] = {};
        for_factors(panels.channels, [&](Index k, Index count) {
          unroll<kTogether>([&](auto n) {
            multiply_add<Stored>(sums[n], load_factors(row + k, count),
                                 load_factors(columns[n] + k, count));
          });
        });
        for (Index n = 0; n < kTogether && j + n < panel.columns; ++n)
          tile[i * panels.width + j + n] = across_lanes(sums[n], op::add<Vec>).lanes[0];
      }
    }
    epilogue.finish({tile, panels.width, places, rows,
                     layout.place(panel.group, 0, 0) + panel.first - panel.channel, panel.channel,
                     panel.columns});
  }
}

// Windows as the rows of a matrix, each [group][r][s][channel of the group].
struct Unfolding {
  Window window;
  Index groups, channels;  // of one group

  // Calls visit(column, element of the image, length) for each run of window (p, q) that is
  // contiguous on both sides and free of padding.
  template <class Visit>
  PYCNN_INLINE void for_each_run(int p, int q, Visit visit) const {
    const Axis &rows = window.rows, &cols = window.cols;
    const bool whole_rows = groups == 1 && cols.dilation == 1;
    for (Index group = 0; group < groups; ++group) {
      for (int r = 0; r < rows.taps; ++r) {
        const int h = rows.input(p, r);
        for (int s = 0, taps = 1; rows.inside(h) && s < cols.taps; s += taps) {
          const int w = cols.input(q, s);
          if (!cols.inside(w)) continue;
          if (whole_rows) taps = std::min(cols.taps - s, cols.size - w);
          visit(((group * rows.taps + r) * cols.taps + s) * channels,
                ((1LL * h * cols.size + w) * groups + group) * channels, taps * channels);
          if (whole_rows) break;
        }
      }
    }
  }

  Index row_length() const { return groups * window.taps() * channels; }
  Index image_size() const { return groups * channels * window.rows.size * window.cols.size; }
};

// Writes the windows of `count` rows of outputs, from row `first` on, counted across images.
PYCNN_FLATTEN void im2col(Share share, const Stored* x, Stored* matrix, Unfolding u, Index first,
                          Index count) {
  const Axis &rows = u.window.rows, &cols = u.window.cols;
  for (const Index i : share.of(count)) {
    const Stored* image = x + (first + i) / rows.out * u.image_size();
    Stored* row = matrix + i * cols.out * u.row_length();
    std::fill_n(row, cols.out * u.row_length(), Stored{});
    for (int p = (first + i) % rows.out, q = 0; q < cols.out; ++q, row += u.row_length()) {
      u.for_each_run(p, q, [&](Index column, Index element, Index length) {
        copy_factors(image + element, length, row + column);
      });
    }
  }
}

// The transpose: adds such rows into dx, clearing an image when its first row comes. Windows
// overlap, so threads take whole images.
PYCNN_FLATTEN void col2im(Share share, const Real* matrix, Real* dx, Unfolding u, Index first,
                          Index count) {
  const Axis &rows = u.window.rows, &cols = u.window.cols;
  const Index first_image = first / rows.out;
  for (const Index n : share.of(ceil_div(first + count, rows.out) - first_image)) {
    const Index top = (first_image + n) * rows.out;
    Real* image = dx + (first_image + n) * u.image_size();
    if (top >= first) std::fill_n(image, u.image_size(), Real(0));
    // Down the columns, as a load that straddles the last pixel's store would have to wait for it.
    for (int q = 0; q < cols.out; ++q) {
      for (Index i = std::max(top, first); i < std::min(top + rows.out, first + count); ++i) {
        const Real* row = matrix + ((i - first) * cols.out + q) * u.row_length();
        u.for_each_run(i - top, q, [&](Index column, Index element, Index length) {
          for_lanes(length, [&](Lanes lanes, Index j) {
            lanes.store(image + element + j,
                        lanes.load(image + element + j) + lanes.load(row + column + j));
          });
        });
      }
    }
  }
}

EXPORT_KERNELS(KERNEL(gemm), KERNEL(dots), KERNEL(im2col), KERNEL(col2im));

}  // namespace
}  // namespace VARIANT

// Winograd convolution for square filters of kTaps = 3 or 5 at stride 1. A 6x6 patch of input gives
// a cell of 4x4 or 2x2 outputs through 36 independent matrix products, one for each pair of points.
// The `patches` window has 6 taps, and the cell's side as its stride.
#include "bands.h"
#include "epilogue.h"
#include "multiply.h"
#include "panels.h"
#include "winograd_transforms.h"

namespace VARIANT {
namespace {

constexpr int kProducts = kPoints * kPoints;
constexpr int side_of(int taps) { return kPoints + 1 - taps; }

// 36 matrices with a row for each of a few cells.
struct Planes {
  Index row_stride, plane_stride;
  Real* data;

  // The spare vector keeps the planes from all falling into one set of the cache.
  Planes(Scratch& scratch, Index cells, Index columns)
      : row_stride(round_up(columns, kLanes)),
        plane_stride(cells * row_stride | kLanes),
        data(scratch.take<Real>(kProducts * plane_stride)) {}

  Real* plane(Index product) const { return data + product * plane_stride; }
};

// Asks for the operands of the product after this one, unless they stay in cache between uses.
void request_next(Lookahead& ahead, const Panels& panels, const Real* weights, const Planes& inputs,
                  Index product) {
  constexpr Index kCached = (512 << 10) / sizeof(Real) / kProducts;
  const Index matrix = panels.channels * panels.width;
  if (panels.count() * matrix + inputs.plane_stride <= kCached) return;
  ahead.request(Lookahead::kWeights, weights + matrix, matrix);
  if (matrix + inputs.plane_stride > kCached * 2)
    ahead.request(Lookahead::kPlane, inputs.plane((product + 1) % kProducts), inputs.plane_stride);
}

// Transforms the n x n squares at these corners of a band, for `columns` channels from `channel`
// on.
template <int n, class Transform>
PYCNN_FLATTEN void to_planes(Transform transform, const Bands& bands,
                             std::span<const Index> corners, Index channel, Index columns,
                             const Planes planes) {
  const Index down = bands.tap(1, 0), across = bands.tap(0, 1);
  Real* row = planes.data;
  for (const Index corner : corners) {
    for (Index c = 0; c < columns; c += kLanes) {
      const Real* from = bands.data() + corner + channel + c;
      transform_square<n>(
          transform, [&](int i, int j) { return load(from + i * down + j * across); },
          [&](int i, int j, Vec value) {
            store(row + (i * kPoints + j) * planes.plane_stride + c, value);
          });
    }
    row += planes.row_stride;
  }
}

constexpr auto kInput = [](const auto& x) PYCNN_ALWAYS_INLINE { return transform_input(x); };
constexpr auto kEvaluate = [](const auto& coefficients)
                               PYCNN_ALWAYS_INLINE { return evaluate(coefficients); };
template <int n>
constexpr auto kSumPowers = [](const auto& values)
                                PYCNN_ALWAYS_INLINE { return sum_powers<n>(values); };

// Turns a run of cells' products into pixels, a tile at a time.
template <int kSide>
class CellWriter {
 public:
  // The output's size and layout count pooled pixels if the epilogue pools.
  CellWriter(Scratch& scratch, const Epilogue& epilogue, const Layout& layout,
             const Window& patches, Index height, Index width, Index columns)
      : epilogue_(epilogue),
        layout_(layout),
        cells_across_(patches.cols.out),
        height_(height),
        width_(width),
        tile_(scratch.take<Real>(kTileCells * kPixels * columns)) {}

  PYCNN_FLATTEN void write(const Planes products, const Band& band, Index first, Index count,
                           const Panel& panel) {
    const Index stride = products.row_stride;
    for (Index done = 0; done < count; done += kTileCells) {
      const Index cells = std::min(kTileCells, count - done);
      Index* place = places_;
      for (Index cell = 0; cell < cells; ++cell) {
        for (Index c = 0; c < panel.columns; c += kLanes) {
          const Real* from = products.data + (done + cell) * stride + c;
          Real* to = tile_ + cell * kPixels * stride + c;
          transform_square<kPoints>(
              kSumPowers<kSide>,
              [&](int i, int j) { return load(from + (i * kPoints + j) * products.plane_stride); },
              [&](int i, int j, Vec value) { store(to + position(i, j) * stride, value); });
        }
        place = epilogue_.mask ? list_places<2>(band, first + done + cell, place)
                               : list_places<1>(band, first + done + cell, place);
      }
      epilogue_.finish({tile_, stride, places_, place - places_, 0, panel.channel, panel.columns});
    }
  }

 private:
  static constexpr Index kPixels = kSide * kSide, kTileCells = 64 / kPixels;

  // A cell's pixels are in order of 2x2 windows, as pooling needs.
  static constexpr int position(int i, int j) {
    return (i / 2 * (kSide / 2) + j / 2) * 4 + i % 2 * 2 + j % 2;
  }

  template <int kPool>
  Index* list_places(const Band& band, unsigned cell, Index* places) const {
    constexpr int kOut = kSide / kPool;
    const unsigned line = cell / unsigned(cells_across_), rows = band.rows;
    const Index image = band.first_image + line / rows, top = (band.first_row + line % rows) * kOut,
                left = cell % unsigned(cells_across_) * kOut;
    unroll<kOut * kOut>([&](auto n) {
      const Index h = top + n / kOut, w = left + n % kOut;
      places[kPool == 1 ? position(n / kOut, n % kOut) : n] =
          h < height_ && w < width_ ? layout_.place(image, h, w) : -1;
    });
    return places + kOut * kOut;
  }

  Epilogue epilogue_;
  Layout layout_;
  Index cells_across_, height_, width_;
  Real* tile_;
  Index places_[kTileCells * kPixels];
};

// For each run of at most `cells` cells and each of this thread's panels, fills `inputs` with the
// transformed patches of the panel's group and calls visit(first cell, count, panel number).
template <class Visit>
void for_each_run(Share filter_share, const Bands& bands, const Band& band, const Index* corners,
                  const Panels& panels, Index cells, const Planes& inputs, Visit visit) {
  const Index runs = ceil_div(bands.outputs(band), cells);
  for (Index run = 0; run < runs; ++run) {
    const Index first = Share{run, runs}.begin(bands.outputs(band)),
                count = Share{run, runs}.end(bands.outputs(band)) - first;
    Index group = -1;
    for (const Index number : filter_share.of(panels.count())) {
      if (const Panel panel = panels[number]; std::exchange(group, panel.group) != panel.group) {
        to_planes<kPoints>(kInput, bands, {corners + first, size_t(count)},
                           panels.first_input(panel), panels.channels, inputs);
      }
      visit(first, count, number);
    }
  }
}

// `weights` are [panel][product][channel][width].
template <int kTaps>
void winograd(Share share, Images x, Window patches, Division division, Index cells,
              const Real* weights, Panels panels, Epilogue epilogue, Layout layout, Index height,
              Index width) {
  Scratch scratch;
  Bands bands(scratch, x, patches, division, Access::channel_vectors, panels.channels);
  const Index* corners = bands.corners(scratch);
  const Planes inputs(scratch, cells, panels.channels), products(scratch, cells, panels.width);
  const Index* rows = multiples(scratch, cells, inputs.row_stride);
  const Index* steps = multiples(scratch, panels.channels, 1);
  epilogue.begin(share);
  CellWriter<side_of(kTaps)> writer(scratch, epilogue, layout, patches, height, width,
                                    panels.width);

  const Index matrix = panels.channels * panels.width,
              rows_per_cell = side_of(kTaps) / (epilogue.mask ? 2 : 1);
  Lookahead ahead;
  bands.for_each(share.row(division.filter_splits), [&](const Band& band, const Band& next) {
    bands.request(ahead, Lookahead::kInput, next);
    if (division.filter_splits == 1)
      epilogue.request(ahead, layout.place(next.first_image, next.first_row * rows_per_cell, 0),
                       next.rows * rows_per_cell * layout.row, next.images, layout.image);
    for_each_run(share.column(division.filter_splits), bands, band, corners, panels, cells, inputs,
                 [&](Index first, Index count, Index number) {
                   const Panel panel = panels[number];
                   for (Index product = 0; product < kProducts; ++product) {
                     const Real* b = weights + (number * kProducts + product) * matrix;
                     request_next(ahead, panels, b, inputs, product);
                     multiply({.a = inputs.plane(product),
                               .rows = rows,
                               .steps = steps,
                               .b = b,
                               .b_stride = panels.width,
                               .c = products.plane(product),
                               .c_stride = products.row_stride,
                               .row_count = count,
                               .gemm_k = panels.channels,
                               .columns = round_up(panel.columns, kLanes)},
                              ahead);
                   }
                   writer.write(products, band, first, count, panel);
                 });
  });
}

// Each row of the thread grid leaves its own [panel][product][channel][width] in `partials`.
template <int kTaps>
void winograd_wgrad(Share share, Images x, Window patches, Division division, Index cells,
                    Images dy, Panels panels, Real* partials) {
  constexpr int kSide = side_of(kTaps);
  Scratch scratch;
  Bands bands(scratch, x, patches, division, Access::channel_vectors, panels.channels);
  Bands gradients(scratch, dy, tiling(dy, patches.rows.out, patches.cols.out, kSide), division,
                  Access::channel_vectors, panels.filters);
  const Index *corners = bands.corners(scratch), *gradient_corners = gradients.corners(scratch);
  const Planes inputs(scratch, cells, panels.channels), dy_planes(scratch, cells, panels.width);
  const Index* rows = multiples(scratch, panels.channels, 1);
  const Index* steps = multiples(scratch, cells, inputs.row_stride);
  const Share split = share.row(division.filter_splits);
  const Index matrix = panels.channels * panels.width;

  bool begun = false;
  Lookahead ahead;
  bands.for_each(split, [&](const Band& band, const Band& next) {
    gradients.load(band);
    bands.request(ahead, Lookahead::kInput, next);
    gradients.request(ahead, Lookahead::kGradient, next);
    for_each_run(share.column(division.filter_splits), bands, band, corners, panels, cells, inputs,
                 [&](Index first, Index count, Index number) {
                   const Panel panel = panels[number];
                   to_planes<kSide>(kEvaluate, gradients, {gradient_corners + first, size_t(count)},
                                    panel.channel, panel.columns, dy_planes);
                   for (Index product = 0; product < kProducts; ++product) {
                     Real* c =
                         partials +
                         ((split.thread * panels.count() + number) * kProducts + product) * matrix;
                     request_next(ahead, panels, c, inputs, product);
                     multiply({.a = inputs.plane(product),
                               .rows = rows,
                               .steps = steps,
                               .b = dy_planes.plane(product),
                               .b_stride = dy_planes.row_stride,
                               .c = c,
                               .c_stride = panels.width,
                               .row_count = panels.channels,
                               .gemm_k = count,
                               .columns = round_up(panel.columns, kLanes),
                               .accumulate = begun || first > 0},
                              ahead);
                   }
                 });
    begun = true;
  });
}

// Calls visit(offset among packed taps, offset among products) for this thread's weight vectors.
template <int kTaps, class Visit>
PYCNN_INLINE void for_each_weight(Share share, const Panels& panels, Visit visit) {
  const Index matrix = panels.channels * panels.width;
  for (const Index row : share.of(panels.count() * panels.channels)) {
    const Index number = row / panels.channels, first = row % panels.channels * panels.width;
    for (Index at = first, end = first + panels[number].columns; at < end; at += kLanes) {
      visit(number * kTaps * kTaps * matrix + at, number * kProducts * matrix + at);
    }
  }
}

template <int kTaps>
PYCNN_FLATTEN void winograd_weights(Share share, const Real* packed, Real* weights,
                                    const Panels panels) {
  const Index matrix = panels.channels * panels.width;
  for_each_weight<kTaps>(share, panels, [&](Index from, Index to) {
    transform_square<kTaps>(
        kEvaluate, [&](int r, int s) { return load(packed + from + (r * kTaps + s) * matrix); },
        [&](int i, int j, Vec value) {
          store(weights + to + (i * kPoints + j) * matrix, value * Vec(kScales[i] * kScales[j]));
        });
  });
}

// The sum of the partial gradients, back as packed taps.
template <int kTaps>
PYCNN_FLATTEN void winograd_taps(Share share, const Real* partials, Index count, Real* packed,
                                 const Panels panels) {
  const Index matrix = panels.channels * panels.width, size = panels.count() * kProducts * matrix;
  for_each_weight<kTaps>(share, panels, [&](Index to, Index from) {
    const auto total = [&](int i, int j) {
      Vec sum(0);
      for (Index n = 0; n < count; ++n)
        sum += load(partials + n * size + from + (i * kPoints + j) * matrix);
      return sum * Vec(kScales[i] * kScales[j]);
    };
    transform_square<kPoints>(kSumPowers<kTaps>, total, [&](int r, int s, Vec value) {
      store(packed + to + (r * kTaps + s) * matrix, value);
    });
  });
}

#define FOR_BOTH_SIZES(name) KERNEL_AS(#name "_3", name<3>), KERNEL_AS(#name "_5", name<5>)

EXPORT_KERNELS(FOR_BOTH_SIZES(winograd), FOR_BOTH_SIZES(winograd_wgrad),
               FOR_BOTH_SIZES(winograd_weights), FOR_BOTH_SIZES(winograd_taps));

}  // namespace
}  // namespace VARIANT

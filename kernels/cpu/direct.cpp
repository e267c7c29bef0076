// Direct convolution: the micro-kernel reads each window where it lies in a band.
#include "bands.h"
#include "epilogue.h"
#include "multiply.h"
#include "panels.h"

namespace VARIANT {
namespace {

// The results of this many pixels fit in the first-level cache, beside their inputs.
constexpr Index kTileRows = 120;

// y = epilogue(x convolved with packed weights). Each phase of an input gradient is one of these.
//   Rows      A band's pixels; under a pool, the four of one window come together.
//   Requires  Under a pool, an even number of output columns, and of rows in every band.
void direct(Share share, Images x, Window window, Division division, const Real* weights,
            Panels panels, Epilogue epilogue, Layout layout) {
  Scratch scratch;
  Bands bands(scratch, x, window, division, panels.depthwise && x.channels % kLanes);
  const Index* steps = bands.window_elements(scratch, panels.channels);
  const Index depth = window.taps() * panels.channels;
  Real* tile = scratch.take<Real>(kTileRows * panels.width);
  epilogue.begin(share);

  const Index per_pixel = epilogue.rows_per_pixel(), side = epilogue.mask ? 2 : 1;
  Index* corners = scratch.take<Index>(division.images * division.rows * window.cols.out);
  Index* places = scratch.take<Index>(division.images * division.rows * window.cols.out);
  for (Index image = 0, pixel = 0; image < division.images; ++image) {
    for (Index p = 0; p < division.rows / side; ++p) {
      for (Index q = 0; q < window.cols.out / side; ++q, ++pixel) {
        places[pixel] = layout.place(image, p, q);
        for (Index tap = 0; tap < per_pixel; ++tap)
          corners[pixel * per_pixel + tap] =
              bands.corner(image, p * side + tap / 2, q * side + tap % 2);
      }
    }
  }

  Lookahead ahead;
  bands.for_each(share.row(division.teams), [&](const Band& band, const Band& next) {
    bands.request(ahead, Lookahead::kInput, next);
    if (division.teams == 1)
      epilogue.request(ahead, layout.place(next.first_image, next.first_row / side, 0),
                       next.rows / side * layout.row, next.images, layout.image);
    const Index origin = layout.place(band.first_image, band.first_row / side, 0);
    for (const Index number : share.column(division.teams).of(panels.count())) {
      const Panel panel = panels[number];
      for (Index first = 0; first < bands.outputs(band); first += kTileRows) {
        const Index rows = std::min(kTileRows, bands.outputs(band) - first);
        multiply({.a = bands.data() + panels.first_input(panel),
                  .rows = corners + first,
                  .steps = steps,
                  .b = weights + number * depth * panels.width,
                  .b_stride = panels.width,
                  .c = tile,
                  .c_stride = panels.width,
                  .row_count = rows,
                  .depth = depth,
                  .columns = panel.columns,
                  .depthwise = bool(panels.depthwise)},
                 ahead);
        epilogue.finish({tile, panels.width, places + first / per_pixel, rows / per_pixel, origin,
                         panel.channel, panel.columns});
      }
    }
  });
}

// The same product with the two tables exchanged: rows are a window's elements, and the sum runs
// over pixels. Each row of the thread grid leaves its own packed gradient in `partials`.
void direct_wgrad(Share share, Images x, Window window, Division division, Images dy, Panels panels,
                  Real* partials) {
  Scratch scratch;
  const bool ragged = panels.filters % kLanes;
  Bands bands(scratch, x, window, division, panels.depthwise && ragged);
  Bands gradients(scratch, dy, tiling(dy, window.rows.out, window.cols.out, 1), division, ragged);
  const Index* elements = bands.window_elements(scratch, panels.channels);
  const Index* corners = bands.corners(scratch);
  const Index rows = window.taps() * panels.channels;
  const Share split = share.row(division.teams);

  bool begun = false;
  Lookahead ahead;
  bands.for_each(split, [&](const Band& band, const Band& next) {
    gradients.load(band);
    bands.request(ahead, Lookahead::kInput, next);
    gradients.request(ahead, Lookahead::kGradient, next);
    for (const Index number : share.column(division.teams).of(panels.count())) {
      const Panel panel = panels[number];
      multiply({.a = bands.data() + panels.first_input(panel),
                .rows = elements,
                .steps = corners,
                .b = gradients.data() + panel.channel,
                .b_stride = dy.channels,
                .c = partials + (split.thread * panels.count() + number) * rows * panels.width,
                .c_stride = panels.width,
                .row_count = rows,
                .depth = bands.outputs(band),
                .columns = panel.columns,
                .accumulate = begun,
                .depthwise = bool(panels.depthwise)},
               ahead);
    }
    begun = true;
  });
}

EXPORT_KERNELS(KERNEL(direct), KERNEL(direct_wgrad));

}  // namespace
}  // namespace VARIANT

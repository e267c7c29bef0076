// Direct convolution: the micro-kernel reads each window where it lies in a band.
#include "bands.h"
#include "epilogue.h"
#include "multiply.h"
#include "panels.h"

namespace VARIANT {
namespace {

// The results of this many pixels fit in the first-level cache, beside their inputs.
constexpr Index kTileRows = 120;

// A phase's rows: the pixels of a full band, with the four of a pool's window together.
struct Pixels {
  const Index* steps;
  Index *corners, *places;

  Pixels(Scratch& scratch, const Bands& bands, const PackedPhase<Stored>& phase,
         const Division& division, Index channels, bool whole_rows, const Layout& layout,
         Index side)
      : steps(bands.window_elements(scratch, phase.rows, phase.cols, channels, whole_rows)),
        corners(scratch.take<Index>(division.images * division.rows * phase.width)),
        places(scratch.take<Index>(division.images * division.rows * phase.width)) {
    Index *corner = corners, *place = places;
    for (Index image = 0; image < division.images; ++image) {
      for (Index p = 0; p < std::min(division.rows, phase.height) / side; ++p) {
        for (Index q = 0; q < phase.width / side; ++q) {
          *place++ = phase.origin + layout.place(image, p, q);
          for (Index tap = 0; tap < side * side; ++tap)
            *corner++ = bands.corner(image, p * side + tap / 2, q * side + tap % 2);
        }
      }
    }
  }
};

// Where each lane of a panel finds its group's channels, if a group takes `lanes` lanes of x.
Bits picks_of(const Panels& panels, Index lanes) {
  Bits picks{};
  for (int j = 0; panels.group_lanes && j < kLanes; ++j) picks[j] = j / panels.group_lanes * lanes;
  return picks;
}

// y = epilogue(x convolved with each phase's packed weights).
// Panels with more channels than x take a whole row of the window as one tap, so that an odd number
// of channels wastes no half lanes.
//   Requires  under a pool, an even number of output columns, and of rows in every band.
void direct(Share share, Images x, Window window, Division division,
            std::span<const PackedPhase<Stored>> phases, Panels panels, Epilogue epilogue,
            Layout layout) {
  const Index per_pixel = epilogue.rows_per_pixel(), side = epilogue.mask ? 2 : 1;
  Scratch scratch;
  const bool whole_rows = panels.channels > x.channels;
  Bands bands(scratch, x, window, division,
              whole_rows || panels.group_lanes ? Access::row_vectors : Access::elements,
              panels.group_lanes);
  const Bits picks = picks_of(panels, panels.steps());
  Real* tile = scratch.take<Real>(kTileRows * panels.width);
  Pixels* pixels = scratch.take<Pixels>(phases.size());
  for (size_t i = 0; i < phases.size(); ++i)
    pixels[i] = {scratch, bands, phases[i], division, panels.channels, whole_rows, layout, side};
  epilogue.begin(share);
  Lookahead ahead;

  const bool only_clamps = epilogue.activation.only_clamps() && !epilogue.mask && !epilogue.key &&
                           !epilogue.moments && !epilogue.sums;

  const auto convolve = [&](const Band& band, const PackedPhase<Stored>& phase, const Pixels& pixel,
                            Index number) {
    const Panel panel = panels[number];
    const Index taps = phase.rows.count * phase.cols.count;
    const Index count =
        band.images * std::min(band.rows, phase.height - band.first_row) * phase.width;
    const Index origin = layout.place(band.first_image, band.first_row / side, 0);
    for (Index first = 0; first < count; first += kTileRows) {
      const Index rows = std::min(kTileRows, count - first);
      const Destination destination{epilogue.y, origin + panel.channel,
                                    pixel.places + first / per_pixel,
                                    epilogue.bias ? epilogue.bias + panel.channel : nullptr,
                                    Compiled<Clamp>(epilogue.activation)};
      multiply<Stored>({.a = bands.data() + panels.first_input(panel),
                        .rows = pixel.corners + first,
                        .steps = pixel.steps,
                        .b = phase.weights + number * taps * panels.packed_size(),
                        .b_stride = kDepth * panels.width,
                        .c = tile,
                        .c_stride = panels.width,
                        .row_count = rows,
                        .step_count = taps * panels.steps(),
                        .columns = only_clamps ? panel.columns : round_up(panel.columns, kLanes),
                        .picks = panels.group_lanes ? &picks : nullptr,
                        .destination = only_clamps ? &destination : nullptr},
                       ahead);
      if (only_clamps) continue;
      epilogue.finish({tile, panels.width, pixel.places + first / per_pixel, rows / per_pixel,
                       origin, panel.channel, panel.columns});
    }
  };

  bands.for_each(share.row(division.filter_splits), [&](const Band& band, const Band& next) {
    bands.request(ahead, Lookahead::kInput, next);
    if (division.filter_splits == 1)
      epilogue.request(ahead, layout.place(next.first_image, next.first_row / side, 0),
                       next.rows / side * layout.row, next.images, layout.image);
    for (const Index number : share.column(division.filter_splits).of(panels.count())) {
      for (size_t i = 0; i < phases.size(); ++i) convolve(band, phases[i], pixels[i], number);
    }
  });
}

// The same product with the two tables exchanged: rows are a window's elements, and the sum runs
// over pixels. Each row of the thread grid leaves its own packed gradient in `partials`.
void direct_wgrad(Share share, Images x, Window window, Division division, Images dy, Panels panels,
                  Real* partials, bool spread) {
  Scratch scratch;
  Bands bands(scratch, x, window, division, Access::row_vectors, panels.group_lanes, kDepth,
              spread);
  const Bits picks = picks_of(panels, panels.channels);
  Bands gradients(scratch, dy, tiling(dy, window.rows.out, window.cols.out, 1), division,
                  Access::channel_vectors, panels.filters, kDepth, spread);
  const Index* elements = bands.window_elements(scratch, {window.rows.taps}, {window.cols.taps},
                                                panels.channels * kDepth);
  const Index* corners = bands.corners(scratch);
  const Index rows = window.taps() * panels.channels;
  const Share split = share.row(division.filter_splits);

  bool begun = false;
  Lookahead ahead;
  bands.for_each(split, [&](const Band& band, const Band& next) {
    gradients.load(band);
    bands.request(ahead, Lookahead::kInput, next);
    gradients.request(ahead, Lookahead::kGradient, next);
    for (const Index number : share.column(division.filter_splits).of(panels.count())) {
      const Panel panel = panels[number];
      multiply<Stored>(
          {.a = bands.data() + panels.first_input(panel) * kDepth,
           .rows = elements,
           .steps = corners,
           .b = gradients.data() + panel.channel * kDepth,
           .b_stride = gradients.corner(0, 0, 1),
           .c = partials + (split.thread * panels.count() + number) * rows * panels.width,
           .c_stride = panels.width,
           .row_count = rows,
           .step_count = bands.outputs(band),
           .columns = round_up(panel.columns, kLanes),
           .accumulate = begun,
           .picks = panels.group_lanes ? &picks : nullptr},
          ahead);
    }
    begun = true;
  });
}

EXPORT_KERNELS(KERNEL(direct), KERNEL(direct_wgrad));

}  // namespace
}  // namespace VARIANT

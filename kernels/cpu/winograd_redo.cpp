// Finds the filters and channels of a quantised weight gradient that are not clear of their noise,
// and computes them again directly. Cells can cancel each other, so only the whole sum can tell.
// Typically they are nearly dead ones, whose x and dy are large in different places.
//
// `noise` has a row for each thread of winograd_wgrad. It and `unclear` list the filters, then the
// channels.
#ifdef STORED

#include "winograd_wgrad.h"

namespace VARIANT {
namespace {

// Mostly, the first few results settle that a row or a column is clear. So does a NaN.
PYCNN_FLATTEN void find_unclear(Share share, const Partials partials, Index taps, Panels panels,
                                const Noise* noise, Index threads, uint8_t* unclear) {
  const Index channels = panels.channels, filters = panels.groups * panels.filters,
              size = filters + panels.groups * channels;
  const auto bound_of = [&](Index n) {
    Noise all;
    for (Index thread = 0; thread < threads; ++thread) all.add(noise[thread * size + n]);
    return all.bound();
  };
  const auto squares = [&](Lanes lanes, Index at, Vec scale) {
    const Vec value = partials.sum(lanes, at) * scale;
    return fast_min(value * value, Vec(1));
  };

  for (const Index k : share.of(filters)) {
    const double own = bound_of(k);
    const Vec scale(clear_scale(own));
    Vec energy(own == 0);
    for (Index row = k * taps; row < (k + 1) * taps && total(energy) < 1; ++row) {
      for_lanes(channels,
                [&](Lanes lanes, Index c) { energy += squares(lanes, row * channels + c, scale); });
    }
    unclear[k] = total(energy) < 1;
  }

  const Index vectors = ceil_div(channels, kLanes), rows = panels.filters * taps;
  for (const Index unit : share.of(panels.groups * vectors)) {
    const Index group = unit / vectors, c = unit % vectors * kLanes,
                first = filters + group * channels + c;
    const Lanes lanes(channels - c);
    Vec scale(0), energy(1);
    for (int i = 0; i < lanes.count; ++i) {
      const double own = bound_of(first + i);
      scale.lanes[i] = clear_scale(own), energy.lanes[i] = own == 0;
    }
    for (Index row = group * rows; row < (group + 1) * rows && least(energy) < 1; ++row)
      energy += squares(lanes, row * channels + c, scale);
    for (int i = 0; i < lanes.count; ++i) unclear[first + i] = energy.lanes[i] < 1;
  }
}

// Pixel (i, j) of a patch: one channel in every lane, or a vector of channels from c on.
template <bool kOneChannel>
PYCNN_INLINE auto pixels_of(const Patches& patches) {
  return [data = patches.data(), corners = patches.corners, down = patches.bands.tap(1, 0),
          across = patches.bands.tap(0, 1)](Index patch, int i, int j, Index c = 0) {
    const Stored* const pixel = data + corners[patch] + i * down + j * across;
    return kOneChannel ? Vec(Real(*pixel)) : Lanes(kLanes).load(pixel + c);
  };
}

// Those patches in which the first channel is not all zeros.
std::span<const Index> live_patches(Scratch& scratch, const Patches& patches) {
  Index *const live = scratch.take<Index>(patches.corners.size()), *end = live;
  const auto pixel = pixels_of<true>(patches);
  for (size_t patch = 0; patch < patches.corners.size(); ++patch) {
    bool any = false;
    for (int i = 0; i < patches.side && !any; ++i)
      for (int j = 0; j < patches.side; ++j) any |= pixel(patch, i, j).lanes[0] != 0;
    if (any) *end++ = patch;
  }
  return {live, end};
}

// Correlates one channel of x or of dy with each channel of the other, and calls
// add(lanes, first of those channels, tap, sums).
template <int kTaps, bool kOneFilter, class Add>
PYCNN_FLATTEN PYCNN_NOINLINE void correlate_one(const Patches x, const Patches dy, Add add) {
  constexpr int kSide = side_of(kTaps);
  Scratch scratch;
  const auto cells = live_patches(scratch, kOneFilter ? dy : x);
  const auto input = pixels_of<!kOneFilter>(x);
  const auto gradient = pixels_of<kOneFilter>(dy);
  const Index channels = kOneFilter ? x.channels : dy.channels;
  for (Index c = 0; c < channels; c += kLanes) {
    Native sums[kTaps * kTaps] = {};
    for (const Index cell : cells) {
      UNROLLED for (int n = 0; n < kSide * kSide; ++n) {
        const int i = n / kSide, j = n % kSide;
        UNROLLED for (int tap = 0; tap < kTaps * kTaps; ++tap) sums[tap] +=
            (gradient(cell, i, j, c) * input(cell, i + tap / kTaps, j + tap % kTaps, c)).lanes;
      }
    }
    UNROLLED for (int tap = 0; tap < kTaps * kTaps; ++tap)
        add(Lanes(channels - c), c, tap, Vec(sums[tap]));
  }
}

// Each thread redoes the part of the partials that it made.
template <int kTaps>
void winograd_redo(Share share, Images x, Window window, Division division, Images dy,
                   Panels panels, Partials partials, const uint8_t* unclear) {
  if (std::ranges::count(std::span(unclear, dy.channels + x.channels), 1) == 0) return;
  Scratch scratch;
  CellBands bands(scratch, x, window, division, dy, panels);
  const Share split = share.row(division.filter_splits);
  const Index channels = panels.channels, filter_size = kTaps * kTaps * channels;

  const auto redo = [&](Run run, const Panel& panel, bool begun) {
    const Index first = panels.first_input(panel);
    const uint8_t *const filters = unclear + panel.channel, *const inputs =
                                                                unclear + dy.channels + first;
    Real* const dw = partials[split.thread] + panel.channel * filter_size;
    for (Index k = 0; k < panel.columns; ++k) {
      if (!filters[k]) continue;
      correlate_one<kTaps, true>(bands.x(run, first, channels), bands.dy(run, panel.channel + k, 1),
                                 [&](Lanes lanes, Index c, int tap, Vec sums) {
                                   Real* const to = dw + k * filter_size + tap * channels + c;
                                   lanes.store(to, begun ? lanes.load(to) + sums : sums);
                                 });
    }
    for (Index c = 0; c < channels; ++c) {
      if (!inputs[c]) continue;
      correlate_one<kTaps, false>(bands.x(run, first + c, 1),
                                  bands.dy(run, panel.channel, panel.columns),
                                  [&](Lanes lanes, Index k, int tap, Vec sums) {
                                    for (int i = 0; i < lanes.count; ++i, ++k) {
                                      Real& to = dw[k * filter_size + tap * channels + c];
                                      if (!filters[k]) to = (begun ? to : 0) + sums.lanes[i];
                                    }
                                  });
    }
  };

  bool begun = false;
  bands.inputs.for_each(split, [&](const Band& band, const Band&) {
    bands.gradients.load(band);
    for (const Index number : share.column(division.filter_splits).of(panels.count()))
      redo({0, bands.inputs.outputs(band)}, panels[number], begun);
    begun = true;
  });
}

EXPORT_KERNELS(KERNEL(find_unclear), FOR_BOTH_SIZES(winograd_redo));

}  // namespace
}  // namespace VARIANT

#endif

// Winograd's weight gradient; see winograd.h. Its products sum over a run of cells. They are turned
// back into taps a block of channels at a time, while they are still in cache.
#include "winograd.h"

namespace VARIANT {
namespace {

constexpr Index kBlock = 32;

// Each channel of x and of dy is quantised by its norm over the run's pixels.
template <int kTaps>
constexpr PerPoint kInputGains = input_gains(side_of(kTaps));
template <int kTaps>
constexpr PerPoint kGradientGains = evaluation_gains(side_of(kTaps));
template <int kTaps>
constexpr PerPoint kTapScales = scales_undoing(kInputGains<kTaps>, kGradientGains<kTaps>);

// The root mean square of the error that quantising leaves in a tap, in quanta.
template <int kTaps>
constexpr Real kNoise = kTaps == 3 ? 6.6e4 : 1.1e5;

// A row of each plane for each kDepth patches, which share its lanes.
template <int kSide, const PerPoint& kGains, class Transform>
PYCNN_FLATTEN PYCNN_NOINLINE void transform_patches(Transform transform, const Patches patches,
                                                    const Real* quanta, Planes<Quantised> planes) {
  const Index down = patches.bands.tap(1, 0), across = patches.bands.tap(0, 1);
  const Stored* const data = patches.data();
  for (size_t first = 0; first < patches.corners.size(); first += kDepth) {
    for (Index c = 0; c < patches.channels; c += kLanes) {
      const Vec scale = kNarrow ? quantising_scale(load(quanta + c)) : Vec(1);
      Vec factors[kPoints][kPoints];
      unroll<kDepth>([&](auto n) {
        // An odd patch out is taken twice, and the second time counts for nothing.
        const bool spare = n && first + n == patches.corners.size();
        const Vec weight = spare ? Vec(0) : scale;
        const Stored* from = data + patches.corners[first + n - spare] + c;
        transform_square<kSide>(
            transform,
            [&](int i, int j) { return Lanes(kLanes).load(from + i * down + j * across); },
            [&](int i, int j, Vec value) {
              set_quantised<n>(factors[i][j], value, weight * inverse_gain(kGains, i, j));
              if (n == kDepth - 1) store_factors(planes.plane(i, j) + c * kDepth, factors[i][j]);
            });
      });
    }
    planes.data += planes.row_stride;
  }
}

// Where a run's cells lie in dy, which the last row and column of them may hang over.
struct Overhang {
  Index side, first_cell, first_row, band_rows, cells_across, height, width;

  bool is_inside(Index cell, int i, int j) const {
    const Index line = (first_cell + cell) / cells_across,
                column = (first_cell + cell) % cells_across;
    return (first_row + line % band_rows) * side + i < height && column * side + j < width;
  }
};

// One plane in the same layout, of pixel (i, j) of the chosen patches as it is.
void gather(const Patches& patches, std::span<const Index> chosen, int i, int j, Stored* to,
            Index row_stride) {
  const auto pixel = [&](size_t n) {
    return n < chosen.size() ? patches.data() + patches.corners[chosen[n]] + patches.bands.tap(i, j)
                             : nullptr;
  };
  for (size_t n = 0; n < chosen.size(); n += kDepth, to += row_stride)
    interleave(pixel(n), pixel(n + 1), patches.channels, to);
}

// What a run of cells adds to the gradient of one panel's weights for one block of channels.
template <int kTaps>
class BlockGradient {
 public:
  BlockGradient(Scratch& scratch, Index cells, Index width)
      : products_(scratch, kBlock, width),
        rows_(multiples(scratch, kBlock, kDepth)),
        steps_(multiples(scratch, ceil_div(cells, kDepth), kBlock * kDepth)),
        taps_(scratch.take<Real>(kTaps * kTaps * kBlock * width)),
        dy_weights_(scratch.take<Real>(width)) {}

  // Returns whether the result is exact enough.
  bool by_transforms(const Planes<Quantised>& x, const Planes<Quantised>& dy, Index cells,
                     Index channels, Index columns, Lookahead& ahead) {
    for (Index n = 0; n < kProducts; ++n) {
      multiply(product(x.plane(n), dy.plane(n), products_.plane(n), cells, channels, columns),
               ahead);
    }
    return transform(products_, channels, columns, taps_);
  }

  // A channel or a filter is lost in the noise if x and dy are large in different places, as nearly
  // dead ones often are. What earlier runs left in dw, unless that is null, counts towards it.
  // Recomputes those that are lost, or returns false if they are too many.
  PYCNN_FLATTEN PYCNN_NOINLINE bool recover(const Patches& x, const Patches& dy,
                                            const Real* x_quanta, const Real* dy_quanta,
                                            const Real* dw, Index tap_stride) {
    const Index channels = x.channels, columns = dy.channels;
    int budget = 12;
    constexpr Real kEnough = kAudible * kTaps * kTaps * kNoise<kTaps> * kNoise<kTaps>;
    const Index width = products_.row_stride;
    Real x_weights[kBlock];
    const Real for_filter = kEnough * weigh(x_quanta, channels, x_weights),
               for_channel = kEnough * weigh(dy_quanta, columns, dy_weights_);
    Vec by_channel[kBlock] = {};
    for (Index j = 0; j < columns; j += kLanes) {
      // Zeros have no noise.
      Vec by_filter = select(load(dy_quanta + j) == Vec(0), Vec(for_filter), Vec(0));
      const Vec dy_scale = quantising_scale(load(dy_quanta + j));
      for (Index c = 0; c < channels; ++c) {
        const Vec x_scale = quantising_scale(Vec(x_quanta[c]));
        Vec squares(0);
        for (Index tap = 0, at = c * width + j; tap < kTaps * kTaps; ++tap) {
          Vec value = load(taps_ + tap * kBlock * width + at);
          if (dw) value += load(dw + tap * tap_stride + at) * x_scale * dy_scale;
          squares += value * value;
        }
        squares = fast_min(squares, Vec(1e30));  // finite, as a weight may be zero
        by_filter += squares * Vec(x_weights[c]);
        by_channel[c] += squares * load(dy_weights_ + j);
      }
      if (across_lanes(by_filter, fast_min).lanes[0] >= for_filter) continue;
      for (Index k = j; k < std::min(j + kLanes, columns); ++k) {
        if (by_filter.lanes[k - j] >= for_filter) continue;
        if (--budget < 0) return false;
        correlate_one<1>(dy, k, dy_quanta[k], x, x_quanta, taps_ + k, width);
      }
    }
    for (Index c = 0; c < channels; ++c) {
      if (x_quanta[c] == 0 || total(by_channel[c]) >= for_channel) continue;
      if (--budget < 0) return false;
      correlate_one<-1>(x, c, x_quanta[c], dy, dy_quanta, taps_ + c * width, 1);
    }
    return true;
  }

  // It leaves out what hangs over, as even a zero there would carry a NaN of x to another tap.
  void directly(const Patches& x, const Patches& dy, const Overhang& overhang, Lookahead& ahead) {
    const Index cells = x.corners.size(), rows = ceil_div(cells, kDepth),
                width = products_.row_stride;
    Scratch scratch;
    Index* const chosen = scratch.take<Index>(cells);
    Stored *const inputs = scratch.take<Stored>(rows * kDepth * kBlock), *const gradients =
                                                                             scratch.take<Stored>(
                                                                                 rows * kDepth *
                                                                                 width);
    for (int pixel = 0; pixel < dy.side * dy.side; ++pixel) {
      const int i = pixel / dy.side, j = pixel % dy.side;
      size_t count = 0;
      for (Index cell = 0; cell < cells; ++cell) {
        if (overhang.is_inside(cell, i, j)) chosen[count++] = cell;
      }
      gather(dy, {chosen, count}, i, j, gradients, kDepth * width);
      for (int tap = 0; tap < kTaps * kTaps; ++tap) {
        gather(x, {chosen, count}, i + tap / kTaps, j + tap % kTaps, inputs, kDepth * kBlock);
        auto terms = product<Stored>(inputs, gradients, taps_ + tap * kBlock * width, count,
                                     x.channels, dy.channels);
        terms.accumulate = pixel > 0;
        multiply(terms, ahead);
      }
    }
  }

  // The quanta are null if the result is in no need of them.
  PYCNN_NOINLINE void add_to(Real* dw, Index tap_stride, Index channels, Index columns, bool begun,
                             const Real* x_quanta, const Real* dy_quanta) const {
    const Index width = products_.row_stride;
    for (Index tap = 0; tap < kTaps * kTaps; ++tap) {
      const Real* from = taps_ + tap * kBlock * width;
      Real* to = dw + tap * tap_stride;
      for (Index c = 0; c < channels; ++c, from += width, to += width) {
        for (Index j = 0; j < columns; j += kLanes) {
          Vec value = load(from + j);
          if (kNarrow && x_quanta) value = value * Vec(x_quanta[c]) * load(dy_quanta + j);
          store(to + j, begun ? load(to + j) + value : value);
        }
      }
    }
  }

 private:
  // The taps of one channel of x or dy with every channel of the other, in quanta. A tap leads
  // forwards from dy to x, and backwards from x to dy.
  template <int kDirection>
  PYCNN_FLATTEN PYCNN_NOINLINE void correlate_one(const Patches& one, Index channel, Real quantum,
                                                  const Patches& other, const Real* quanta,
                                                  Real* taps, Index stride) const {
    const Real scale = quantising_scale(Vec(quantum)).lanes[0];
    for (Index c = 0; c < other.channels; c += kLanes) {
      const Lanes lanes(other.channels - c);
      Native sums[kTaps * kTaps] = {};
      for (size_t cell = 0; cell < one.corners.size(); ++cell) {
        const Stored *const values = one.data() + one.corners[cell] + channel,
                            *const others = other.data() + other.corners[cell] + c;
        for (Index i = 0; i < one.side; ++i) {
          for (Index j = 0; j < one.side; ++j) {
            const Real value = values[one.bands.tap(i, j)] * scale;
            if (value == 0) continue;
            for (int tap = 0; tap < kTaps * kTaps; ++tap) {
              const Index h = i + kDirection * (tap / kTaps), w = j + kDirection * (tap % kTaps);
              if (std::min(h, w) >= 0 && std::max(h, w) < other.side)
                sums[tap] += value * lanes.load(others + other.bands.tap(h, w)).lanes;
            }
          }
        }
      }
      for (int tap = 0; tap < kTaps * kTaps; ++tap) {
        const Vec sum = Vec(sums[tap]) * quantising_scale(load(quanta + c));
        for (int n = 0; n < lanes.count; ++n)
          taps[tap * kBlock * products_.row_stride + (c + n) * stride] = sum.lanes[n];
      }
    }
  }

  template <class Factor>
  Product<Factor> product(const Factor* x, const Factor* dy, Real* sums, Index cells,
                          Index channels, Index columns) const {
    return {.a = x,
            .rows = rows_,
            .steps = steps_,
            .b = dy,
            .b_stride = kDepth * products_.row_stride,
            .c = sums,
            .c_stride = products_.row_stride,
            .row_count = channels,
            .step_count = ceil_div(cells, kDepth),
            .columns = round_up(columns, kLanes)};
  }

  PYCNN_FLATTEN PYCNN_NOINLINE static bool transform(const Planes<Real> products, Index channels,
                                                     Index columns, Real* taps) {
    const Index width = products.row_stride;
    Clarity clarity;
    for (Index c = 0; c < channels; ++c) {
      for (Index at = c * width; at < c * width + columns; at += kLanes) {
        transform_square<kPoints>(
            [](const auto& values)
                PYCNN_ALWAYS_INLINE { return sum_powers<kTaps>(values, kTapScales<kTaps>); },
            [&](int i, int j) { return load(products.plane(i, j) + at); },
            [&](int r, int s, Vec value) {
              clarity.consider(value);
              store(taps + (r * kTaps + s) * kBlock * width + at, value);
            });
      }
    }
    return clarity.is_clear_of(kNoise<kTaps>);
  }

  Planes<Real> products_;
  const Index *rows_, *steps_;
  Real* taps_;        // [tap][channel of the block][width]
  Real* dy_weights_;  // [width]
};

bool all_zero(const Real* values, Index count) {
  return std::all_of(values, values + count, [](Real value) { return value == 0; });
}

// Each row of the thread grid leaves its own [panel][tap][channel][width] in `partials`.
template <int kTaps>
void winograd_wgrad(Share share, Images x, Window window, Division division, Index cells, Images dy,
                    Panels panels, Real* partials) {
  constexpr int kSide = side_of(kTaps);
  Scratch scratch;
  Bands bands(scratch, x, window, division, Access::channel_vectors, panels.channels);
  Bands gradients(scratch, dy, tiling(dy, window.rows.out, window.cols.out, kSide), division,
                  Access::channel_vectors, panels.filters);
  Survey survey(scratch, bands, cells, kTaps);
  const Index *corners = bands.corners(scratch), *dy_corners = gradients.corners(scratch);
  const Index rows = ceil_div(cells, kDepth), matrix = panels.channels * panels.width;
  const Planes<Quantised> inputs(scratch, rows, kBlock * kDepth, ceil_div(panels.channels, kBlock)),
      dy_planes(scratch, rows, panels.width * kDepth);
  const Index block_size = kProducts * inputs.plane_stride;
  Real *const x_quanta = scratch.take<Real>(round_up(panels.channels, kLanes)),
              *const dy_quanta = scratch.take<Real>(panels.width);
  BlockGradient<kTaps> gradient(scratch, cells, panels.width);
  const Share split = share.row(division.filter_splits);
  bool begun = false;
  Lookahead ahead;

  const auto patches_of = [&](Run run, const Panel& panel, Index first, Index count) {
    return Patches{bands,
                   {corners + run.first, size_t(run.count)},
                   kPoints,
                   panels.first_input(panel) + first,
                   std::min(count, panels.channels - first)};
  };
  const auto transform = [&](Run run, const Panel& panel) {
    survey.take(patches_of(run, panel, 0, panels.channels), false);
    for (Index c = 0; c < panels.channels; c += kBlock) {
      const Patches block = patches_of(run, panel, c, kBlock);
      if (kNarrow) channel_quanta(block, x_quanta + c);
      transform_patches<kPoints, kInputGains<kTaps>>(kInput, block, x_quanta + c,
                                                     inputs.moved(c / kBlock * block_size));
    }
  };
  const auto correlate = [&](const Band& band, Run run, Index number) {
    const Panel panel = panels[number];
    const Patches cells{gradients,
                        {dy_corners + run.first, size_t(run.count)},
                        kSide,
                        panel.channel,
                        panel.columns};
    if (kNarrow) channel_quanta(cells, dy_quanta);
    transform_patches<kSide, kGradientGains<kTaps>>(kEvaluate, cells, dy_quanta, dy_planes);
    const bool tame = !survey.found_any() && (!kNarrow || all_finite(dy_quanta, panel.columns));
    const Overhang overhang{kSide,           run.first, band.first_row, band.rows,
                            window.cols.out, dy.height, dy.width};
    Real* const dw = partials + (split.thread * panels.count() + number) * kTaps * kTaps * matrix;
    for (Index c = 0; c < panels.channels; c += kBlock) {
      const Patches block = patches_of(run, panel, c, kBlock);
      const auto planes = inputs.moved(c / kBlock * block_size);
      ahead.request(Lookahead::kWeights, dw + c * panels.width, block.channels * panels.width,
                    kTaps * kTaps, matrix);
      const bool adding = begun || run.first > 0;
      const bool exact =
          tame && (!kNarrow || all_finite(x_quanta + c, block.channels)) &&
          (gradient.by_transforms(planes, dy_planes, run.count, block.channels, panel.columns,
                                  ahead) ||
           all_zero(dy_quanta, panel.columns) || all_zero(x_quanta + c, block.channels)) &&
          (!kNarrow || gradient.recover(block, cells, x_quanta + c, dy_quanta,
                                        adding ? dw + c * panels.width : nullptr, matrix));
      if (!exact) gradient.directly(block, cells, overhang, ahead);
      gradient.add_to(dw + c * panels.width, matrix, block.channels, panel.columns, adding,
                      exact ? x_quanta + c : nullptr, dy_quanta);
    }
  };

  bands.for_each(split, [&](const Band& band, const Band& next) {
    gradients.load(band);
    bands.request(ahead, Lookahead::kInput, next);
    gradients.request(ahead, Lookahead::kGradient, next);
    for_each_run(share.column(division.filter_splits), bands.outputs(band), cells, panels,
                 transform, [&](Run run, Index number) { correlate(band, run, number); });
    begun = true;
  });
}

EXPORT_KERNELS(FOR_BOTH_SIZES(winograd_wgrad));

}  // namespace
}  // namespace VARIANT

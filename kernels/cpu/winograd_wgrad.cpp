// Winograd's weight gradient; see winograd.h. Its products sum over a run of cells. They are
// turned back into taps a block of channels at a time, while they are still in cache.
#include "winograd_wgrad.h"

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

// The energy of the noise in the taps of one filter and one channel, if both their quanta are 1.
template <int kTaps>
constexpr double kNoise = kTaps == 3 ? 9 * 7.2e4 * 7.2e4 : 25 * 1.3e5 * 1.3e5;

// A row of each plane for each kDepth patches, which share its lanes. The patches of x and
// the smaller cells of dy get opposite dithers.
template <int kSide, const PerPoint& kGains, class Transform>
PYCNN_FLATTEN PYCNN_NOINLINE void transform_patches(Transform transform, const Patches patches,
                                                    const Cells& cells, const Real* quanta,
                                                    Planes<Quantised> planes) {
  const Index down = patches.bands.tap(1, 0), across = patches.bands.tap(0, 1);
  const Stored* const data = patches.data();
  for (Index first = 0; first < cells.count(); first += kDepth) {
    for (Index c = 0; c < patches.channels; c += kLanes) {
      const Vec scale = kNarrow ? quantising_scale(load(quanta + c)) : Vec(1);
      Vec factors[kPoints][kPoints];
      unroll<kDepth>([&](auto n) {
        // An odd patch out is taken twice, and the second time counts for nothing.
        const bool spare = n && first + n == cells.count();
        const Vec weight = spare ? Vec(0) : scale;
        const auto to = planes.places(c * kDepth);
        transform_scaled<kSide>(
            transform, kGains, weight, dither_at(Vec(first + n)) * Vec(kSide == kPoints ? 1 : -1),
            pixels_from(data + patches.corners[cells.cell_in(first + n - spare)] + c, down, across),
            [&](int i, int j, Vec value) {
              set_quantised<n>(factors[i][j], value);
              if (n == kDepth - 1) store_factors(to(i, j), factors[i][j]);
            });
      });
    }
    planes.data += planes.row_stride;
  }
}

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

// The gradient of one panel's weights for a few channels, as [tap][kBlock][width].
struct Block {
  Real* taps;
  Index channels, columns;
  bool begun;  // whether it holds the sum of earlier runs
};

// Adds what a run of cells gives to a block.
template <int kTaps>
class BlockGradient {
 public:
  BlockGradient(Scratch& scratch, Index cells, Index width)
      : products_(scratch, kBlock, width),
        rows_(multiples(scratch, kBlock, kDepth)),
        steps_(multiples(scratch, ceil_div(cells, kDepth), kBlock * kDepth)) {}

  void by_transforms(const Block& block, const Planes<Quantised>& x, const Planes<Quantised>& dy,
                     const Cells& cells, const Real* x_quanta, const Real* dy_quanta,
                     Lookahead& ahead) {
    for (Index n = 0; n < kProducts; ++n) {
      // The other slots of dy hold zeros.
      const Run slots = cells.needing(n);
      const Index row = slots.first / kDepth;
      multiply(product(block, x.plane(n) + row * x.row_stride, dy.plane(n) + row * dy.row_stride,
                       slots.first % kDepth + slots.count, products_.plane(n)),
               ahead);
    }
    transform(products_, x_quanta, dy_quanta, block);
  }

  // It leaves out what hangs over, as even a zero there would carry a NaN of x to another tap.
  void directly(const Block& block, const Patches& x, const Patches& dy, const Cells& cells,
                Lookahead& ahead) {
    const Index rows = round_up(cells.count(), kDepth), width = products_.row_stride;
    Scratch scratch;
    Index* const chosen = scratch.take<Index>(cells.count());
    Stored* const inputs = scratch.take<Stored>(rows * kBlock);
    Stored* const gradients = scratch.take<Stored>(rows * width);
    for (int pixel = 0; pixel < dy.side * dy.side; ++pixel) {
      const int i = pixel / dy.side, j = pixel % dy.side;
      size_t count = 0;
      for (Index cell = 0; cell < cells.count(); ++cell) {
        if (i < cells[cell].rows && j < cells[cell].columns) chosen[count++] = cell;
      }
      gather(dy, {chosen, count}, i, j, gradients, kDepth * width);
      for (int tap = 0; tap < kTaps * kTaps; ++tap) {
        gather(x, {chosen, count}, i + tap / kTaps, j + tap % kTaps, inputs, kDepth * kBlock);
        auto terms =
            product<Stored>(block, inputs, gradients, count, block.taps + tap * kBlock * width);
        terms.accumulate = block.begun || pixel > 0;
        multiply(terms, ahead);
      }
    }
  }

 private:
  template <class Factor>
  Product<Factor> product(const Block& block, const Factor* x, const Factor* dy, Index cells,
                          Real* sums) const {
    return {.a = x,
            .rows = rows_,
            .steps = steps_,
            .b = dy,
            .b_stride = kDepth * products_.row_stride,
            .c = sums,
            .c_stride = products_.row_stride,
            .row_count = block.channels,
            .step_count = ceil_div(cells, kDepth),
            .columns = round_up(block.columns, kLanes)};
  }

  PYCNN_FLATTEN PYCNN_NOINLINE static void transform(const Planes<Real> products,
                                                     const Real* x_quanta, const Real* dy_quanta,
                                                     const Block block) {
    const Index width = products.row_stride;
    for (Index c = 0; c < block.channels; ++c) {
      for (Index k = 0; k < block.columns; k += kLanes) {
        const auto sums = products.places(c * width + k);
        Real* const taps = opaque(block.taps + c * width + k);
        const Index stride = opaque(kBlock * width);
        const Vec x_quantum(x_quanta[c]), dy_quantum = load(dy_quanta + k);
        transform_square<kPoints>(
            [](const auto& values)
                PYCNN_ALWAYS_INLINE { return sum_powers<kTaps>(values, kTapScales<kTaps>); },
            [&](int i, int j) { return load(sums(i, j)); },
            [&](int r, int s, Vec sum) {
              Real* const to = taps + (r * kTaps + s) * stride;
              const Vec value = dequantised(sum, x_quantum, dy_quantum);
              store(to, block.begun ? load(to) + value : value);
            });
      }
    }
  }

  Planes<Real> products_;
  const Index *rows_, *steps_;
};

bool all_finite(std::span<const Real> quanta) {
  return std::ranges::all_of(quanta, [](Real quantum) { return quantum < kInfinity; });
}

// Adds a run's noise to each row, given the quanta of the rows and the columns. A run counts as one
// part, because columns can be alike and so repeat their errors, as when dy is constant.
template <int kTaps>
void add_noise(Noise* noise, std::span<const Real> rows, std::span<const Real> columns) {
  const double weight = kNoise<kTaps> * noise_of(columns).bound();
  for (const Real quantum : rows) noise++->add(weight * quantum * quantum);
}

// Each thread also leaves a row of `noise`, if the factors are quantised; see winograd_redo.cpp.
template <int kTaps>
void winograd_wgrad(Share share, Images x, Window window, Division division, Images dy,
                    Panels panels, Partials partials, Index most, Noise* noise) {
  constexpr Index kArea = kTaps * kTaps;
  const Index channels = panels.channels, blocks = ceil_div(channels, kBlock),
              block_size = kArea * kBlock * panels.width, rows = ceil_div(most, kDepth);
  const Share split = share.row(division.filter_splits),
              mine = share.column(division.filter_splits);
  Scratch scratch;
  CellBands bands(scratch, x, window, division, dy, panels);
  Survey survey(scratch, bands.inputs, most, kTaps);
  Cells cells(scratch, most, window, dy.height, dy.width);
  const Planes<Quantised> x_planes(scratch, rows, kBlock * kDepth, blocks),
      dy_planes(scratch, rows, panels.width * kDepth);
  Real* const x_quanta = scratch.take<Real>(round_up(channels, kLanes));
  Real* const dy_quanta = scratch.take<Real>(panels.width);
  Real* const sums = scratch.take<Real>(mine.of(panels.count()).size() * blocks * block_size);
  BlockGradient<kTaps> gradient(scratch, most, panels.width);
  if (kNarrow) {
    noise += share.thread * (dy.channels + x.channels);
    std::fill_n(noise, dy.channels + x.channels, Noise{});
  }
  Lookahead ahead;

  const auto patches_of = [&](Run run, const Panel& panel, Index c) {
    return bands.x(run, panels.first_input(panel) + c, std::min(kBlock, channels - c));
  };
  const auto planes_of = [&](Index c) {
    return x_planes.moved(c / kBlock * kProducts * x_planes.plane_stride);
  };
  const auto transform = [&](const Band& band, Run run, const Panel& panel) {
    cells.take(band, run);
    survey.take(bands.x(run, panels.first_input(panel), channels), false);
    for (Index c = 0; c < channels; c += kBlock) {
      if (kNarrow) channel_quanta(patches_of(run, panel, c), x_quanta + c);
      transform_patches<kPoints, kInputGains<kTaps>>(kInput, patches_of(run, panel, c), cells,
                                                     x_quanta + c, planes_of(c));
    }
  };
  const auto correlate = [&](Run run, Index number, bool first, bool last) {
    const Panel panel = panels[number];
    const Patches gradients = bands.dy(run, panel.channel, panel.columns);
    if (kNarrow) channel_quanta(gradients, dy_quanta);
    transform_patches<side_of(kTaps), kGradientGains<kTaps>>(kEvaluate, gradients, cells, dy_quanta,
                                                             dy_planes);
    const std::span of_x(x_quanta, channels), of_dy(dy_quanta, panel.columns);
    const bool tame = !survey.found_any() && (!kNarrow || (all_finite(of_x) && all_finite(of_dy)));
    if (kNarrow && tame) {
      add_noise<kTaps>(noise + panel.channel, of_dy, of_x);
      add_noise<kTaps>(noise + dy.channels + panels.first_input(panel), of_x, of_dy);
    }
    for (Index c = 0; c < channels; c += kBlock) {
      // If there is only one run, all blocks use the same memory, which stays in cache.
      const Index place =
          first && last ? 0 : (number - mine.begin(panels.count())) * blocks + c / kBlock;
      const Block block{sums + place * block_size, std::min(kBlock, channels - c), panel.columns,
                        !first};
      Real* const dw = partials[split.thread] + panel.channel * kArea * channels + c;
      ahead.request(Lookahead::kWeights, block.taps, block.channels * panels.width, kArea,
                    kBlock * panels.width);
      ahead.request(Lookahead::kOutput, dw, block.channels, last ? block.columns * kArea : 0,
                    channels);
      if (tame)
        gradient.by_transforms(block, planes_of(c), dy_planes, cells, x_quanta + c, dy_quanta,
                               ahead);
      else
        gradient.directly(block, patches_of(run, panel, c), gradients, cells, ahead);
      for (Index tap = 0; last && tap < kArea; ++tap) {
        copy_matrix(block.taps + tap * kBlock * panels.width, {panels.width, 1},
                    dw + tap * channels, {1, kArea * channels}, block.channels, block.columns);
      }
    }
  };

  bool begun = false;
  bands.inputs.for_each(split, [&](const Band& band, const Band& next) {
    bands.gradients.load(band);
    bands.inputs.request(ahead, Lookahead::kInput, next);
    bands.gradients.request(ahead, Lookahead::kGradient, next);
    const Index count = bands.inputs.outputs(band);
    for_each_run(
        mine, count, most, panels,
        [&](Run run, const Panel& panel) { transform(band, run, panel); },
        [&](Run run, Index number) {
          correlate(run, number, !begun && run.first == 0,
                    next.images == 0 && run.first + run.count == count);
        });
    begun = true;
  });
}

void sum_partials(Share share, const Partials partials) {
  for (const Index vector : share.of(ceil_div(partials.size, kLanes))) {
    const Index at = vector * kLanes;
    const Lanes lanes(partials.size - at);
    lanes.store(partials.dw + at, partials.sum(lanes, at));
  }
}

EXPORT_KERNELS(FOR_BOTH_SIZES(winograd_wgrad), KERNEL(sum_partials));

}  // namespace
}  // namespace VARIANT

// Winograd's forward pass, which is also the input gradient; see winograd.h.
#include "winograd.h"

#include "epilogue.h"

namespace VARIANT {
namespace {

// A patch is quantised by its largest pixel, and a filter by the norm of all its weights.
constexpr PerPoint kPatchGains = input_gains(1);
template <int kTaps>
constexpr PerPoint kFilterGains = evaluation_gains(kTaps);
template <int kTaps>
constexpr PerPoint kOutputScales = scales_undoing(kPatchGains, kFilterGains<kTaps>);

// The energy of the noise in a cell's outputs, at a loudness of 1, for a filter of quantum 1.
template <int kTaps>
constexpr double kNoise = kTaps == 3 ? 16 * 1.4e5 * 1.4e5 : 4 * 1.55e5 * 1.55e5;

// The spare line keeps the 36 matrices from all falling into one set of the cache.
Index matrix_size(const Panels& panels) {
  return panels.packed_size() + kLineBytes / sizeof(Quantised);
}

struct Weights {
  const Stored* packed;          // [panel][tap][channel][width]
  const Quantised* transformed;  // [panel][product][channel][width]
  const Real* quanta;            // [panel][width]
};

// Asks for the operands of the product after this one, unless they stay in cache between uses.
void request_next(Lookahead& ahead, const Panels& panels, const Quantised* weights,
                  const Planes<Quantised>& inputs, Index product) {
  constexpr Index kCached = (512 << 10) / sizeof(Quantised) / kProducts;
  const Index matrix = matrix_size(panels);
  if (panels.count() * matrix + inputs.plane_stride <= kCached) return;
  ahead.request(Lookahead::kWeights, weights + matrix, matrix);
  if (matrix + inputs.plane_stride > kCached * 2)
    ahead.request(Lookahead::kPlane, inputs.plane((product + 1) % kProducts), inputs.plane_stride);
}

// A row of each plane for each patch.
PYCNN_FLATTEN PYCNN_NOINLINE void transform_patches(const Patches patches, const Real* quanta,
                                                    Planes<Quantised> planes) {
  const Index down = patches.bands.tap(1, 0), across = patches.bands.tap(0, 1);
  const Stored* const data = patches.data();
  for (const Index corner : patches.corners) {
    const Vec scale = kNarrow ? quantising_scale(Vec(*quanta++)) : Vec(1);
    for (Index c = 0; c < patches.channels; c += kLanes) {
      const auto to = planes.places(c);
      transform_scaled<kPoints>(kInput, kPatchGains, scale, dither_at(lane_numbers() + Vec(c)),
                                pixels_from(data + corner + c, down, across),
                                [&](int i, int j, Vec value) { store_quantised(to(i, j), value); });
    }
    planes.data += planes.row_stride;
  }
}

// Turns a run of cells' products into pixels, a tile at a time.
template <int kTaps>
class CellWriter {
 public:
  // The output's size and layout count pooled pixels if the epilogue pools.
  CellWriter(Scratch& scratch, const Bands& bands, const Weights& weights, const Panels& panels,
             const Epilogue& epilogue, const Layout& layout, Index cells_across, Index height,
             Index width)
      : weights_(weights),
        panels_(panels),
        epilogue_(epilogue),
        layout_(layout),
        cells_across_(cells_across),
        height_(height),
        width_(width),
        steps_(bands.window_elements(scratch, {kTaps}, {kTaps}, panels.channels)),
        tile_(scratch.take<Real>(kTileCells * kPixels * panels.width)) {
    for (int n = 0; n < kPixels; ++n)
      windows_[position(n / kSide, n % kSide)] = bands.tap(n / kSide, n % kSide);
  }

  PYCNN_NOINLINE void write(const Planes<Real>& products, const Patches& patches,
                            const Survey& survey, const Band& band, Run run, Index number) {
    const Panel panel = panels_[number];
    const Real* const quanta = kNarrow ? weights_.quanta + number * panels_.width : nullptr;
    const double noise =
        kNarrow ? kNoise<kTaps> * noise_of({quanta, quanta + panel.columns}).bound() : 0;
    const Columns all{0, panel.columns},
        unclear = kNarrow ? unclear_filters(products, survey, band, run, quanta, panel.columns)
                          : Columns{};
    for (Index first = 0; first < run.count; first += kTileCells) {
      Index* place = places_;
      for (Index cell = first; cell < std::min(first + kTileCells, run.count); ++cell) {
        Real* const pixels = tile_ + (cell - first) * kPixels * panels_.width;
        bool exact = std::isfinite(noise) && !survey.has_outlier(cell);
        if (exact)
          transform(products.moved(cell * products.row_stride), kNarrow ? survey.quanta()[cell] : 1,
                    quanta, panel.columns, pixels);
        if (exact && kNarrow)
          exact = is_clear(pixels, inside(band, run.first + cell), panel.columns,
                           noise * survey.loudness()[cell] * survey.loudness()[cell]);
        convolve(patches.data() + patches.corners[cell], number, exact ? unclear : all, pixels);
        place = epilogue_.mask ? list_places<2>(band, run.first + cell, place)
                               : list_places<1>(band, run.first + cell, place);
      }
      epilogue_.finish(
          {tile_, panels_.width, places_, place - places_, 0, panel.channel, panel.columns});
    }
  }

 private:
  static constexpr Index kSide = side_of(kTaps), kPixels = kSide * kSide, kTileCells = 64 / kPixels;
  static constexpr auto kOutput = [](const auto& values) PYCNN_ALWAYS_INLINE {
    return sum_powers<kSide>(values, kOutputScales<kTaps>);
  };

  // A cell's pixels are in order of 2x2 windows, as pooling needs.
  static constexpr int position(int i, int j) {
    return (i / 2 * (kSide / 2) + j / 2) * 4 + i % 2 * 2 + j % 2;
  }

  // Of a panel.
  struct Columns {
    Index begin, end;
  };

  // How much of a cell lies in the output. What hangs over must not vouch for the rest.
  struct Extent {
    Index rows, columns;
  };

  PYCNN_INLINE Extent inside(const Band& band, unsigned cell) const {
    const unsigned across = cells_across_, row = cell / across % unsigned(band.rows);
    const Index pool = epilogue_.mask ? 2 : 1;
    return {std::min(kSide, height_ * pool - (band.first_row + row) * kSide),
            std::min(kSide, width_ * pool - cell % across * kSide)};
  }

  // Whether a cell is clear over the panel. Mostly, a pixel or two settle it.
  PYCNN_INLINE bool is_clear(const Real* pixels, Extent extent, Index columns, double noise) const {
    const Vec scale(clear_scale(noise));
    Vec energy(noise == 0);
    for (int i = 0; i < extent.rows; ++i) {
      for (int j = 0; j < extent.columns; ++j) {
        for (Index c = 0; c < columns; c += kLanes) {
          const Vec value = load(pixels + position(i, j) * panels_.width + c) * scale;
          energy += value * value;
        }
        if (total(energy) >= 1) return true;
      }
    }
    return false;
  }

  // Whole vectors that cover the filters that are not clear over the run. A finished tile cannot be
  // taken back, so this looks ahead. Mostly, a few cells settle it.
  PYCNN_FLATTEN PYCNN_NOINLINE Columns unclear_filters(const Planes<Real> products,
                                                       const Survey& survey, const Band& band,
                                                       Run run, const Real* quanta,
                                                       Index columns) const {
    const std::span loudness(survey.loudness(), run.count);
    const Index loudest = std::ranges::max_element(loudness) - loudness.begin();
    // A filter's own quantum scales its results and its noise alike, unless it is zero.
    const Real scale = clear_scale(kNoise<kTaps> * noise_of(loudness).bound());
    Columns unclear{columns, 0};
    for (Index c = 0; c < columns && loudness[loudest] > 0; c += kLanes) {
      Vec energy = select(load(quanta + c) == Vec(0), Vec(1), Vec(0));
      for (Index n = 0; n < run.count && least(energy) < 1; ++n) {
        const Index cell = (loudest + n) % run.count;
        if (loudness[cell] == 0) continue;
        const auto sums = products.places(cell * products.row_stride + c);
        const Extent extent = inside(band, run.first + cell);
        Vec squares(0);
        transform_square<kPoints>(
            kOutput, [&](int i, int j) { return load(sums(i, j)); },
            [&](int i, int j, Vec value) {
              if (i < extent.rows && j < extent.columns) squares += value * value;
            });
        const Vec weight(survey.quanta()[cell] * scale);
        energy += squares * weight * weight;
      }
      if (least(energy) < 1) unclear = {std::min(unclear.begin, c), c + kLanes};
    }
    return unclear;
  }

  PYCNN_FLATTEN PYCNN_NOINLINE static void transform(const Planes<Real> products,
                                                     Real patch_quantum, const Real* quanta,
                                                     Index columns, Real* pixels) {
    for (Index c = 0; c < columns; c += kLanes) {
      const auto sums = products.places(c);
      Real* const to = opaque(pixels + c);
      const Index width = opaque(products.row_stride);
      const Vec filter_quanta = kNarrow ? load(quanta + c) : Vec(1);
      transform_square<kPoints>(
          kOutput, [&](int i, int j) { return load(sums(i, j)); },
          [&](int i, int j, Vec value) {
            store(to + position(i, j) * width,
                  dequantised(value, filter_quanta, Vec(patch_quantum)));
          });
    }
  }

  void convolve(const Stored* patch, Index number, Columns columns, Real* pixels) const {
    if (columns.begin >= columns.end) return;
    Lookahead nothing;
    multiply<Stored>({.a = patch,
                      .rows = windows_,
                      .steps = steps_,
                      .b = weights_.packed + number * kTaps * kTaps * panels_.packed_size() +
                           columns.begin * kDepth,
                      .b_stride = kDepth * panels_.width,
                      .c = pixels + columns.begin,
                      .c_stride = panels_.width,
                      .row_count = kPixels,
                      .step_count = kTaps * kTaps * panels_.steps(),
                      .columns = round_up(columns.end - columns.begin, kLanes)},
                     nothing);
  }

  template <int kPool>
  PYCNN_FLATTEN Index* list_places(const Band& band, unsigned cell, Index* places) const {
    constexpr int kOut = kSide / kPool;
    const unsigned line = cell / unsigned(cells_across_), rows = band.rows;
    const Index image = band.first_image + line / rows, top = (band.first_row + line % rows) * kOut,
                left = cell % unsigned(cells_across_) * kOut;
    const Layout layout = layout_;
    const Index height = height_, width = width_;
    unroll<kOut * kOut>([&](auto n) {
      const Index h = top + n / kOut, w = left + n % kOut;
      places[kPool == 1 ? position(n / kOut, n % kOut) : n] =
          h < height && w < width ? layout.place(image, h, w) : -1;
    });
    return places + kOut * kOut;
  }

  Weights weights_;
  Panels panels_;
  Epilogue epilogue_;
  Layout layout_;
  Index cells_across_, height_, width_;
  const Index* steps_;
  Real* tile_;
  Index windows_[kPixels], places_[kTileCells * kPixels];
};

template <int kTaps>
void winograd(Share share, Images x, Window window, Division division, Index cells, Weights weights,
              Panels panels, Epilogue epilogue, Layout layout, Index height, Index width) {
  Scratch scratch;
  Bands bands(scratch, x, window, division, Access::channel_vectors, panels.channels);
  Survey survey(scratch, bands, cells, kTaps);
  const Index* corners = bands.corners(scratch);
  const Planes<Quantised> inputs(scratch, cells, panels.channels);
  const Planes<Real> products(scratch, cells, panels.width);
  const Index* rows = multiples(scratch, cells, inputs.row_stride);
  const Index* steps = multiples(scratch, panels.steps(), kDepth);
  epilogue.begin(share);
  CellWriter<kTaps> writer(scratch, bands, weights, panels, epilogue, layout, window.cols.out,
                           height, width);
  Lookahead ahead;

  const auto patches_of = [&](Run run, const Panel& panel) {
    return Patches{bands,
                   {corners + run.first, size_t(run.count)},
                   kPoints,
                   panels.first_input(panel),
                   panels.channels};
  };
  const auto transform = [&](Run run, const Panel& panel) {
    survey.take(patches_of(run, panel), kNarrow);
    transform_patches(patches_of(run, panel), survey.quanta(), inputs);
  };
  const auto convolve = [&](const Band& band, Run run, Index number) {
    const Panel panel = panels[number];
    for (Index product = 0; product < kProducts; ++product) {
      const Quantised* b =
          weights.transformed + (number * kProducts + product) * matrix_size(panels);
      request_next(ahead, panels, b, inputs, product);
      multiply<Quantised>({.a = inputs.plane(product),
                           .rows = rows,
                           .steps = steps,
                           .b = b,
                           .b_stride = kDepth * panels.width,
                           .c = products.plane(product),
                           .c_stride = products.row_stride,
                           .row_count = run.count,
                           .step_count = panels.steps(),
                           .columns = round_up(panel.columns, kLanes)},
                          ahead);
    }
    writer.write(products, patches_of(run, panel), survey, band, run, number);
  };

  const Index rows_per_cell = side_of(kTaps) / (epilogue.mask ? 2 : 1);
  bands.for_each(share.row(division.filter_splits), [&](const Band& band, const Band& next) {
    bands.request(ahead, Lookahead::kInput, next);
    if (division.filter_splits == 1)
      epilogue.request(ahead, layout.place(next.first_image, next.first_row * rows_per_cell, 0),
                       next.rows * rows_per_cell * layout.row, next.images, layout.image);
    for_each_run(share.column(division.filter_splits), bands.outputs(band), cells, panels,
                 transform, [&](Run run, Index number) { convolve(band, run, number); });
  });
}

// The quantum of each packed filter.
PYCNN_FLATTEN void filter_quanta(Share share, const Stored* packed, Index taps, Real* quanta,
                                 const Panels panels) {
  const Index vectors = panels.width / kLanes, steps = taps * panels.steps();
  for (const Index unit : share.of(panels.count() * vectors)) {
    const Index number = unit / vectors, first = unit % vectors * kLanes;
    const Stored* from = packed + (number * steps * panels.width + first) * kDepth;
    Native sums{};
    for (Index k = first < panels[number].columns ? steps : 0; k > 0; --k)
      add_energies(sums, load_factors(std::exchange(from, from + kDepth * panels.width)));
    store(quanta + unit * kLanes, quantum(sums));
  }
}

template <int kTaps>
PYCNN_FLATTEN void winograd_weights(Share share, const Stored* packed, const Real* quanta,
                                    Quantised* transformed, const Panels panels) {
  const Index tap_size = panels.packed_size(), matrix = matrix_size(panels);
  const Index row_size = kDepth * panels.width, ahead = std::max(row_size, 4 * kLineElements);
  for (const Index row : share.of(panels.count() * panels.steps())) {
    const Index number = row / panels.steps(), first = row % panels.steps() * row_size;
    for (Index j = 0, columns = panels[number].columns; j < columns; j += kLanes) {
      const Stored* const from = packed + number * kTaps * kTaps * tap_size + first + j * kDepth;
      Quantised* const to = transformed + number * kProducts * matrix + first + j * kDepth;
      const Vec scale =
          kNarrow ? quantising_scale(load(quanta + number * panels.width + j)) : Vec(1);
      Vec factors[kProducts];
      unroll<kDepth>([&](auto n) {
        transform_scaled<kTaps>(
            kEvaluate, kFilterGains<kTaps>, scale,
            dither_at(Vec(row % panels.steps() * kDepth + n)),
            [&](int r, int s) {
              return factor<n>(load_factors(from + (r * kTaps + s) * tap_size));
            },
            [&](int i, int j, Vec value) { set_quantised<n>(factors[i * kPoints + j], value); });
      });
      // These are too many streams for the processor to follow.
      for (Index n = 0; n < kProducts; ++n) {
        prefetch(to + n * matrix + ahead);
        store_factors(to + n * matrix, factors[n]);
      }
    }
  }
}

EXPORT_KERNELS(FOR_BOTH_SIZES(winograd), FOR_BOTH_SIZES(winograd_weights), KERNEL(filter_quanta));

}  // namespace
}  // namespace VARIANT

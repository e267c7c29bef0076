// Winograd's forward pass, which is also the input gradient; see winograd.h.
#include "epilogue.h"
#include "winograd_terms.h"
#include "winograd_weights.h"

namespace VARIANT {
namespace {

// A patch is quantised by its largest pixel.
constexpr PerPoint kPatchGains = input_gains(1);
template <int kTaps>
constexpr PerPoint kOutputScales = scales_undoing(kPatchGains, kFilterGains<kTaps>);

// The energy of the noise in a cell's outputs, at a loudness of 1, for a filter of quantum 1.
template <int kTaps>
constexpr double kNoise = kTaps == 3 ? 16 * 1.4e5 * 1.4e5 : 4 * 1.55e5 * 1.55e5;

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
PYCNN_FLATTEN PYCNN_NOINLINE void transform_patches(const Patches patches, const Cells& cells,
                                                    const Real* quanta, Planes<Quantised> planes) {
  const Index down = patches.bands.tap(1, 0), across = patches.bands.tap(0, 1);
  const Stored* const data = patches.data();
  for (Index slot = 0; slot < cells.count(); ++slot) {
    const Index cell = cells.cell_in(slot), corner = patches.corners[cell];
    const Vec scale = kNarrow ? quantising_scale(Vec(quanta[cell])) : Vec(1);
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
  // The layout counts pooled pixels if the epilogue pools.
  CellWriter(Scratch& scratch, const Bands& bands, const Panels& panels, const Epilogue& epilogue,
             const Layout& layout)
      : panels_(panels),
        epilogue_(epilogue),
        layout_(layout),
        terms_(scratch, panels, kNarrow ? kTaps : 0),
        steps_(bands.window_elements(scratch, {kTaps}, {kTaps}, panels.channels)),
        tile_(scratch.take<Real>(kTileCells * kPixels * panels.width)) {
    for (int n = 0; n < kPixels; ++n)
      windows_[position(n / kSide, n % kSide)] = bands.tap(n / kSide, n % kSide);
  }

  PYCNN_NOINLINE void write(const Planes<Real>& products, const Patches& patches,
                            const Survey& survey, const Cells& cells, const Weights& weights,
                            const Panel& panel) {
    const Real* const quanta = weights.quanta;
    const double noise =
        kNarrow ? kNoise<kTaps> * noise_of({quanta, quanta + panel.columns}).bound() : 0;
    const Columns all{0, panel.columns},
        unclear = kNarrow
                      ? unclear_filters(products, patches, survey, cells, weights, panel.columns)
                      : Columns{};
    for (Index first = 0; first < cells.count(); first += kTileCells) {
      Index* place = places_;
      for (Index cell = first; cell < std::min(first + kTileCells, cells.count()); ++cell) {
        Real* const pixels = tile_ + (cell - first) * kPixels * panels_.width;
        bool exact = std::isfinite(noise) && !survey.has_outlier(cell);
        if (exact)
          transform(products.moved(cells.slot_of(cell) * products.row_stride),
                    kNarrow ? survey.quanta()[cell] : 1, quanta, panel.columns, pixels);
        if (exact && kNarrow)
          exact = is_clear(pixels, cells[cell], panel.columns,
                           noise * survey.loudness()[cell] * survey.loudness()[cell]);
        convolve(patches.data() + patches.corners[cell], weights.packed, exact ? unclear : all,
                 pixels);
        place = epilogue_.mask ? list_places<2>(cells[cell], place)
                               : list_places<1>(cells[cell], place);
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

  // Whether a cell is clear over the panel. What hangs over must not vouch for the rest. Mostly, a
  // pixel or two settle it.
  PYCNN_INLINE bool is_clear(const Real* pixels, const Cells::Place& place, Index columns,
                             double noise) const {
    const Vec scale(clear_scale(noise));
    Vec energy(noise == 0);
    for (int i = 0; i < place.rows; ++i) {
      for (int j = 0; j < place.columns; ++j) {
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
                                                       const Patches& patches, const Survey& survey,
                                                       const Cells& cells, const Weights& weights,
                                                       Index columns) {
    const std::span loudness(survey.loudness(), cells.count());
    const Index loudest = std::ranges::max_element(loudness) - loudness.begin();
    // A filter's own quantum scales its results and its noise alike, unless it is zero.
    const Real scale = clear_scale(kNoise<kTaps> * noise_of(loudness).bound());
    Columns unclear{columns, 0};
    bool has_terms = false;
    for (Index c = 0; c < columns && loudness[loudest] > 0; c += kLanes) {
      const Vec quanta = load(weights.quanta + c);
      Vec energy = select(quanta == Vec(0), Vec(1), Vec(0));
      for (Index n = 0; n < cells.count() && least(energy) < 1; ++n) {
        const Index cell = (loudest + n) % cells.count();
        if (loudness[cell] == 0) continue;
        const auto sums = products.places(cells.slot_of(cell) * products.row_stride + c);
        const Cells::Place place = cells[cell];
        Vec squares(0);
        transform_square<kPoints>(
            kOutput, [&](int i, int j) { return load(sums(i, j)); },
            [&](int i, int j, Vec value) {
              if (i < place.rows && j < place.columns) squares += value * value;
            });
        const Vec weight(survey.quanta()[cell] * scale);
        energy += squares * weight * weight;
      }
      constexpr Real kLeft = 1 / (kCancelling * kCancelling);
      if (kLeft <= least(energy) && least(energy) < 1) {
        if (!std::exchange(has_terms, true)) terms_.take(patches, survey, cells, scale);
        energy =
            fast_max(terms_.energy(weights.packed + c * kDepth, quantising_scale(quanta)), energy);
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

  void convolve(const Stored* patch, const Stored* weights, Columns columns, Real* pixels) const {
    if (columns.begin >= columns.end) return;
    Lookahead nothing;
    multiply<Stored>({.a = patch,
                      .rows = windows_,
                      .steps = steps_,
                      .b = weights + columns.begin * kDepth,
                      .b_stride = kDepth * panels_.width,
                      .c = pixels + columns.begin,
                      .c_stride = panels_.width,
                      .row_count = kPixels,
                      .step_count = kTaps * kTaps * panels_.steps(),
                      .columns = round_up(columns.end - columns.begin, kLanes)},
                     nothing);
  }

  template <int kPool>
  PYCNN_FLATTEN Index* list_places(const Cells::Place cell, Index* places) const {
    constexpr int kOut = kSide / kPool;
    const Layout layout = layout_;
    unroll<kOut * kOut>([&](auto n) {
      const Index i = n / kOut, j = n % kOut;
      places[kPool == 1 ? position(i, j) : n] =
          i * kPool < cell.rows && j * kPool < cell.columns
              ? layout.place(cell.image, cell.top / kPool + i, cell.left / kPool + j)
              : -1;
    });
    return places + kOut * kOut;
  }

  Panels panels_;
  Epilogue epilogue_;
  Layout layout_;
  Terms terms_;
  const Index* steps_;
  Real* tile_;
  Index windows_[kPixels], places_[kTileCells * kPixels];
};

template <int kTaps>
void winograd(Share share, Images x, Window window, Division division, Index most,
              Weights all_weights, Panels panels, Epilogue epilogue, Layout layout, Index height,
              Index width) {
  Scratch scratch;
  Bands bands(scratch, x, window, division, Access::channel_vectors, panels.channels);
  Survey survey(scratch, bands, most, kTaps);
  const Index* corners = bands.corners(scratch);
  const Planes<Quantised> inputs(scratch, most, panels.channels);
  const Planes<Real> products(scratch, most, panels.width);
  const Index* rows = multiples(scratch, most, inputs.row_stride);
  const Index* steps = multiples(scratch, panels.steps(), kDepth);
  epilogue.begin(share);
  CellWriter<kTaps> writer(scratch, bands, panels, epilogue, layout);
  Cells cells(scratch, most, window, height, width);
  PanelWeights<kTaps> weights(scratch, all_weights, panels);
  Lookahead ahead;

  const auto patches_of = [&](Run run, const Panel& panel) {
    return Patches{bands,
                   {corners + run.first, size_t(run.count)},
                   kPoints,
                   panels.first_input(panel),
                   panels.channels};
  };
  const auto transform = [&](const Band& band, Run run, const Panel& panel) {
    cells.take(band, run);
    survey.take(patches_of(run, panel), kNarrow);
    transform_patches(patches_of(run, panel), cells, survey.quanta(), inputs);
  };
  const auto convolve = [&](Run run, Index number) {
    const Panel panel = panels[number];
    const Weights own = weights[number];
    for (Index product = 0; product < kProducts; ++product) {
      const Quantised* const b = own.transformed + product * matrix_size(panels);
      const Run slots = cells.needing(product);
      request_next(ahead, panels, b, inputs, product);
      // The other slots feed only outputs that hang over, but stale denormals there would be slow.
      Real* const sums = products.plane(product);
      std::fill_n(sums, slots.first * panels.width, 0);
      std::fill(sums + (slots.first + slots.count) * panels.width, sums + run.count * panels.width,
                0);
      if (slots.count == 0) continue;
      multiply<Quantised>({.a = inputs.plane(product),
                           .rows = rows + slots.first,
                           .steps = steps,
                           .b = b,
                           .b_stride = kDepth * panels.width,
                           .c = sums + slots.first * panels.width,
                           .c_stride = panels.width,
                           .row_count = slots.count,
                           .step_count = panels.steps(),
                           .columns = round_up(panel.columns, kLanes)},
                          ahead);
    }
    writer.write(products, patches_of(run, panel), survey, cells, own, panel);
  };

  const Index rows_per_cell = side_of(kTaps) / (epilogue.mask ? 2 : 1);
  bands.for_each(share.row(division.filter_splits), [&](const Band& band, const Band& next) {
    bands.request(ahead, Lookahead::kInput, next);
    if (division.filter_splits == 1)
      epilogue.request(ahead, layout.place(next.first_image, next.first_row * rows_per_cell, 0),
                       next.rows * rows_per_cell * layout.row, next.images, layout.image);
    for_each_run(
        share.column(division.filter_splits), bands.outputs(band), most, panels,
        [&](Run run, const Panel& panel) { transform(band, run, panel); }, convolve);
  });
}

EXPORT_KERNELS(FOR_BOTH_SIZES(winograd), FOR_BOTH_SIZES(winograd_weights), KERNEL(filter_quanta));

}  // namespace
}  // namespace VARIANT

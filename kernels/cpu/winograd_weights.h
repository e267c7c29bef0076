// The transformed weights of Winograd's forward pass.
#pragma once

#include "winograd.h"

namespace VARIANT {

// A filter is quantised by the norm of all its weights.
template <int kTaps>
constexpr PerPoint kFilterGains = evaluation_gains(kTaps);

// The spare line keeps the 36 matrices from all falling into one set of the cache.
inline Index matrix_size(const Panels& panels) {
  return panels.packed_size() + kLineBytes / sizeof(Quantised);
}

struct Weights {
  const Stored* packed;          // [panel][tap][channel][width]
  const Quantised* transformed;  // [panel][product][channel][width]
  const Real* quanta;            // [panel][width]
};

// The quantum of each packed filter.
PYCNN_FLATTEN inline void filter_quanta(Share share, const Stored* packed, Index taps, Real* quanta,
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
            -dither_at(Vec(row % panels.steps() * kDepth + n)),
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

// Gives the weights of a panel. Unless an earlier launch has transformed them all, it transforms
// each panel when asked, into the same memory: what is used only once should not leave the cache.
template <int kTaps>
class PanelWeights {
 public:
  PanelWeights(Scratch& scratch, const Weights& all, const Panels& panels)
      : all_(all),
        panels_(panels),
        transformed_(
            scratch.take<Quantised>(all.transformed ? 0 : kProducts * matrix_size(panels))),
        quanta_(scratch.take<Real>(panels.width)) {}

  Weights operator[](Index number) {
    const Stored* const packed = all_.packed + number * kTaps * kTaps * panels_.packed_size();
    if (all_.transformed) {
      return {packed, all_.transformed + number * kProducts * matrix_size(panels_),
              kNarrow ? all_.quanta + number * panels_.width : nullptr};
    }
    const Panels one{1, panels_[number].columns, panels_.channels, panels_.width, 0};
    if (kNarrow) filter_quanta({0, 1}, packed, kTaps * kTaps, quanta_, one);
    winograd_weights<kTaps>({0, 1}, packed, quanta_, transformed_, one);
    return {packed, transformed_, quanta_};
  }

 private:
  Weights all_;
  Panels panels_;
  Quantised* transformed_;
  Real* quanta_;
};

}  // namespace VARIANT

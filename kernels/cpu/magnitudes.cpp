#include "magnitudes.h"

namespace VARIANT {
namespace {

// A pixel dwarfs a window if it has this many times the energy of each pixel there. A window of
// zeros counts as one of ones, as sparse images and gradients have many.
constexpr Real kOutlierRatio = 0x1p16;
bool dwarfs(Real energy, Real other) { return !(energy / kOutlierRatio < other); }

// Of the energies that are not zero.
struct Range {
  Vec highs{0}, lows{kUnitEnergy}, sums{0};

  PYCNN_INLINE void include(const Real* energies, Index count) {
    for_lanes(count, [&](Lanes lanes, Index i) {
      const Vec some = lanes.load(energies + i);
      highs = fast_max(highs, some);
      sums += some;
      lows = select(some > Vec(0), fast_min(lows, some), lows);
    });
  }

  PYCNN_INLINE Real peak() const { return across_lanes(highs, fast_max).lanes[0]; }
  PYCNN_INLINE Real faintest() const { return least(lows); }
};

// Rounding a patch makes noise in proportion to its largest pixel. Rounding a filter makes it in
// proportion to all the pixels, and the more taps it has, the fewer digits each keeps.
PYCNN_INLINE Real loudness_of(const Range& patch, Index taps) {
  constexpr Real kPerPixelAndTap = 0.0128;
  return patch.peak() + kPerPixelAndTap * taps * taps * total(patch.sums);
}

// Calls visit(first, count) for runs of a band's pixels that cover the patches.
template <class Visit>
PYCNN_INLINE void for_each_span(const Patches& p, Visit visit) {
  const Index across = p.bands.tap(0, 1), down = p.bands.tap(1, 0) / across;
  const Index first = p.corners.front() / across;
  const Index length = p.corners.back() / across + p.side - first;
  if (length >= down) return visit(first, length + (p.side - 1) * down);
  for (Index row = 0; row < p.side; ++row) visit(first + row * down, length);
}

// Lane i gets the sum of all lanes of vector(i), or for quantising, of its largest quarter. Each
// channel then still fits in 16 bits, while the norm takes the bit that a product has to spare.
template <int kCount = kLanes, class Vector>
PYCNN_INLINE Vec sum_each(Vector vector, int first = 0) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    const Vec a = sum_each<kCount / 2>(vector, first),
              b = sum_each<kCount / 2>(vector, first + kCount / 2);
    const Vec even = shuffle<[](int i) { return 2 * i; }>(a, b),
              odd = shuffle<[](int i) { return 2 * i + 1; }>(a, b);
    if (kNarrow && kCount > kLanes / 4) return fast_max(even, odd);
    // A NaN becomes an infinity, which no maximum loses.
    return fast_min(even + odd, Vec(kInfinity));
  }
}

PYCNN_FLATTEN void pixel_energies(const Stored* pixels, Index stride, Index count, Index channels,
                                  Real* energies) {
  for_lanes(count, [&](Lanes some, Index first) {
    Native sums[kLanes] = {};
    for_factors(channels, [&](Index c, Index left) {
      const Stored* pixel = pixels + first * stride + c;
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        add_energies(sums[i], load_factors(pixel, left));
        if (i + 1 < some.count) pixel += stride;
      }
    });
    some.store(energies + first, sum_each([&](int i) { return Vec(sums[i]); }));
  });
}

// The least of the energies of a patch's windows, each taken at its largest pixel.
Real faintest_window(const Real* patch, Index down, Index side, Index taps) {
  Real faintest = kInfinity;
  for (Index top = 0; top + taps <= side; ++top) {
    for (Index left = 0; left + taps <= side; ++left) {
      Real peak = 0;
      for (Index r = top; r < top + taps; ++r)
        for (Index s = left; s < left + taps; ++s) peak = std::max(peak, patch[r * down + s]);
      faintest = std::min(faintest, peak ? peak : kUnitEnergy);
    }
  }
  return faintest;
}

}  // namespace

PYCNN_FLATTEN void channel_quanta(const Patches& patches, Real* quanta) {
  constexpr int kChains = 4;
  const Index stride = patches.bands.tap(0, 1);
  for_lanes(patches.channels, [&](Lanes lanes, Index c) {
    Native sums[kChains] = {};
    for_each_span(patches, [&](Index first, Index count) {
      const Stored* pixel = patches.data() + first * stride + c;
      for (; count >= kChains; count -= kChains, pixel += kChains * stride)
        unroll<kChains>([&](auto n) { sums[n] += energy(lanes.load(pixel + n * stride)).lanes; });
      for (; count > 0; --count, pixel += stride) sums[0] += energy(lanes.load(pixel)).lanes;
    });
    store(quanta + c, quantum(sums[0] + sums[1] + sums[2] + sums[3]));
  });
}

Survey::Survey(Scratch& scratch, const Bands& bands, Index max_patches, Index taps)
    : taps_(taps),
      energies_(scratch.take<Real>(bands.pixels())),
      quanta_(scratch.take<Real>(max_patches)),
      loudness_(scratch.take<Real>(max_patches)),
      outliers_(scratch.take<bool>(max_patches)) {}

PYCNN_FLATTEN void Survey::take(const Patches& patches, bool with_quanta) {
  const Index across = patches.bands.tap(0, 1), down = patches.bands.tap(1, 0) / across;
  for_each_span(patches, [&](Index first, Index count) {
    pixel_energies(patches.data() + first * across, across, count, patches.channels,
                   energies_ + first);
  });

  // Mostly, no pixel of any patch stands out.
  Range all;
  for_each_span(patches, [&](Index first, Index count) { all.include(energies_ + first, count); });
  const bool calm = !dwarfs(all.peak(), all.faintest());
  found_any_ = false;
  if (calm && !with_quanta) return;

  for (size_t i = 0; i < patches.corners.size(); ++i) {
    const Real* const patch = energies_ + patches.corners[i] / across;
    Range range;
    for (Index row = 0; row < patches.side; ++row) range.include(patch + row * down, patches.side);
    const Real peak = quanta_[i] = range.peak();
    // No window is fainter than the faintest pixel, which is quicker to find.
    outliers_[i] = !calm && dwarfs(peak, range.faintest()) &&
                   dwarfs(peak, faintest_window(patch, down, patches.side, taps_));
    found_any_ |= outliers_[i];
    if (with_quanta) loudness_[i] = outliers_[i] ? 0 : loudness_of(range, taps_);
  }
  for_lanes(with_quanta ? patches.corners.size() : 0, [&](Lanes lanes, Index i) {
    for (Real* each : {quanta_ + i, loudness_ + i}) lanes.store(each, quantum(lanes.load(each)));
  });
}

}  // namespace VARIANT

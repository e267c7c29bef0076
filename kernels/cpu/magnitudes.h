// How large the values in Winograd's patches are. Its transforms mix a whole patch, so one value
// that dwarfs the others would drown outputs that never read it. Quantising needs the sizes too.
#pragma once

#include "bands.h"
#include "maths.h"
#include "winograd_noise.h"

namespace VARIANT {

// Square patches of `side` pixels at these corners of a band, in order, and some of their channels.
struct Patches {
  const Bands& bands;
  std::span<const Index> corners;
  Index side, channel, channels;

  const Stored* data() const { return bands.data() + channel; }
};

// A square times 2^80, as gradients can be far too small to square. From about 2^24 it is infinite.
// For quantising, it is at least the value's size, so that only zeros have none. That makes the
// quantum of tinier values so coarse that their results are unclear, and computed directly.
constexpr Real kUnitEnergy = 0x1p80;
PYCNN_INLINE Vec energy(Vec value) {
  if constexpr (!kNarrow) return value * (value * Vec(kUnitEnergy));
  const Vec size = Native(Bits(value.lanes) & 0x7fffffff);
  return size * fast_max(size * Vec(kUnitEnergy), Vec(1));
}

// Adds the energies of each lane's factors.
PYCNN_INLINE void add_energies(Native& sums, Vec factors) {
#ifdef STORED
  // Adding to the exponent saturates at a NaN.
  const __m512i sizes = __m512i(Bits(factors.lanes) & 0x7fff7fff);
  const __m512i scaled = _mm512_adds_epi16(sizes, _mm512_set1_epi16(80 << 7));
  multiply_add<Stored>(sums, Native(sizes),
                       Native(_mm512_max_epi16(scaled, _mm512_set1_epi16(127 << 7))));
#else
  sums += energy(factors).lanes;
#endif
}

// The step at which a vector of that energy has a norm of at most 2^15 - 1 in integers. Each of its
// elements then fits in 16 bits and, by Cauchy-Schwarz, the product of two such vectors in 31.
// It leaves 3% of room for dithering.
PYCNN_INLINE Vec quantum(Vec energy) { return sqrt(energy) * Vec(0x1p-40 / 31680); }

// The inverse, made finite.
PYCNN_INLINE Vec quantising_scale(Vec quantum) { return Vec(1) / fast_max(quantum, Vec(0x1p-118)); }

// A sum of products of integers, as a number. The product of the quanta alone could underflow.
PYCNN_INLINE Vec dequantised(Vec sum, Vec first_quantum, Vec second_quantum) {
  return kNarrow ? sum * first_quantum * second_quantum : sum;
}

// The quantum of each channel, over all pixels of the patches. It writes whole vectors.
void channel_quanta(const Patches& patches, Real* quanta);

// Finds the patches that have an outlier.
class Survey {
 public:
  Survey(Scratch& scratch, const Bands& bands, Index max_patches, Index taps);

  void take(const Patches& patches, bool with_quanta);

  // Whether a patch has a pixel that is not finite, or dwarfs one of its windows.
  bool has_outlier(Index patch) const { return found_any_ && outliers_[patch]; }
  bool found_any() const { return found_any_; }

  // Of each patch's largest pixel, as a vector of channels, if they were asked for.
  const Real* quanta() const { return quanta_; }
  // The noise in a patch's outputs is in proportion to this. An outlier's, being direct, have none.
  const Real* loudness() const { return loudness_; }

 private:
  Index taps_;
  Real* energies_;  // of each pixel of the band
  Real *quanta_, *loudness_;
  bool *outliers_, found_any_ = false;
};

}  // namespace VARIANT

// The counter-based generator: a number depends only on a key and an index, so one seed gives the
// same dropout masks and crops on every device and for any number of threads.
#pragma once

using Key = unsigned long long;

// The key of draw number `count`, by the SplitMix64 mixing function.
PYCNN_INLINE Key draw_key(Key seed, Key count) {
  Key bits = seed + (count + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

// MurmurHash3's finaliser. Its 32-bit products are cheap on GPUs and in SIMD lanes.
PYCNN_INLINE unsigned scramble(unsigned bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// Each step can be undone, so no two indices give the same number.
PYCNN_INLINE unsigned random32(Key key, unsigned index) {
  return scramble(scramble(index + unsigned(key)) ^ unsigned(key >> 32));
}

// Uniform in [0, 2^24).
PYCNN_INLINE int random24(Key key, unsigned index) { return int(random32(key, index) >> 8); }

// Uniform in [0, bound).
PYCNN_INLINE int random_below(Key key, unsigned index, int bound) {
  return int(1LL * random24(key, index) * bound >> 24);
}

template <class Real>
PYCNN_INLINE Real dropout(Real x, Key key, unsigned index, int threshold, Real scale) {
  // A product, as in PyTorch, so that a dropped infinity or NaN gives NaN.
  return x * (random24(key, index) < threshold ? Real(0) : scale);
}

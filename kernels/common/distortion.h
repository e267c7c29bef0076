// Rotating a crop and changing its colours, as torchvision's RandomRotation and then its
// ColorJitter do. The colours change in a fixed order: brightness, contrast, saturation, hue.
#pragma once

#include "batch.h"

// How far each change may go, either way. Zero is off.
struct DistortionRule {
  double angle;  // in radians
  double brightness, contrast, saturation;
  double hue;           // in turns
  double black, white;  // a change of colour saturates at these pixel values
};

template <class V>
PYCNN_INLINE V clamp_to(V x, V low, V high) {
  return select(x < low, low, select(x > high, high, x));
}

// The weight of a channel in a pixel's grey level: ITU-R BT.601 for RGB.
template <class Real>
PYCNN_INLINE Real grey_weight(int channel, int channels) {
  if (channels != 3) return Real(1) / Real(channels);
  return Real(channel == 0 ? 0.299 : channel == 1 ? 0.587 : 0.114);
}

// What is drawn for one image. V is Real, or a vector of as many pixels.
template <class Real>
struct Distortion {
  Real cosine = 1, sine = 0;
  Real brightness, contrast, saturation, hue, black, white;

  Distortion() = default;

  // It has a random stream of its own, so the crops are those that it would get undistorted.
  PYCNN_INLINE Distortion(const DistortionRule& rule, Key crop_key, int slot)
      : black(Real(rule.black)), white(Real(rule.white)) {
    const Key key = draw_key(crop_key, 0);
    const auto between = [&](int choice, Real low, Real high) {
      return low + (high - low) * (Real(random24(key, 5 * slot + choice)) / Real(1 << 24));
    };
    const auto factor = [&](int choice, Real reach) {
      return between(choice, reach < 1 ? 1 - reach : 0, 1 + reach);
    };
    // The series of exp(i angle), by Horner's rule: CUDA's sin and cos need local memory.
    const Real angle = between(0, -Real(rule.angle), Real(rule.angle));
    for (int term = sizeof(Real) == 4 ? 18 : 28; term > 0; --term) {
      const Real step = angle * (Real(1) / Real(term)), before = cosine;
      cosine = 1 - step * sine, sine = step * before;
    }
    brightness = factor(1, Real(rule.brightness));
    contrast = factor(2, Real(rule.contrast));
    saturation = factor(3, Real(rule.saturation));
    hue = between(4, -Real(rule.hue), Real(rule.hue));
  }

  template <class V>
  PYCNN_INLINE V blend(V from, V to, Real factor) const {
    return clamp_to(from + (to - from) * V(factor), V(black), V(white));
  }

  template <class V>
  PYCNN_INLINE V brighten(V x) const {
    return blend(V(black), x, brightness);
  }

  // `mean` is the grey level of the whole brightened crop.
  template <class V>
  PYCNN_INLINE V add_contrast(V x, Real mean) const {
    return blend(V(mean), x, contrast);
  }

  // Changes the saturation, then turns the HSV hue, which keeps the largest and smallest channel.
  template <class V>
  PYCNN_INLINE void tint(V& r, V& g, V& b) const {
    const auto weight = [](int channel) { return V(grey_weight<Real>(channel, 3)); };
    const V grey = r * weight(0) + g * weight(1) + b * weight(2);
    r = blend(grey, r, saturation), g = blend(grey, g, saturation), b = blend(grey, b, saturation);

    const auto max = [](V x, V y) { return select(x > y, x, y); };
    const V high = max(r, max(g, b)), chroma = high + max(-r, max(-g, -b));
    // Hues are in sixths of a turn, times the chroma, so that grey needs no division by zero.
    const V own =
        select(r >= high, g - b, select(g >= high, b - r + V(2) * chroma, r - g + V(4) * chroma));
    const V turned = own + V(6 * hue) * chroma;
    const auto channel = [&](int primary) {
      const V ahead = turned - V(primary) * chroma, apart = max(ahead, -ahead);
      const V back = apart - V(6) * chroma, distance = -max(-apart, -max(back, -back));
      return high - clamp_to(distance - chroma, V(0), chroma);
    };
    r = channel(0), g = channel(2), b = channel(4);
  }
};

// Bilinear sampling along one axis. The image's edge fades over one pixel of the output.
template <class Real>
struct Taps {
  int first, second;
  Real share;     // the weight of the second
  Real coverage;  // how much of the output pixel lies on the image

  // `at` is measured from the image's edge, in stored pixels.
  PYCNN_INLINE Taps(Real at, int stored, Real zoom) {
    const Real centre = clamp_to(at - Real(0.5), Real(0), Real(stored - 1));
    first = int(centre), second = first + (first < stored - 1), share = centre - Real(first);
    const Real inside = at < Real(stored) - at ? at : Real(stored) - at;
    coverage = clamp_to(inside * zoom + Real(0.5), Real(0), Real(1));
  }
};

// Calls put(channel, value) for output pixel (y, x) of a crop that is turned anticlockwise about
// its centre. The corners show what the stored image has there, and beyond its edge all is zero.
template <class Real, class Source, class Put>
PYCNN_INLINE void sample_rotated(const CropRule& rule, const Crop& crop,
                                 const Distortion<Real>& distortion, const Source* image,
                                 int channels, int y, int x, Put put) {
  const Real half = 0.5, down = half * Real(2 * y + 1 - rule.h),
             right = half * Real(2 * x + 1 - rule.w);
  const Real across = distortion.cosine * right - distortion.sine * down;
  const auto taps = [&](Real from_centre, int origin, int extent, int outputs, int stored) {
    const Real at = from_centre * (Real(extent) / Real(outputs)) + half * Real(2 * origin + extent);
    return Taps<Real>(at, stored, Real(outputs) / Real(extent));
  };
  const auto rows = taps(distortion.sine * right + distortion.cosine * down, crop.top, crop.height,
                         rule.h, rule.stored_h);
  const auto cols =
      taps(crop.mirrored ? -across : across, crop.left, crop.width, rule.w, rule.stored_w);
  for (int c = 0; c < channels; ++c) {
    const auto along = [&](int row) {
      const Source* line = image + 1LL * row * rule.stored_w * channels + c;
      const Real first = line[cols.first * channels], second = line[cols.second * channels];
      return first + (second - first) * cols.share;
    };
    const Real upper = along(rows.first), lower = along(rows.second);
    put(c, (upper + (lower - upper) * rows.share) * (rows.coverage * cols.coverage));
  }
}

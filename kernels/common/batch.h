// Cutting a randomly placed, scaled and mirrored crop from a stored image.
#pragma once

#include "random.h"

struct CropRule {
  int stored_h, stored_w, h, w;
  int shortest, tallest;   // the range of a crop's height, in stored pixels
  int anchor_y, anchor_x;  // 0 start, 1 centre, 2 end, -1 anywhere
  int shift;
  int flip;  // the chance of a mirror, out of 2^24
};

// A box in a stored image. It is chosen in whole numbers, so that every device agrees on it.
struct Crop {
  int top, left, height, width;
  bool mirrored;
};

// The crop of the image at position `slot` of a batch.
PYCNN_INLINE Crop choose_crop(const CropRule& rule, Key key, int slot) {
  const auto below = [&](int choice, int bound) {
    return random_below(key, 4 * slot + choice, bound);
  };
  const auto place = [&](int choice, int slack, int anchor) {
    const int first = anchor >= 0 ? slack * anchor >> 1 : slack < 0 ? slack : 0;
    const int spread = anchor >= 0 ? 0 : slack < 0 ? -slack : slack;
    return first - rule.shift + below(choice, spread + 2 * rule.shift + 1);
  };
  const int height = rule.shortest + below(0, rule.tallest - rule.shortest + 1);
  const int width = (height * rule.w + rule.h - 1) / rule.h;
  return {place(1, rule.stored_h - height, rule.anchor_y),
          place(2, rule.stored_w - width, rule.anchor_x), height, width,
          random24(key, 4 * slot + 3) < rule.flip};
}

// The two stored pixels around the centre of output pixel `o`.
struct Blend {
  int first, second;
  int share, whole;  // the weight of the second, as a fraction
};

PYCNN_INLINE Blend blend_at(int o, int outputs, int origin, int extent) {
  const int twice = 2 * outputs, last = (extent - 1) * twice;
  int at = (2 * o + 1) * extent - outputs;  // in units of 1 / twice of a pixel
  at = at < 0 ? 0 : at > last ? last : at;
  const int first = origin + at / twice;
  return {first, first + (at % twice > 0), at % twice, twice};
}

// Output pixel (y, x) of a crop. `image` addresses one channel; beyond its edge all is zero.
template <class Real, class Source>
PYCNN_INLINE Real sample_crop(const CropRule& rule, const Crop& crop, const Source* image,
                              int channels, int y, int x) {
  const auto pixel = [&](int row, int col) {
    const bool inside =
        unsigned(row) < unsigned(rule.stored_h) && unsigned(col) < unsigned(rule.stored_w);
    return inside ? Real(image[(1LL * row * rule.stored_w + col) * channels]) : Real(0);
  };
  if (crop.mirrored) x = rule.w - 1 - x;
  if (crop.height == rule.h) return pixel(crop.top + y, crop.left + x);
  const Blend rows = blend_at(y, rule.h, crop.top, crop.height);
  const Blend cols = blend_at(x, rule.w, crop.left, crop.width);
  const auto mix = [](const Blend& blend, Real first, Real second) {
    return first + (second - first) * (Real(blend.share) / Real(blend.whole));
  };
  const auto along = [&](int row) {
    return mix(cols, pixel(row, cols.first), pixel(row, cols.second));
  };
  return mix(rows, along(rows.first), along(rows.second));
}

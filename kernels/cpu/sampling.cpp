// Augmented batches.
#include <numeric>

#include "fault.h"
#include "simd.h"

#include "../common/distortion.h"

namespace VARIANT {
namespace {

// One row of a crop. Unless it is scaled, most of that is a run of stored pixels.
template <class Source>
void cut_line(const CropRule& rule, const Crop& crop, const Source* image, Index channels, int row,
              Real* line) {
  if (crop.height != rule.h) {
    for (int column = 0; column < rule.w; ++column) {
      for (Index c = 0; c < channels; ++c)
        *line++ = sample_crop<Real>(rule, crop, image + c, channels, row, column);
    }
    return;
  }
  std::fill_n(line, rule.w * channels, Real(0));
  const Index top = crop.top + row, begin = std::max(0, -crop.left),
              end = std::min(rule.w, rule.stored_w - crop.left);
  if (top < 0 || top >= rule.stored_h || begin >= end) return;
  const Source* const from = image + (top * rule.stored_w + crop.left + begin) * channels;
  if (!crop.mirrored) {
    std::copy_n(from, (end - begin) * channels, line + begin * channels);
    return;
  }
  for (Index c = 0; c < channels; ++c) {
    for (Index i = 0; i < end - begin; ++i)
      line[(rule.w - 1 - begin - i) * channels + c] = from[i * channels + c];
  }
}

// Changes the colours of one crop, in place.
void recolour(const Distortion<Real>& distortion, Real* crop, Index pixels, int channels) {
  const Index stride = round_up(pixels, kLanes);
  Scratch scratch;
  Real* const planes = scratch.take<Real>(stride * channels);
  const auto vectors = [&](int c) { return reinterpret_cast<Vec*>(planes + c * stride); };

  double mean = 0;
  for (int c = 0; c < channels; ++c) {
    Real* const plane = planes + c * stride;
    for (Index i = 0; i < pixels; ++i) plane[i] = crop[i * channels + c];
    std::fill(plane + pixels, plane + stride, Real(0));
    for (Vec& each : std::span(vectors(c), stride / kLanes)) each = distortion.brighten(each);
    mean += std::reduce(plane, plane + pixels, 0.0, std::plus<double>()) *
            grey_weight<double>(c, channels) / pixels;
  }
  for (Vec& each : std::span(vectors(0), vectors(channels)))
    each = distortion.add_contrast(each, Real(mean));
  for (Index i = 0; channels == 3 && i < stride / kLanes; ++i)
    distortion.tint(vectors(0)[i], vectors(1)[i], vectors(2)[i]);
  for (int c = 0; c < channels; ++c) {
    for (Index i = 0; i < pixels; ++i) crop[i * channels + c] = planes[c * stride + i];
  }
}

template <class Source>
void rotate_line(const CropRule rule, const Crop crop, const Distortion<Real> distortion,
                 const Source* __restrict image, int channels, int row, Real* __restrict line) {
  for (int column = 0; column < rule.w; ++column, line += channels) {
    sample_rotated(rule, crop, distortion, image, channels, row, column,
                   [&](int c, Real value) { line[c] = value; });
  }
}

template <class Source>
void gather_batch(Share share, const Source* images, const Index* labels, const Index* indices,
                  const float* scale, const float* offset, const Key* key, Fault* fault, Real* x,
                  Index* y, Index count, Index batch, int channels, const CropRule rule,
                  const DistortionRule limits, bool recolours) {
  const Index line_size = 1LL * rule.w * channels;
  Scratch scratch;
  Real *const factors = scratch.take<Real>(line_size), *const shifts =
                                                           scratch.take<Real>(line_size);
  for (Index i = 0; i < line_size; ++i)
    factors[i] = scale[i % channels], shifts[i] = offset[i % channels];

  for (const Index slot : share.of(batch)) {
    const Index index = fault->in_range(indices[slot], count) ? indices[slot] : 0;
    const Source* image = images + index * rule.stored_h * rule.stored_w * channels;
    const Crop crop = choose_crop(rule, *key, slot);
    y[slot] = labels[index];
    const auto distortion =
        limits.angle || recolours ? Distortion<Real>(limits, *key, slot) : Distortion<Real>();
    const auto line = [&](int row) { return x + (slot * rule.h + row) * line_size; };
    const auto normalise = [&](Real* values) {
      for (Index i = 0; i < line_size; ++i) values[i] = values[i] * factors[i] + shifts[i];
    };
    for (int row = 0; row < rule.h; ++row) {
      if (limits.angle)
        rotate_line(rule, crop, distortion, image, channels, row, line(row));
      else
        cut_line(rule, crop, image, channels, row, line(row));
      if (!recolours) normalise(line(row));
    }
    if (!recolours) continue;
    recolour(distortion, line(0), 1LL * rule.h * rule.w, channels);
    for (int row = 0; row < rule.h; ++row) normalise(line(row));
  }
}

EXPORT_KERNELS(KERNEL_AS("gather_batch_uint8", gather_batch<uint8_t>),
               KERNEL_AS("gather_batch_float32", gather_batch<float>));

}  // namespace
}  // namespace VARIANT

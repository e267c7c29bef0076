// The kernels that use the random generator.
#include "fault.h"
#include "simd.h"

#include "../common/batch.h"

namespace VARIANT {
namespace {

struct Generator {
  Key seed, draws;
};

void draw(Share, Generator* generator, Key* key) {
  *key = draw_key(generator->seed, generator->draws++);
}

void drop_out(Share share, const Real* x, const Key* key_at, Real* y, Index size, int threshold,
              double scale) {
  const Key key = *key_at;
  for (const Index i : share.of(size)) y[i] = dropout(x[i], key, i, threshold, Real(scale));
}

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

template <class Source>
void gather_batch(Share share, const Source* images, const Index* labels, const Index* indices,
                  const float* scale, const float* offset, const Key* key, Fault* fault, Real* x,
                  Index* y, Index count, Index batch, int channels, const CropRule rule) {
  const Index line_size = 1LL * rule.w * channels;
  Scratch scratch;
  Real *const factors = scratch.take<Real>(line_size), *const shifts =
                                                           scratch.take<Real>(line_size);
  for (Index i = 0; i < line_size; ++i)
    factors[i] = scale[i % channels], shifts[i] = offset[i % channels];

  for (const Index slot : share.of(batch)) {
    const Index index = fault->admits(indices[slot], count) ? indices[slot] : 0;
    const Source* image = images + index * rule.stored_h * rule.stored_w * channels;
    const Crop crop = choose_crop(rule, *key, slot);
    y[slot] = labels[index];
    for (int row = 0; row < rule.h; ++row) {
      Real* const line = x + (slot * rule.h + row) * line_size;
      cut_line(rule, crop, image, channels, row, line);
      for (Index i = 0; i < line_size; ++i) line[i] = line[i] * factors[i] + shifts[i];
    }
  }
}

EXPORT_KERNELS(KERNEL(draw), KERNEL(drop_out),
               KERNEL_AS("gather_batch_uint8", gather_batch<uint8_t>),
               KERNEL_AS("gather_batch_float32", gather_batch<float>));

}  // namespace
}  // namespace VARIANT

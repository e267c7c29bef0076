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

template <class Source>
void gather_batch(Share share, const Source* images, const Index* labels, const Index* indices,
                  const float* scale, const float* offset, const Key* key, Fault* fault, Real* x,
                  Index* y, Index count, Index batch, int channels, const CropRule rule) {
  for (const Index slot : share.of(batch)) {
    const Index index = fault->admits(indices[slot], count) ? indices[slot] : 0;
    const Source* image = images + index * rule.stored_h * rule.stored_w * channels;
    const Crop crop = choose_crop(rule, *key, slot);
    y[slot] = labels[index];
    for (int row = 0; row < rule.h; ++row) {
      Real* const line = x + (slot * rule.h + row) * rule.w * channels;
      for (int c = 0; c < channels; ++c) {
        const Real factor = scale[c], shift = offset[c];
        for (int column = 0; column < rule.w; ++column) {
          line[column * channels + c] =
              sample_crop<Real>(rule, crop, image + c, channels, row, column) * factor + shift;
        }
      }
    }
  }
}

EXPORT_KERNELS(KERNEL(draw), KERNEL(drop_out),
               KERNEL_AS("gather_batch_uint8", gather_batch<uint8_t>),
               KERNEL_AS("gather_batch_float32", gather_batch<float>));

}  // namespace
}  // namespace VARIANT

// Local response norm, a few pixels at a time.
#include "maths.h"

#include "../common/normalisation.h"

namespace VARIANT {
namespace {

// A stage covers this many pixels before the next begins, since a shifted load of values that were
// only just stored has to wait for them.
constexpr Index kRunPixels = 16;

// A value for each channel of a run of pixels, with zeros around each pixel's.
struct Neighbourhood {
  Index size, stride;
  Real* values;

  Neighbourhood(Scratch& scratch, Index channels, Index size)
      : size(size), stride(round_up(channels + size, kLanes)) {
    const Index margin = round_up(size, kLanes), total = 2 * margin + kRunPixels * stride;
    values = std::fill_n(scratch.take<Real>(total), total, Real(0)) - total + margin;
  }

  Real* at(Index pixel, Index c) const { return values + pixel * stride + c; }

  Vec sum_from(Index pixel, Index c) const {
    Vec sum = load(at(pixel, c));
    for (Index i = 1; i < size; ++i) sum += load(at(pixel, c + i));
    return sum;
  }
};

// Calls each stage(lanes, pixel of the run, channel, element) in turn, over this thread's runs.
template <class... Stages>
PYCNN_INLINE void in_stages(Share share, Index pixels, Index channels, Stages... stages) {
  for (const Index run : share.of(ceil_div(pixels, kRunPixels))) {
    const auto loop = [&](auto stage) {
      for (Index i = 0, pixel = run * kRunPixels; i < kRunPixels && pixel < pixels; ++i, ++pixel) {
        for_lanes(channels,
                  [&](Lanes lanes, Index c) { stage(lanes, i, c, pixel * channels + c); });
      }
    };
    (loop(stages), ...);
  }
}

// For the stage that takes powers, which has time to spare for memory.
template <class... Arrays>
PYCNN_INLINE void prefetch_next_run(Index at, Index channels, const Arrays*... arrays) {
  (prefetch(arrays + at + kRunPixels * channels), ...);
}

PYCNN_INLINE auto squaring(const Stored* x, const Neighbourhood& squares) {
  return [=](Lanes lanes, Index i, Index c, Index at) {
    lanes.store(squares.at(i, c), lanes.load(x + at) * lanes.load(x + at));
  };
}

PYCNN_FLATTEN void local_response(Share share, const Stored* x, Stored* y, Index pixels,
                                  Index channels, const ResponseRule rule) {
  Scratch scratch;
  const Neighbourhood squares(scratch, channels, rule.size);
  in_stages(share, pixels, channels, squaring(x, squares),
            [&](Lanes lanes, Index i, Index c, Index at) {
              const Vec base = rule.base(squares.sum_from(i, c - rule.before()));
              prefetch_next_run(at, channels, x, y);
              lanes.store(y + at, lanes.load(x + at) * rule.damping(base));
            });
}

PYCNN_FLATTEN void local_response_grad(Share share, const Stored* dy, const Stored* x, Stored* dx,
                                       Index pixels, Index channels, const ResponseRule rule) {
  Scratch scratch;
  const Neighbourhood squares(scratch, channels, rule.size), feedback(scratch, channels, rule.size),
      own(scratch, channels, 0);
  const auto own_part = [&](Lanes lanes, Index i, Index c, Index at) {
    const Vec base = rule.base(squares.sum_from(i, c - rule.before())),
              damping = rule.damping(base);
    prefetch_next_run(at, channels, x, dy, dx);
    store(own.at(i, c), lanes.load(dy + at) * damping);
    lanes.store(feedback.at(i, c),
                rule.feedback(lanes.load(dy + at), lanes.load(x + at) * damping, base));
  };
  const auto neighbours_part = [&](Lanes lanes, Index i, Index c, Index at) {
    lanes.store(dx + at,
                load(own.at(i, c)) + lanes.load(x + at) * feedback.sum_from(i, c - rule.after()));
  };
  in_stages(share, pixels, channels, squaring(x, squares), own_part, neighbours_part);
}

EXPORT_KERNELS(KERNEL(local_response), KERNEL(local_response_grad));

}  // namespace
}  // namespace VARIANT

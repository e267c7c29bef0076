// Batch norm. The statistics and the gradient take a run of pixels that fits in cache, and sweep it
// once for each vector of channels, with that vector's coefficients in registers.
#include "bands.h"
#include "epilogue.h"
#include "statistics.h"

namespace VARIANT {
namespace {

constexpr Index kRunPixels = 64;

// A sweep skips through memory, which hides it from the processor's own prefetching.
PYCNN_INLINE Vec load_ahead(Lanes lanes, const Real* at, Index channels) {
  prefetch(at + kRunPixels * channels);
  return lanes.load(at);
}

// Calls visit(first, count) for this thread's runs.
template <class Visit>
PYCNN_INLINE void for_each_run(Share share, Index pixels, Index run, Visit visit) {
  const Index end = share.end(pixels);
  for (Index first = share.begin(pixels); first < end; first += run)
    visit(first, std::min(run, end - first));
}

PYCNN_FLATTEN void partial_moments(Share share, const Real* x, Index pixels, Index channels,
                                   Real* partials) {
  const auto mine = RunningMoments::of_thread(partials, channels, share.thread);
  mine.clear();
  for_each_run(share, pixels, kRunPixels, [&](Index first, Index count) {
    for_lanes(channels, [&](Lanes lanes, Index c) {
      mine.add(lanes, c, [&](auto take) {
        for (Index i = first; i < first + count; ++i)
          take(load_ahead(lanes, x + i * channels + c, channels));
      });
    });
  });
}

void merge_moments(Share, Real* partials, Index threads, Index channels, Real* mean, Real* var) {
  for_lanes(channels, [&](Lanes lanes, Index c) {
    Moments<Vec> all{Vec(0), Vec(0), Vec(0)};
    for (Index t = 0; t < threads; ++t)
      all = all.merged(RunningMoments::of_thread(partials, channels, t).get(lanes, c));
    lanes.store(mean + c, all.mean);
    lanes.store(var + c, all.variance());
  });
}

void track_moments(Share, const Real* mean, const Real* var, Real* running_mean, Real* running_var,
                   Index pixels, Index channels, double momentum) {
  for (Index c = 0; c < channels; ++c)
    track_statistics<Real>(running_mean[c], running_var[c], mean[c], var[c], pixels, momentum);
}

struct Statistics {
  const Real *mean, *var, *gamma;
  double eps;

  Vec inverse(Lanes lanes, Index c) const {
    return inverse_deviation(lanes.load(var + c), Vec(eps));
  }
};

// Straight through memory, as this pass has nothing to sum. Of the epilogue it takes the pool and
// the activation.
template <Activation activation>
PYCNN_FLATTEN void normalise_lines(Share share, const Images x, const Real* mean, const Real* scale,
                                   const Real* beta, const Real* residual, const Epilogue out) {
  const Index channels = x.channels, side = out.mask ? 2 : 1;
  const Index height = x.height / side, width = x.width / side, line_size = x.width * channels;
  for (const Index line : share.of(x.count * height)) {
    const Index top = (out.mask ? line / height * x.height + line % height * 2 : line) * line_size;
    for (Index column = 0; column < width; ++column) {
      for_lanes(channels, [&](Lanes lanes, Index c) {
        const auto value = [&](int tap) {
          const Index from = top + tap / 2 * line_size + (column * side + tap % 2) * channels + c;
          const Vec normal = batch_norm(lanes.load(x.data + from), lanes.load(mean + c),
                                        lanes.load(scale + c), lanes.load(beta + c));
          return residual ? normal + lanes.load(residual + from) : normal;
        };
        const Index at = (line * width + column) * channels + c;
        if (out.mask)
          out.store_pooled<activation>(lanes, at, value);
        else
          lanes.store(out.y + at, activate(activation, value(0)));
      });
    }
  }
}

void normalise(Share share, const Images x, const Statistics statistics, const Real* beta,
               const Real* residual, Epilogue out) {
  Scratch scratch;
  Real* scale = scratch.take<Real>(x.channels);
  for_lanes(x.channels, [&](Lanes lanes, Index c) {
    lanes.store(scale + c, lanes.load(statistics.gamma + c) * statistics.inverse(lanes, c));
  });
  out.with_activation([&](auto activation) {
    normalise_lines<activation()>(share, x, statistics.mean, scale, beta, residual, out);
  });
}

// Calls visit(first, count, dense gradient of those pixels) for this thread's runs.
template <class Visit>
PYCNN_INLINE void for_each_gradient_run(Share share, const Images& dy, Visit visit) {
  Scratch scratch;
  const Index lines = std::max<Index>(1, kRunPixels / dy.width), line_size = dy.width * dy.channels;
  Real* spread = dy.mask ? scratch.take<Real>(lines * line_size) : nullptr;
  for_each_run(share, dy.count * dy.height, lines, [&](Index first, Index count) {
    for (Index i = 0; spread && i < count; ++i)
      dy.copy_row((first + i) / dy.height, (first + i) % dy.height, 0, dy.width,
                  spread + i * line_size, dy.channels);
    visit(first * dy.width, count * dy.width, spread ? spread : dy.data + first * line_size);
  });
}

// Leaves [thread][dgamma, dbeta][channel] in `partials`.
PYCNN_FLATTEN void batch_norm_sums(Share share, const Images dy, const Real* x,
                                   const Statistics statistics, Real* partials) {
  const Index channels = dy.channels;
  Scratch scratch;
  double* totals = scratch.take<double>(2 * channels);  // a million runs would swamp a float
  std::fill_n(totals, 2 * channels, 0.0);
  for_each_gradient_run(share, dy, [&](Index first, Index count, const Real* gradient) {
    for_lanes(channels, [&](Lanes lanes, Index c) {
      const Vec mean = lanes.load(statistics.mean + c);
      Vec products(0), sum(0);
      for (Index i = 0; i < count; ++i) {
        const Vec value = load_ahead(lanes, gradient + i * channels + c, channels);
        products += value * (load_ahead(lanes, x + (first + i) * channels + c, channels) - mean);
        sum += value;
      }
      for (int lane = 0; lane < lanes.count; ++lane) {
        totals[c + lane] += products.lanes[lane];
        totals[channels + c + lane] += sum.lanes[lane];
      }
    });
  });
  Real* mine = partials + share.thread * 2 * channels;
  for_lanes(channels, [&](Lanes lanes, Index c) {
    lanes.store(mine + c, lanes.load(totals + c) * statistics.inverse(lanes, c));
    lanes.store(mine + channels + c, lanes.load(totals + channels + c));
  });
}

PYCNN_FLATTEN void batch_norm_backward(Share share, const Images dy, const Real* x,
                                       const Statistics statistics, const Real* partials,
                                       bool frozen, Real* dx, Real* dgamma, Real* dbeta) {
  const Index channels = dy.channels;
  Scratch scratch;
  auto* slopes = scratch.take<BatchNormSlope<Vec>>(ceil_div(channels, kLanes));
  for_lanes(channels, [&](Lanes lanes, Index c) {
    Vec products(0), sum(0);
    for (Index t = 0; t < share.threads; ++t) {
      products += lanes.load(partials + 2 * t * channels + c);
      sum += lanes.load(partials + (2 * t + 1) * channels + c);
    }
    if (share.thread == 0) lanes.store(dgamma + c, products), lanes.store(dbeta + c, sum);
    slopes[c / kLanes] = {lanes.load(statistics.mean + c),
                          statistics.inverse(lanes, c),
                          lanes.load(statistics.gamma + c),
                          products,
                          sum,
                          Vec(dy.count * dy.height * dy.width),
                          frozen};
  });
  for_each_gradient_run(share, dy, [&](Index first, Index count, const Real* gradient) {
    for_lanes(channels, [&](Lanes lanes, Index c) {
      const auto slope = slopes[c / kLanes];
      for (Index i = 0; i < count; ++i) {
        const Index at = (first + i) * channels + c;
        prefetch(dx + at + kRunPixels * channels);
        lanes.store(dx + at, slope.dx(load_ahead(lanes, gradient + i * channels + c, channels),
                                      load_ahead(lanes, x + at, channels)));
      }
    });
  });
}

EXPORT_KERNELS(KERNEL(partial_moments), KERNEL(merge_moments), KERNEL(track_moments),
               KERNEL(normalise), KERNEL(batch_norm_sums), KERNEL(batch_norm_backward));

}  // namespace
}  // namespace VARIANT

// Batch norm: its statistics, its forward pass and its gradient.
#include <numeric>

#include "bands.h"
#include "epilogue.h"
#include "statistics.h"

namespace VARIANT {
namespace {

constexpr Index kRunPixels = 64;

// For streams that skip about or pause, which hides them from the processor's own prefetching.
PYCNN_INLINE Vec load_ahead(Lanes lanes, const Stored* at, Index ahead = kLookahead) {
  prefetch(at + ahead);
  return lanes.load(at);
}

// A few pixels laid end to end. With each channel's coefficients repeated to this length, images
// are one stream of whole vectors, however few their channels.
struct Cycle {
  Index channels, length;

  explicit Cycle(Index channels) : channels(channels), length(channels) {
    if (channels < 8 * kLanes) length = round_up(8 * kLanes, std::lcm<Index>(channels, kLanes));
  }

  // The table of value(lanes, channel).
  template <class Value>
  Real* repeated(Scratch& scratch, Value value) const {
    Real* const table = scratch.take<Real>(length);
    for_lanes(channels, [&](Lanes lanes, Index c) { lanes.store(table + c, value(lanes, c)); });
    for (Index done = channels; done < length; done *= 2)
      std::copy_n(table, std::min(done, length - done), table + done);
    return table;
  }

  Real* repeated(Scratch& scratch, const Real* values) const {
    return repeated(scratch, [=](Lanes lanes, Index c) { return lanes.load(values + c); });
  }

  // Calls visit(lanes, element, place in a table) over some pixels.
  template <class Visit>
  PYCNN_INLINE void for_each(Index first, Index count, Visit visit) const {
    for (Index at = first * channels, end = at + count * channels; at < end; at += length)
      for_lanes(std::min(length, end - at), [&](Lanes lanes, Index k) { visit(lanes, at + k, k); });
  }
};

// Calls visit(first, count) for this thread's runs.
template <class Visit>
PYCNN_INLINE void for_each_run(Share share, Index pixels, Index run, Visit visit) {
  const Index end = share.end(pixels);
  for (Index first = share.begin(pixels); first < end; first += run)
    visit(first, std::min(run, end - first));
}

// A run of pixels is read once for each vector of channels, whose sums stay in registers.
PYCNN_FLATTEN void partial_moments(Share share, const Stored* x, Index pixels, Index channels,
                                   Real* partials) {
  const auto mine = RunningMoments::of_thread(partials, channels, share.thread);
  mine.clear();
  for_each_run(share, pixels, kRunPixels, [&](Index first, Index count) {
    for_lanes(channels, [&](Lanes lanes, Index c) {
      mine.add(lanes, c, [&](auto take) {
        for (Index i = first; i < first + count; ++i)
          take(load_ahead(lanes, x + i * channels + c, kRunPixels * channels));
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

struct Normaliser {
  const Stored *x, *residual;
  const Real *mean, *scale, *beta;  // tables of a Cycle

  PYCNN_INLINE Vec operator()(Lanes lanes, Index at, Index k) const {
    const Vec normal = batch_norm(lanes.load(x + at), lanes.load(mean + k), lanes.load(scale + k),
                                  lanes.load(beta + k));
    return residual ? normal + lanes.load(residual + at) : normal;
  }
};

template <Activation activation>
PYCNN_FLATTEN void normalise_pixels(Share share, const Images x, const Cycle cycle,
                                    const Normaliser normal, Stored* y) {
  const Index pixels = x.count * x.height * x.width, first = share.begin(pixels);
  cycle.for_each(first, share.end(pixels) - first, [&](Lanes lanes, Index at, Index k) {
    lanes.store(y + at, activate(activation, normal(lanes, at, k)));
  });
}

template <Activation activation>
PYCNN_FLATTEN void normalise_and_pool(Share share, const Images x, const Normaliser normal,
                                      const Epilogue out) {
  const Index height = x.height / 2, width = x.width / 2, line_size = x.width * x.channels;
  for (const Index line : share.of(x.count * height)) {
    const Index top = (line / height * x.height + line % height * 2) * line_size;
    for (Index column = 0; column < width; ++column) {
      const Index corner = top + 2 * column * x.channels;
      for_lanes(x.channels, [&](Lanes lanes, Index c) {
        out.store_pooled<activation>(lanes, (line * width + column) * x.channels + c, [&](int tap) {
          return normal(lanes, corner + tap / 2 * line_size + tap % 2 * x.channels + c, c);
        });
      });
    }
  }
}

// Of the epilogue, it takes the pool and the activation.
void normalise(Share share, const Images x, const Statistics statistics, const Real* beta,
               const Stored* residual, Epilogue out) {
  Scratch scratch;
  const Cycle cycle(x.channels);
  const Real* scale = cycle.repeated(scratch, [&](Lanes lanes, Index c) {
    return lanes.load(statistics.gamma + c) * statistics.inverse(lanes, c);
  });
  const Normaliser normal{x.data, residual, cycle.repeated(scratch, statistics.mean), scale,
                          cycle.repeated(scratch, beta)};
  out.with_activation([&](auto activation) {
    if (out.mask)
      normalise_and_pool<activation()>(share, x, normal, out);
    else
      normalise_pixels<activation()>(share, x, cycle, normal, out.y);
  });
}

// Calls visit(first, count, dense gradient of those pixels) for this thread's runs, each of about
// kRunPixels cycles, or fewer if it has to be unpooled first.
template <class Visit>
PYCNN_INLINE void for_each_gradient_run(Share share, const Images& dy, const Cycle& cycle,
                                        Visit visit) {
  Scratch scratch;
  const Index line_size = dy.width * dy.channels;
  const Index lines = ceil_div(dy.mask ? 2 * kLookahead : kRunPixels * cycle.length, line_size);
  Stored* unpooled = dy.mask ? scratch.take<Stored>(lines * line_size) : nullptr;
  for_each_run(share, dy.count * dy.height, lines, [&](Index first, Index count) {
    for (Index i = 0; unpooled && i < count; ++i)
      dy.copy_row((first + i) / dy.height, (first + i) % dy.height, 0, dy.width,
                  unpooled + i * line_size, dy.channels);
    visit(first * dy.width, count * dy.width, unpooled ? unpooled : dy.data + first * line_size);
  });
}

// Leaves [thread][dgamma, dbeta][channel] in `partials`.
PYCNN_FLATTEN void batch_norm_sums(Share share, const Images dy, const Stored* x,
                                   const Statistics statistics, Real* partials) {
  const Index channels = dy.channels;
  Scratch scratch;
  const Cycle cycle(channels);
  const Real* const mean = cycle.repeated(scratch, statistics.mean);
  Real *const products = scratch.take<Real>(2 * cycle.length), *const sums =
                                                                   products + cycle.length;
  double* const totals = scratch.take<double>(2 * cycle.length);  // many runs would swamp a float
  std::fill_n(products, 2 * cycle.length, Real(0));
  std::fill_n(totals, 2 * cycle.length, 0.0);

  Index pending = 0;
  const auto carry = [&] {
    for (Index k = 0; k < 2 * cycle.length; ++k) totals[k] += std::exchange(products[k], Real(0));
    pending = 0;
  };
  for_each_gradient_run(share, dy, cycle, [&](Index first, Index count, const Stored* gradient) {
    const Stored* const values = x + first * channels;
    const auto add = [&](auto cycles, Lanes lanes, Index at, Index k) {
      Vec product = lanes.load(products + k), sum = lanes.load(sums + k);
      const Vec centre = lanes.load(mean + k);
      unroll<cycles()>([&](auto n) {
        const Vec value = lanes.load(gradient + at + n * cycle.length);
        product += value * (load_ahead(lanes, values + at + n * cycle.length) - centre);
        sum += value;
      });
      lanes.store(products + k, product), lanes.store(sums + k, sum);
    };
    // Several cycles at a time, or moving the sums would take longer than reading the images.
    constexpr std::integral_constant<int, 4> kTogether;
    const Index step = kTogether * cycle.length / channels, whole = count / step * step;
    for (Index pixel = 0; pixel < whole; pixel += step)
      for_lanes(cycle.length,
                [&](Lanes lanes, Index k) { add(kTogether, lanes, pixel * channels + k, k); });
    cycle.for_each(whole, count - whole, [&](Lanes lanes, Index at, Index k) {
      add(std::integral_constant<int, 1>{}, lanes, at, k);
    });
    if ((pending += count * channels) >= kRunPixels * cycle.length) carry();
  });
  carry();

  for (Index k = cycle.length - 1; k >= channels; --k) {
    totals[k - channels] += totals[k];
    totals[cycle.length + k - channels] += totals[cycle.length + k];
  }
  Real* mine = partials + share.thread * 2 * channels;
  for_lanes(channels, [&](Lanes lanes, Index c) {
    lanes.store(mine + c, lanes.load(totals + c) * statistics.inverse(lanes, c));
    lanes.store(mine + channels + c, lanes.load(totals + cycle.length + c));
  });
}

PYCNN_FLATTEN void batch_norm_backward(Share share, const Images dy, const Stored* x,
                                       const Statistics statistics, const Real* partials,
                                       bool frozen, Stored* dx, Real* dgamma, Real* dbeta) {
  const Index channels = dy.channels;
  Scratch scratch;
  const Cycle cycle(channels);
  const auto total_of = [&](Index which) {
    return cycle.repeated(scratch, [&](Lanes lanes, Index c) {
      Vec total(0);
      for (Index t = 0; t < share.threads; ++t)
        total += lanes.load(partials + (2 * t + which) * channels + c);
      return total;
    });
  };
  const Real *products = total_of(0), *sums = total_of(1);
  if (share.thread == 0)
    std::copy_n(products, channels, dgamma), std::copy_n(sums, channels, dbeta);

  const Real *mean = cycle.repeated(scratch, statistics.mean),
             *gamma = cycle.repeated(scratch, statistics.gamma);
  const Real* inverse =
      cycle.repeated(scratch, [&](Lanes lanes, Index c) { return statistics.inverse(lanes, c); });
  auto* const backward = scratch.take<BatchNormBackward<Vec>>(ceil_div(cycle.length, kLanes));
  for_lanes(cycle.length, [&](Lanes lanes, Index k) {
    backward[k / kLanes] = {lanes.load(mean + k),
                            lanes.load(inverse + k),
                            lanes.load(gamma + k),
                            lanes.load(products + k),
                            lanes.load(sums + k),
                            Vec(dy.count * dy.height * dy.width),
                            frozen};
  });
  for_each_gradient_run(share, dy, cycle, [&](Index first, Index count, const Stored* gradient) {
    cycle.for_each(first, count, [&](Lanes lanes, Index at, Index k) {
      lanes.store(dx + at,
                  backward[size_t(k) / kLanes].dx(lanes.load(gradient + (at - first * channels)),
                                                  load_ahead(lanes, x + at)));
    });
  });
}

EXPORT_KERNELS(KERNEL(partial_moments), KERNEL(merge_moments), KERNEL(track_moments),
               KERNEL(normalise), KERNEL(batch_norm_sums), KERNEL(batch_norm_backward));

}  // namespace
}  // namespace VARIANT

// Batch norm: its statistics, its forward pass and its gradient.
#include <numeric>

#include "activation.h"
#include "bands.h"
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
                   Index* batches, Index pixels, Index channels, double momentum) {
  if (batches) ++*batches;
  if (!running_mean) return;
  for (Index c = 0; c < channels; ++c)
    track_statistics<Real>(running_mean[c], running_var[c], mean[c], var[c], pixels, momentum);
}

// Tables of a Cycle.
struct Normaliser {
  const Real *mean, *scale, *beta;

  Normaliser(Scratch& scratch, const Cycle& cycle, const Statistics& statistics)
      : mean(cycle.repeated(scratch, statistics.mean)), scale(mean), beta(mean) {
    if (!statistics.beta) return;  // then only the mean is of use
    scale =
        cycle.repeated(scratch, [&](Lanes lanes, Index c) { return statistics.scale(lanes, c); });
    beta = cycle.repeated(scratch, statistics.beta);
  }

  PYCNN_INLINE Vec operator()(Lanes lanes, Vec x, Index k) const {
    return batch_norm(x, lanes.load(mean + k), lanes.load(scale + k), lanes.load(beta + k));
  }
};

// With a pool, this is the work of max_pool in pooling.cpp.
PYCNN_FLATTEN void normalise(Share share, const Stored* x, Index pixels, Index channels,
                             const Statistics statistics, const Activation activation, Stored* y) {
  Scratch scratch;
  const Cycle cycle(channels);
  const Normaliser normal(scratch, cycle, statistics);
  if (activation.form == Form::interpreted) {
    const Index run = std::max<Index>(1, kBlock / cycle.length) * cycle.length / channels;
    Real* const values = scratch.take<Real>(run * channels);
    return for_each_run(share, pixels, run, [&](Index first, Index count) {
      cycle.for_each(first, count, [=](Lanes lanes, Index at, Index k) {
        prefetch(y + at);
        lanes.store(values + (at - first * channels), normal(lanes, load_ahead(lanes, x + at), k));
      });
      activation.interpret(y, first * channels, count * channels, values);
    });
  }
  const Index first = share.begin(pixels);
  activation.store<false>(y, [&](auto put) {
    cycle.for_each(first, share.end(pixels) - first, [=](Lanes lanes, Index at, Index k) {
      put(lanes, at, normal(lanes, lanes.load(x + at), k), Vec(0));
    });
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

// Leaves each thread's RunningSums in `partials`. With dx, it first stores the activation's
// gradient there, and sums that.
PYCNN_FLATTEN void batch_norm_sums(Share share, const Images dy, const Stored* x,
                                   const Statistics statistics, const Activation activation,
                                   Stored* dx, Real* partials) {
  const Index channels = dy.channels;
  Scratch scratch;
  const Cycle cycle(channels);
  const Normaliser normal(scratch, cycle, statistics);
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
    if (dx) {
      activation.store<true>(dx, [&](auto put) {
        cycle.for_each(first, count, [=](Lanes lanes, Index at, Index k) {
          put(lanes, at, load_ahead(lanes, dy.data + at),
              normal(lanes, load_ahead(lanes, x + at), k));
        });
      });
      gradient = dx + first * channels;
    }
    const auto add = [&](auto cycles, Lanes lanes, Index at, Index k) {
      Vec product = lanes.load(products + k), sum = lanes.load(sums + k);
      const Vec centre = lanes.load(normal.mean + k);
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
  const auto mine = RunningSums::of_thread(partials, channels, share.thread);
  mine.clear();
  for_lanes(channels, [&](Lanes lanes, Index c) {
    mine.add(lanes, c, {lanes.load(totals + cycle.length + c), lanes.load(totals + c)});
  });
}

void merge_sums(Share, Real* partials, Index threads, Index channels, const Statistics statistics,
                Real* dgamma, Real* dbeta) {
  for_lanes(channels, [&](Lanes lanes, Index c) {
    GradientSums<Vec> all{Vec(0), Vec(0)};
    for (Index t = 0; t < threads; ++t)
      all = all + RunningSums::of_thread(partials, channels, t).get(lanes, c);
    lanes.store(dgamma + c, all.dy_centred * statistics.inverse(lanes, c));
    lanes.store(dbeta + c, all.dy);
  });
}

PYCNN_FLATTEN void batch_norm_backward(Share share, const Images dy, const Stored* x,
                                       const Statistics statistics, const Real* dgamma,
                                       const Real* dbeta, bool frozen, Stored* dx) {
  const Index channels = dy.channels;
  Scratch scratch;
  const Cycle cycle(channels);
  const Real *products = cycle.repeated(scratch, dgamma), *sums = cycle.repeated(scratch, dbeta);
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
               KERNEL(normalise), KERNEL(batch_norm_sums), KERNEL(merge_sums),
               KERNEL(batch_norm_backward));

}  // namespace
}  // namespace VARIANT

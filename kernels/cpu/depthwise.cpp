// Depthwise convolution and its gradients.
#include "depthwise.h"

namespace VARIANT {
namespace {

// A block of runs is worked through so many channels at a time, within the first-level cache.
constexpr Index kTileWidth = 4 * kLanes, kStoredWidth = 16 * kLanes;

// Most epilogues only add a bias and clamp. That is done in registers, as a pass over a tile would
// take as long as the products.
struct Clamping {
  Stored* y;  // null if the sums go to a tile
  const Real* bias;
  Clamp clamp;

  explicit Clamping(const Epilogue& e)
      : y(e.activation.only_clamps() && !e.activation.x[0] ? e.y : nullptr),
        bias(e.bias),
        clamp(e.activation) {}

  PYCNN_INLINE void load_bias(Index channel, Index count, Channels& to) const {
    const auto part = [&](Index first) {
      return y && bias && first < count ? Lanes(count - first).load(bias + channel + first)
                                        : Vec(0);
    };
    if constexpr (kNarrow) {
      to[0] = shuffle<[](int i) { return 2 * i; }>(part(0), part(kLanes)).lanes;
      to[kDepth - 1] = shuffle<[](int i) { return 2 * i + 1; }>(part(0), part(kLanes)).lanes;
    } else {
      to[0] = part(0).lanes;
    }
  }

  PYCNN_INLINE Vec factors(const Channels& sums) const {
#ifdef STORED
    constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto both =
        _mm512_cvtne2ps_pbh(clamp.forward(sums[1]).lanes, clamp.forward(sums[0]).lanes);
    return Native(_mm512_permutexvar_epi16(__m512i(kLane | (kLane + kLanes) << 16), __m512i(both)));
#else
    return clamp.forward(sums[0]);
#endif
  }
};

// All that is the same for the runs of one phase.
struct Convolution {
  // Stores a run's outputs. In a tile, it also spoils the rows after theirs.
  void (*kernel)(const Convolution&, const Run&, Index channel, Index columns, Real* tile);
  const Stored *x, *weights;
  Index across;
  Steps steps;
  Layout layout;
  Clamping clamping;
};

template <class Slide>
PYCNN_FLATTEN PYCNN_NOINLINE void convolve(const Convolution& conv, const Run& run, Index channel,
                                           Index columns, Real* tile) {
  const Steps& steps = conv.steps;
  const Index tap_size = round_up(steps.pixel, kLanes);
  for_factors(columns, [&](Index j, Index count) PYCNN_ALWAYS_INLINE {
    Channels sums[Slide::kOutputs], filter[Slide::kTaps];
    conv.clamping.load_bias(channel + j, count, sums[0]);
    unroll<Slide::kOutputs * kDepth>(
        [&](auto n) PYCNN_ALWAYS_INLINE { sums[n / kDepth][n % kDepth] = sums[0][n % kDepth]; });

    const Stored* weight = conv.weights + run.top * conv.across * tap_size + channel + j;
    const Stored* row = conv.x + (run.corner + run.top * steps.down + channel + j);
    for (Index r = run.top; r < run.bottom; ++r, row += steps.down) {
      for (Index s = 0; s < conv.across; s += Slide::kTaps) {
        unroll<Slide::kTaps>([&](auto tap) PYCNN_ALWAYS_INLINE {
          split(load_factors(weight, count), filter[tap]);
          weight += tap_size;
        });
        const auto add = [&](int i, int tap, int half, Native input)
                             PYCNN_ALWAYS_INLINE { sums[i][half] += filter[tap][half] * input; };
        const Index skipped = s * steps.gap;
        const Stored* const wanted = Slide::wanted(conv.x, steps, run, r, channel + j);
        Slide::for_each_column(steps, row + skipped * steps.pixel, run.column + skipped,
                               [&](auto n, const Stored* from, bool inside) PYCNN_ALWAYS_INLINE {
                                 if (inside) [[likely]]
                                   Slide::template use<n>(from, count, wanted, add);
                               });
      }
    }

    if (const Clamping clamping = conv.clamping; clamping.y) {
      const Index outputs = run.count, next = conv.layout.column,
                  ahead = steps.rows_ahead * conv.layout.row;
      Stored* to = clamping.y + run.place + channel + j;
      unroll<Slide::kOutputs>([&](auto i) PYCNN_ALWAYS_INLINE {
        if (i < outputs) prefetch(to + ahead), store_factors(to, clamping.factors(sums[i]), count);
        to += next;
      });
      return;
    }
    unroll<Slide::kOutputs * kDepth>([&](auto n) PYCNN_ALWAYS_INLINE {
      store(tile + n / kDepth * kTileWidth + j + n % kDepth * kLanes,
            in_order<n % kDepth>(sums[n / kDepth]));
    });
  });
}

// y = epilogue(x convolved with each phase's weights). The epilogue may not pool.
void depthwise(Share share, Images x, Window window, std::span<const Phase> phases,
               Epilogue epilogue, Layout layout) {
  const Clamping clamping(epilogue);
  Scratch scratch;
  Real* const tile = scratch.take<Real>(kBlockRuns * kMaxRun * kTileWidth);
  Convolution* const convs = scratch.take<Convolution>(phases.size());
  for (size_t at = 0; at < phases.size(); ++at) {
    const Steps steps(x, window, phases[at]);
    with_slide(steps, phases[at], [&]<class Slide>(Slide) {
      convs[at] = {convolve<Slide>, x.data,  phases[at].weights, phases[at].cols.count, steps,
                   layout,          clamping};
    });
  }
  epilogue.begin(share);
  const bool is_finished = clamping.y && !epilogue.key && !epilogue.moments && !epilogue.sums;
  const Index width = clamping.y ? kStoredWidth : kTileWidth;
  // The epilogue's memory is fetched in the order of its addresses, as fast as results are made.
  Index fetched = -1;

  for_each_block(share, x, window, phases, layout, [&](std::span<const Run> runs) {
    if (fetched < 0) fetched = runs[0].place + convs[0].steps.rows_ahead * layout.row;
    Index places[kBlockRuns * kMaxRun], count = 0;
    for (const Run& run : is_finished ? runs.first(0) : runs)
      for (Index i = 0; i < run.count; ++i) places[count++] = run.place + i * layout.column;
    for (Index c = 0; c < x.channels; c += width) {
      const Index columns = std::min(width, x.channels - c);
      Real* rows = tile;
      for (const Run& run : runs) {
        const Convolution& conv = convs[run.phase];
        conv.kernel(conv, run, c, columns, rows);
        rows += run.count * kTileWidth;
        if (clamping.y && !epilogue.sums) continue;
        epilogue.fetch(fetched, run.count * columns);
        fetched += run.count * columns;
      }
      if (!is_finished)
        epilogue.finish({clamping.y ? nullptr : tile, width, places, count, 0, c, columns});
    }
  });
}

// Rows of narrow filters are taken several at a time, so that they share each load of dy.
template <class Slide>
constexpr int kRowsTogether = Slide::kTaps <= 3 ? 3 : 1;

// Adds the runs' part to the gradient of some rows of Slide::kTaps weights, from tap (r, s) on.
template <class Slide>
PYCNN_FLATTEN PYCNN_NOINLINE void correlate(const Stored* x, const Stored* dy, const Window& window,
                                            const Steps& steps, std::span<const Run> runs,
                                            Index channel, Index columns, Index r, Index s,
                                            Real* dw) {
  constexpr int kTaps = Slide::kTaps, kRows = kRowsTogether<Slide>;
  const Index skipped = s * steps.gap,
              dy_ahead = r || s ? 0 : steps.rows_ahead * window.cols.out * steps.pixel;
  for_factors(columns, [&](Index j, Index count) PYCNN_ALWAYS_INLINE {
    Channels sums[kRows * kTaps];
    unroll<kRows * kTaps>([&](auto n) PYCNN_ALWAYS_INLINE { split(Vec(0), sums[n]); });

    const auto add = [&]<class Part>(Part, const Run& run, Index first) PYCNN_ALWAYS_INLINE {
      const Index column = skipped + first * steps.stride, down = steps.down;
      bool has_row[kRows];
      const Stored* wanted[kRows];
      UNROLLED for (int row = 0; row < kRows; ++row) {
        has_row[row] = run.top <= r + row && r + row < run.bottom;
        wanted[row] = Slide::wanted(x, steps, run, r + row, channel + j);
      }
      const Stored* gradient = dy + run.place + first * steps.pixel + channel + j;
      const Stored* const next_gradients =
          dy + run.place + dy_ahead + (channel + j) * Slide::kOutputs;
      Channels gradients[Part::kOutputs];
      const Index corner = run.corner + r * down + column * steps.pixel + channel + j;
      Part::for_each_column(
          steps, x + corner, run.column + column,
          [&](auto n, const Stored* from, bool inside) PYCNN_ALWAYS_INLINE {
            if constexpr (constexpr int i = Part::reader(n, 0); i >= 0) {
              split(load_factors(gradient, count), gradients[i]);
              prefetch(next_gradients + (first + i) * kFactors);
              gradient += steps.pixel;
            }
            unroll<kRows>([&](auto row) PYCNN_ALWAYS_INLINE {
              if (!inside || !has_row[row]) [[unlikely]]
                return;
              Part::template use<decltype(n)::value>(
                  from + row * down, count, wanted[row],
                  [&](int i, int tap, int half, Native input) PYCNN_ALWAYS_INLINE {
                    sums[row * kTaps + tap][half] += gradients[i][half] * input;
                  });
            });
          });
    };
    for (const Run& run : runs) {
      if (run.count == Slide::kOutputs)
        add(Slide{}, run, 0);
      else
        for (Index i = 0; i < run.count; ++i) add(typename Slide::Single{}, run, i);
    }

    unroll<kRows * kTaps * kDepth>([&](auto n) PYCNN_ALWAYS_INLINE {
      constexpr int kSum = n / kDepth, kFirst = n % kDepth * kLanes;
      const Index tap = (r + kSum / kTaps) * window.cols.taps + s + kSum % kTaps;
      if (tap >= window.taps() || kFirst >= count) return;
      Real* const total = dw + tap * round_up(steps.pixel, kLanes) + channel + j + kFirst;
      store(total, load(total) + in_order<n % kDepth>(sums[kSum]));
    });
  });
}

// Each thread leaves its own [tap][channel], in whole vectors, in `partials`.
void depthwise_wgrad(Share share, Images x, Window window, const Stored* dy, Real* partials) {
  constexpr Index kBlocksTogether = 32;  // summing in levels keeps the rounding error small
  const Index tap_size = round_up(x.channels, kLanes), size = window.taps() * tap_size;
  const Index height = window.rows.out, width = window.cols.out;
  Scratch scratch;
  Real *const recent = scratch.take<Real>(size), *const total = partials + share.thread * size;
  std::fill_n(recent, size, Real(0));
  std::fill_n(total, size, Real(0));
  const auto carry = [&] {
    for (Index i = 0; i < size; ++i) total[i] += std::exchange(recent[i], Real(0));
  };

  const Phase whole{nullptr, {window.rows.taps}, {window.cols.taps}, height, width, 0};
  const Layout layout{height * width * x.channels, width * x.channels, x.channels};
  const Steps steps(x, window, whole);
  decltype(&correlate<Slide<1, 1, kMaxRun>>) kernel = nullptr;
  Index rows = 0, taps = 0, blocks = 0;
  with_slide(steps, whole, [&]<class Slide>(Slide) {
    kernel = correlate<Slide>, rows = kRowsTogether<Slide>, taps = Slide::kTaps;
  });
  for_each_block(share, x, window, {&whole, 1}, layout, [&](std::span<const Run> runs) {
    for (Index c = 0; c < x.channels; c += kTileWidth) {
      for (Index r = 0; r < window.rows.taps; r += rows) {
        for (Index s = 0; s < window.cols.taps; s += taps) {
          kernel(x.data, dy, window, steps, runs, c, std::min(kTileWidth, x.channels - c), r, s,
                 recent);
        }
      }
    }
    if (++blocks % kBlocksTogether == 0) carry();
  });
  carry();
}

// Copies filters into [tap][channel], with room for whole vectors.
void pack_depthwise(Share share, const Stored* weights, Stored* packed, Index channels, Index rows,
                    Index columns, Index channel_stride, Index row_stride, Index column_stride) {
  const Index tap_size = round_up(channels, kLanes);
  for (const Index tap : share.of(rows * columns)) {
    const Stored* const from = weights + tap / columns * row_stride + tap % columns * column_stride;
    for (Index c = 0; c < channels; ++c) packed[tap * tap_size + c] = from[c * channel_stride];
  }
}

EXPORT_KERNELS(KERNEL(pack_depthwise), KERNEL(depthwise), KERNEL(depthwise_wgrad));

}  // namespace
}  // namespace VARIANT

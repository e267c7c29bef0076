// From a staged tile of sums to global memory, with everything that is fused on the way.
#pragma once

#include "staging.cuh"
#include "tensors.cuh"

#include "../../common/normalisation.h"
#include "../../common/pooling.h"
#include "../../common/random.h"

// Stores a tile of y or dx. A thread keeps to one run of channels, and takes pixels in turn.
//   forward  bias, pool with its mask, activation, dropout, statistics
//   dgrad    the gate
template <class S, class Tile>
class ImageEpilogue {
  using T = typename S::T;
  using Real = typename S::Real;
  using Index = typename S::Index;
  using Crew = typename Tile::Crew;
  static constexpr Layer kLayer = S::kLayer;
  static constexpr int kShrink = S::kForward && kLayer.pool ? 2 : 1;
  static constexpr int kPixels = Tile::kRows / (kShrink * kShrink);
  // As long as can be, but short enough that every thread has one.
  static constexpr int kRun =
      lesser(run_of<T>(S::kResultChannels), ceil_div(kPixels* Tile::kCols, Crew::kThreads));
  static constexpr int kRuns = Tile::kCols / kRun;
  static constexpr int kPixelsAtOnce = Crew::kThreads / kRuns;
  static_assert(Crew::kThreads % kRuns == 0 && kLayer.box.rows % kShrink == 0);
  using Values = Vec<Real, kRun>;
  using Run = Lanes<Real, kRun>;

 public:
  // Build it before the main loop, which then hides the latency of these loads.
  PYCNN_INLINE ImageEpilogue(const S& sweep, Index first_row, int first_column)
      : sweep(sweep), first_row(first_row), first_column(first_column) {
    if (kLayer.bias && has_channels()) bias = Run::load(sweep.args.data.bias + channel(column));
    if (kLayer.dropout) key = *sweep.args.data.key;
  }

  PYCNN_INLINE void store(const Tile& tile) const {
    Tally tally;
    if (has_channels()) {
      // A tile's first pixel is always real.
      if constexpr (kLayer.statistics) tally.pivot = finish(tile, target(0)).value;
#pragma unroll 1
      for (int first = own_pixel; first < kPixels; first += kBatch * kPixelsAtOnce) {
        Target targets[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) targets[i] = target(first + i * kPixelsAtOnce);
#pragma unroll
        for (const Target& to : targets) {
          if (!to.real) continue;
          const Argmax<Values> result = finish(tile, to);
          Run::store(sweep.args.data.result + to.offset, result.value);
          if constexpr (kShrink > 1) Run::store(sweep.args.data.y_mask + to.offset, result.tap);
          if constexpr (kLayer.statistics) tally.add(result.value);
        }
      }
    }
    if constexpr (kLayer.statistics) store_statistics(tally, reinterpret_cast<Sums*>(tile.sums));
  }

 private:
  static constexpr bool kGated = S::kDgrad && kLayer.activation != Activation::none;
  // Pixels that a thread takes together, so that their gates load at the same time.
  static constexpr int kBatch = lesser(ceil_div(kPixels, kPixelsAtOnce), kGated ? 4 : 2);

  // Where a row of the tile goes. With a pool, that row is the top left of a window.
  struct Target {
    int row;
    Index offset;
    bool real;
    Pack<T, kRun> gate;
  };

  // Sums around a pivot that the whole tile shares, so that threads' tallies simply add up.
  struct Tally {
    Values pivot{0}, sum{0}, squares{0};
    Real count = 0;

    PYCNN_INLINE void add(Values stored) {
      const Values gap = stored - pivot;
      sum = sum + gap, squares = squares + gap * gap, count += 1;
    }
  };
  using Sums = Real[3][Tile::kCols];

  const S& sweep;
  Index first_row;
  int first_column;
  int column = threadIdx.x % kRuns * kRun, own_pixel = threadIdx.x / kRuns % kPixelsAtOnce;
  Values bias{0};
  Key key = 0;

  PYCNN_INLINE bool has_channels() const { return first_column + column < S::kResultChannels; }
  PYCNN_INLINE int channel(int col) const {
    return sweep.group * S::kResultChannels + first_column + col;
  }

  // Of the tile's stored pixel `number`.
  PYCNN_INLINE Target target(unsigned number) const {
    constexpr int kAcross = kLayer.box.cols / kShrink;
    Target to = locate((number / kAcross * kLayer.box.cols + number % kAcross) * kShrink);
    if (kGated && to.real) to.gate = Pack<T, kRun>::load(sweep.args.data.x + to.offset);
    return to;
  }

  PYCNN_INLINE Target locate(int row) const {
    constexpr Axis rows = kLayer.window.rows, cols = kLayer.window.cols;
    constexpr int kHeight = S::kDgrad ? rows.size : rows.out / kShrink;
    constexpr int kWidth = S::kDgrad ? cols.size : cols.out / kShrink;
    constexpr int kChannels = S::kResultChannels * kLayer.groups;
    if constexpr (S::kBoxPixels == kShrink * kShrink && S::kPhases == 1) {
      const Index pixel = (first_row + row) / S::kBoxPixels;  // the grid is in the result's order
      return {row, pixel * kChannels + channel(column),
              pixel < sweep.args.batch * kHeight * kWidth};
    } else {
      const Pixel<Index> pixel = sweep.pixel_at(first_row + row);
      const int h = sweep.rows.result(pixel.row) / kShrink;
      const int w = sweep.cols.result(pixel.col) / kShrink;
      return {row, ((pixel.image * kHeight + h) * kWidth + w) * kChannels + channel(column),
              pixel.real && h < kHeight && w < kWidth};
    }
  }

  // The values to store for a row of the tile, and their pool's mask.
  PYCNN_INLINE Argmax<Values> finish(const Tile& tile, const Target& to) const {
    const auto sum = [&](int at) {
      const Values sums = tile.template get<kRun>(at, column);
      return kLayer.bias ? sums + bias : sums;
    };
    Argmax<Values> result{sum(to.row), Values(0)};
    Values& value = result.value;
    if constexpr (kShrink > 1) {
      value = rounded<T>(value);
#pragma unroll
      for (int tap = 1; tap < 4; ++tap)
        result.consider(rounded<T>(sum(to.row + tap / 2 * kLayer.box.cols + tap % 2)), tap);
    }
    if constexpr (S::kForward) {
      value = activate(kLayer.activation, value);
    } else if constexpr (kGated) {
      value = activate_grad(kLayer.activation, value, to.gate.values());
      value = value * Values(sweep.args.scale);
    }
    if constexpr (kLayer.dropout) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        value[i] =
            dropout(value[i], key, to.offset + i, sweep.args.drop_threshold, sweep.args.scale);
    }
    if constexpr (kLayer.statistics) value = rounded<T>(value);
    return result;
  }

  // Adds up the threads' tallies where the tile was, and merges them with those of other tiles.
  PYCNN_INLINE void store_statistics(const Tally& tally, Sums* tallies) const {
    static_assert(Tile::kCols <= Crew::kThreads);
    Real* pivots = tallies[kPixelsAtOnce][0];
    auto* moments = reinterpret_cast<Moments<Real>*>(tallies[kPixelsAtOnce + 1]);
    Crew::sync();  // the tile has been read
    Run::store(tallies[own_pixel][0] + column, Values(tally.count));
    Run::store(tallies[own_pixel][1] + column, tally.sum);
    Run::store(tallies[own_pixel][2] + column, tally.squares);
    if (own_pixel == 0) Run::store(pivots + column, tally.pivot);
    Crew::sync();

    const int col = threadIdx.x;
    if (col < Tile::kCols) {
      Real count = 0, sum = 0, squares = 0;
#pragma unroll 8
      for (int i = 0; i < kPixelsAtOnce; ++i)
        count += tallies[i][0][col], sum += tallies[i][1][col], squares += tallies[i][2][col];
      moments[col] = Moments<Real>::around(pivots[col], count, sum, squares);
    }
    const int tree =
        sweep.group * ceil_div(S::kResultChannels, Tile::kCols) + first_column / Tile::kCols;
    const bool last = fold<Crew, Tile::kCols, kItemsInFlight>(
        moments, sweep.args.statistics, tree, first_row / Tile::kRows,
        [](Moments<Real> a, Moments<Real> b) { return b.count ? a.merged(b) : a; });
    if (last && col < Tile::kCols && first_column + col < S::kResultChannels) {
      sweep.args.data.mean[channel(col)] = moments[col].mean;
      sweep.args.data.var[channel(col)] = moments[col].variance();
    }
  }
};

// Stores a tile of a copy of dw, whose rows are filters of kFilterSize weights. `position(column)`
// says which weight starts a run of kRun columns: kFilterSize stands for the bias, and more for
// nothing. A launch that does not start at the first pixel adds to what the earlier ones stored.
template <int kFilterSize, int kRun, class S, class Tile, class Position>
PYCNN_INLINE void store_filter_gradients(const S& sweep, const Tile& tile, int first_filter,
                                         int copy, Position position) {
  using Run = Lanes<typename S::Real, kRun>;
  constexpr int kRuns = Tile::kCols / kRun;
  const bool adds = sweep.args.first_pixel > 0;
  share_out<Tile::Crew::kThreads, Tile::kRows * kRuns>([&](unsigned i) {
    const int row = i / kRuns, column = i % kRuns * kRun, at = position(column);
    if (first_filter + row >= S::kGroupK) return;
    const auto filter =
        typename S::Index(copy) * S::kLayer.k + sweep.group * S::kGroupK + first_filter + row;
    const auto sums = tile.template get<kRun>(row, column);
    if (at < kFilterSize) {
      auto* dw = sweep.args.data.dw + filter * kFilterSize + at;
      Run::store(dw, adds ? Run::load(dw) + sums : sums);
    } else if (S::kLayer.bias && at == kFilterSize) {
      sweep.args.data.db[filter] = adds ? sweep.args.data.db[filter] + sums[0] : sums[0];
    }
  });
}

// Stores a tile of dw whose columns are consecutive elements of the window.
template <class S, class Tile>
struct FilterEpilogue {
  const S& sweep;
  typename S::Index first_filter;
  int first_column, copy;

  PYCNN_INLINE void store(const Tile& tile) const {
    store_filter_gradients<S::kFilterSize, run_of<typename S::Real>(S::kFilterSize)>(
        sweep, tile, first_filter, copy, [&](int column) { return first_column + column; });
  }
};

template <class Tile, int kFanIn, class S, class Index>
PYCNN_INLINE auto epilogue_of(const S& sweep, const Job<Index>& job) {
  const int first_column = job.column_tile * Tile::kCols;
  if constexpr (S::kWgrad)
    return FilterEpilogue<S, Tile>{sweep, job.first_row, first_column,
                                   kFanIn == kApart ? job.split : 0};
  else
    return ImageEpilogue<S, Tile>(sweep, job.first_row, first_column);
}

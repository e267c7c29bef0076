// From a staged tile of sums to global memory, with everything that is fused on the way.
#pragma once

#include "fusion.cuh"
#include "staging.cuh"

// Stores a tile of y or dx. A thread keeps to one vector of channels, and takes pixels in turn.
// With kTmaBox the tile is one box of any size, laid out row by row and then image by image.
template <class Conv, class Tile, bool kTmaBox = false>
class ImageEpilogue {
  using T = typename Conv::T;
  using Real = typename Conv::Real;
  using Index = typename Conv::Index;
  using ThreadGroup = typename Tile::ThreadGroup;
  static constexpr Layer kLayer = Conv::kLayer;
  static constexpr int kShrink = Conv::kForward && kLayer.pool ? 2 : 1;
  static constexpr int kPixels = Tile::kRows / (kShrink * kShrink);
  static constexpr int kPitch = kLayer.box.cols * (kTmaBox ? kLayer.box.images : 1);
  // As wide as can be, but narrow enough that every thread has one.
  static constexpr int kVectorWidth =
      const_min(vector_width<T>(Conv::kResultChannels),
                ceil_div(kPixels* Tile::kCols, ThreadGroup::kThreads));
  static constexpr int kVectors = Tile::kCols / kVectorWidth;
  static constexpr int kPixelsAtOnce = ThreadGroup::kThreads / kVectors;
  static_assert(ThreadGroup::kThreads % kVectors == 0 && kLayer.box.rows % kShrink == 0);
  using Values = Vec<Real, kVectorWidth>;
  using VectorIO = Lanes<Real, kVectorWidth>;
  using Fused = Fusion<Conv, kVectorWidth>;

 public:
  static constexpr bool kElementwise = Fused::kElementwise;
  // The results then stay in the tile, for TMA to store.
  static constexpr bool kInPlace =
      kTmaBox && kShrink == 1 && Conv::kPhases == 1 && kLayer.transposed.rows == 1;

  // Sums around a pivot that the whole block shares, so that threads' tallies simply add up.
  struct Tally {
    Values pivot{0}, sum{0}, squares{0};
    Real count = 0;

    PYCNN_INLINE void add(Values value, Values centred) {
      const Values gap = Fused::kGradientSums ? value : value - pivot;
      sum = sum + gap, count += 1;
      squares = squares + gap * (Fused::kGradientSums ? centred : gap);
    }
  };

  // Build it before the main loop, which then hides the latency of these loads.
  PYCNN_INLINE ImageEpilogue(const Conv& geometry, Index first_row, int first_column)
      : geometry(geometry), first_row(first_row), first_column(first_column) {}

  PYCNN_INLINE void store(const Tile& tile) const {
    Tally tally;
    store(tile, first_row, tally, true);
    const int phase = geometry.rows.phase * Conv::Cols::kPhases + geometry.cols.phase;
    merge(tally, tile, first_row / Tile::kRows * Conv::kPhases + phase);
  }

  // For a block that takes several tiles of the same columns, and merges its tally at the end.
  PYCNN_INLINE void store(const Tile& tile, Index top, Tally& tally, bool is_first) const {
    // A batch norm's factors would take too many registers during the main loop.
    const Fused fused =
        Fused::kGradientSums ? Fused(geometry.args, channel(column), has_channels()) : early;
    if (Conv::kForward && kLayer.statistics && is_first) {
      // A tile's first pixel is always real.
      if (has_channels()) tally.pivot = finish(fused, tile, target(fused, top, 0)).value;
      if constexpr (kInPlace && kElementwise) ThreadGroup::sync();  // before it is overwritten
    }
    if (!has_channels()) return;
    // With so few warps at work, a branch for each pixel would leave their latencies exposed.
    if (kTmaBox && locate(top, row_of(kPixels - 1)).real)
      store_pixels<true>(fused, tile, top, tally);
    else
      store_pixels<false>(fused, tile, top, tally);
  }

  // Of the tensors that `store` will read, for a tile whose columns fill one line of L2.
  PYCNN_INLINE void prefetch() const {
    if (!Fused::kLoads || first_column >= Conv::kResultChannels) return;
    block_strided_for<ThreadGroup::kThreads, kPixels>([&](unsigned number) {
      const Target to = locate(first_row, row_of(number));
      if (to.real) Fused::prefetch(geometry.args, to.offset - column);
    });
  }

  template <int kFanIn = kItemsInFlight>
  PYCNN_INLINE void merge(const Tally& tally, const Tile& tile, int leaf) const {
    if constexpr (kLayer.statistics)
      store_statistics<kFanIn>(tally, reinterpret_cast<Sums*>(tile.sums), leaf);
  }

 private:
  // Pixels that a thread takes together, so that their activation's tensors load at the same time.
  static constexpr int kRounds = ceil_div(kPixels, kPixelsAtOnce);
  static constexpr int kMaxBatch = kTmaBox ? 8 : Fused::kLoads ? 4 : 2;
  static constexpr int kBatch = ceil_div(kRounds, ceil_div(kRounds, kMaxBatch));

  // Where a row of the tile goes. With a pool, that row is the top left of a window.
  struct Target {
    int row;
    Index offset;
    bool real;
    typename Fused::Loaded loaded;
  };

  using Sums = Real[3][Tile::kCols];

  const Conv& geometry;
  Index first_row;
  int first_column;
  int column = threadIdx.x % kVectors * kVectorWidth,
      own_pixel = threadIdx.x / kVectors % kPixelsAtOnce;
  Fused early{geometry.args, channel(column), has_channels() && !Fused::kGradientSums};

  PYCNN_INLINE bool has_channels() const { return first_column + column < Conv::kResultChannels; }
  PYCNN_INLINE int channel(int col) const {
    return geometry.group * Conv::kResultChannels + first_column + col;
  }

  // With kWhole, all of the tile's pixels are real.
  template <bool kWhole>
  PYCNN_INLINE void store_pixels(const Fused& fused, const Tile& tile, Index top,
                                 Tally& tally) const {
#pragma unroll 1
    for (int first = own_pixel; first < kPixels; first += kBatch * kPixelsAtOnce) {
      Target targets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        targets[i] = target(fused, top, first + i * kPixelsAtOnce, kWhole);
#pragma unroll
      for (const Target& to : targets) {
        if (!to.real) continue;
        auto result = finish(fused, tile, to);
        if constexpr (!kInPlace) {
          fused.store(result, to.offset);
        } else if constexpr (kElementwise) {
          VectorIO::store(tile.at(to.row, column), result.value);
          fused.store_others(result, to.offset);
        } else {
          result.value = tile.template get<kVectorWidth>(to.row, column);  // rounded already
        }
        if constexpr (kLayer.statistics) tally.add(result.value, result.centred);
      }
    }
  }

  // Of the tile's stored pixel `number`.
  PYCNN_INLINE static int row_of(unsigned number) {
    constexpr int kAcross = kPitch / kShrink;
    return (number / kAcross * kPitch + number % kAcross) * kShrink;
  }

  PYCNN_INLINE Target target(const Fused& fused, Index top, unsigned number,
                             bool real = false) const {
    Target to = locate(top, row_of(number));
    to.real |= real;
    if (kTmaBox && kPixels % (kBatch * kPixelsAtOnce)) to.real &= number < kPixels;
    if (Fused::kLoads && to.real) to.loaded = fused.load(to.offset);
    return to;
  }

  PYCNN_INLINE Target locate(Index top, int row) const {
    constexpr Axis rows = kLayer.window.rows, cols = kLayer.window.cols;
    constexpr int kHeight = Conv::kDgrad ? rows.size : rows.out / kShrink;
    constexpr int kWidth = Conv::kDgrad ? cols.size : cols.out / kShrink;
    constexpr int kChannels = Conv::kResultChannels * kLayer.groups;
    if constexpr (Conv::kBoxPixels == kShrink * kShrink && Conv::kPhases == 1) {
      const Index pixel = (top + row) / Conv::kBoxPixels;  // the grid is in the result's order
      return {row, pixel * kChannels + channel(column),
              pixel < geometry.args.batch * kHeight * kWidth};
    } else {
      const Pixel<Index> pixel = pixel_at(top, row);
      const int h = geometry.rows.result(pixel.row) / kShrink;
      const int w = geometry.cols.result(pixel.col) / kShrink;
      return {row, ((pixel.image * kHeight + h) * kWidth + w) * kChannels + channel(column),
              pixel.real && h < kHeight && w < kWidth};
    }
  }

  PYCNN_INLINE Pixel<Index> pixel_at(Index top, unsigned row) const {
    // Joining their bits shows the compiler that a box is found just once for a tile within it.
    if (!kTmaBox) return geometry.pixel_at(top & -Tile::kRows | int(row) & (Tile::kRows - 1));
    Pixel<Index> pixel = geometry.pixel_at(top);
    pixel.image += row % kPitch / kLayer.box.cols;
    pixel.row += row / kPitch, pixel.col += row % kLayer.box.cols;
    pixel.real = pixel.image < geometry.args.batch && Conv::in_grid(pixel.row, pixel.col);
    return pixel;
  }

  PYCNN_INLINE auto finish(const Fused& fused, const Tile& tile, const Target& to) const {
    const auto sum = [&](int tap) {
      return tile.template get<kVectorWidth>(to.row + tap / 2 * kPitch + tap % 2, column);
    };
    return fused.finish(sum, to.loaded, to.offset);
  }

  // Adds up the threads' tallies where the tile was, and merges them with those of other tiles.
  template <int kFanIn>
  PYCNN_INLINE void store_statistics(const Tally& tally, Sums* tallies, int leaf) const {
    static_assert(Tile::kCols <= ThreadGroup::kThreads);
    Real* pivots = tallies[kPixelsAtOnce][0];
    using Item = Conditional<Fused::kGradientSums, GradientSums<Real>, Moments<Real>>;
    auto* items = reinterpret_cast<Item*>(tallies[kPixelsAtOnce + 1]);
    ThreadGroup::sync();  // the tile has been read
    VectorIO::store(tallies[own_pixel][0] + column, Values(tally.count));
    VectorIO::store(tallies[own_pixel][1] + column, tally.sum);
    VectorIO::store(tallies[own_pixel][2] + column, tally.squares);
    if (own_pixel == 0) VectorIO::store(pivots + column, tally.pivot);
    ThreadGroup::sync();

    const int col = threadIdx.x % ThreadGroup::kThreads;
    if (col < Tile::kCols) {
      Real count = 0, sum = 0, squares = 0;
#pragma unroll 8
      for (int i = 0; i < kPixelsAtOnce; ++i)
        count += tallies[i][0][col], sum += tallies[i][1][col], squares += tallies[i][2][col];
      if constexpr (Fused::kGradientSums)
        items[col] = {sum, squares};
      else
        items[col] = Item::around(pivots[col], count, sum, squares);
    }
    const int tree =
        geometry.group * ceil_div(Conv::kResultChannels, Tile::kCols) + first_column / Tile::kCols;
    const bool last = tree_reduce<ThreadGroup, Tile::kCols, kFanIn>(
        items, geometry.args.statistics, tree, leaf, [](const Item(&children)[kFanIn]) {
          if constexpr (Fused::kGradientSums)
            return sum_in_order(children, [](Item a, Item b) { return a + b; });
          else
            return Item::of_all(children);
        });
    if (!last || col >= Tile::kCols || first_column + col >= Conv::kResultChannels) return;
    // Knowing that a lone channel's item is aligned, the compiler would read its neighbour's too.
    const Item total = items[opaque(col)];
    if constexpr (Fused::kGradientSums) {
      Fused::store_sums(geometry.args, channel(col), total.dy, total.dy_centred);
    } else {
      geometry.args.data.mean[channel(col)] = total.mean;
      geometry.args.data.var[channel(col)] = total.variance();
    }
  }
};

// Stores a tile of a copy of dw, whose rows are filters of kFilterSize weights. `position(column)`
// says which weight starts a vector of columns: kFilterSize stands for the bias, and more for
// nothing. A launch that does not start at the first pixel adds to what the earlier ones stored.
template <int kFilterSize, int kVectorWidth, class Conv, class Tile, class Position>
PYCNN_INLINE void store_filter_gradients(const Conv& geometry, const Tile& tile, int first_filter,
                                         int copy, Position position) {
  using VectorIO = Lanes<typename Conv::Real, kVectorWidth>;
  constexpr int kVectors = Tile::kCols / kVectorWidth;
  const bool adds = geometry.args.first_pixel > 0;
  block_strided_for<Tile::ThreadGroup::kThreads, Tile::kRows * kVectors>([&](unsigned i) {
    const int row = i / kVectors, column = i % kVectors * kVectorWidth, at = position(column);
    if (first_filter + row >= Conv::kGroupK) return;
    const auto filter = typename Conv::Index(copy) * Conv::kLayer.k +
                        geometry.group * Conv::kGroupK + first_filter + row;
    const auto sums = tile.template get<kVectorWidth>(row, column);
    if (at < kFilterSize) {
      auto* dw = geometry.args.data.dw + filter * kFilterSize + at;
      VectorIO::store(dw, adds ? VectorIO::load(dw) + sums : sums);
    } else if (Conv::kLayer.bias && at == kFilterSize) {
      geometry.args.data.db[filter] = adds ? geometry.args.data.db[filter] + sums[0] : sums[0];
    }
  });
}

// Stores a tile of dw whose columns are consecutive elements of the window.
template <class Conv, class Tile>
struct FilterEpilogue {
  const Conv& geometry;
  typename Conv::Index first_filter;
  int first_column, copy;

  PYCNN_INLINE void store(const Tile& tile) const {
    store_filter_gradients<Conv::kFilterSize, vector_width<typename Conv::Real>(Conv::kFilterSize)>(
        geometry, tile, first_filter, copy, [&](int column) { return first_column + column; });
  }
};

template <class Tile, int kFanIn, class Conv, class Index>
PYCNN_INLINE auto epilogue_of(const Conv& geometry, const Job<Index>& job) {
  const int first_column = job.column_tile * Tile::kCols;
  if constexpr (Conv::kWgrad)
    return FilterEpilogue<Conv, Tile>{geometry, job.first_row, first_column,
                                      kFanIn == kTwoPass ? job.split : 0};
  else
    return ImageEpilogue<Conv, Tile>(geometry, job.first_row, first_column);
}

// Iterators along K: `count` steps of kStep terms, each from where `next()` says.
#pragma once

#include "geometry.cuh"

template <class Index, int kStep>
struct Steps {
  Index k;
  int count;

  PYCNN_INLINE Index next() { return (k += kStep) - kStep; }
};

// Some adjacent ones of `total` taps, or positions of the grid.
struct Span {
  int first, count, total;

  // Those i for which start + i * step lies in an axis of that size.
  PYCNN_INLINE static Span inside(int size, int start, unsigned step, int total) {
    const auto reaching = [&](int bound) {
      return min(int(ceil_div(unsigned(max(bound - start, 0)), step)), total);
    };
    return {reaching(0), reaching(size) - reaching(0), total};
  }
};

// K as a stack of grids with kCellSteps steps to a cell. This takes the same rectangle of each.
template <class Index, int kStep, int kCellSteps>
struct RectangleSteps {
  Span rows, cols;
  int count;
  Index k;
  int across, down;  // where the next step lies in the rectangle

  PYCNN_INLINE RectangleSteps(Span rows, Span cols, StepRange range)
      : rows(rows), cols(cols), count(range.count) {
    const unsigned width = max(cols.count * kCellSteps, 1), height = max(rows.count, 1);
    const unsigned line = range.first / width;
    across = range.first % width, down = line % height;
    const Index row = line / height * rows.total + rows.first + down;
    k = ((row * cols.total + cols.first) * kCellSteps + across) * kStep;
  }

  PYCNN_INLINE Index next() {
    const Index at = k;
    int cells = 0;  // to pass over
    if (++across == cols.count * kCellSteps) {
      across = 0, cells = cols.total - cols.count;
      if (++down == rows.count) down = 0, cells += (rows.total - rows.count) * cols.total;
    }
    k += Index(cells * kCellSteps + 1) * kStep;
    return at;
  }
};

// The steps of one block. Boxes of several images hold a single position, and the planner then
// sees to it that a step, or in wgrad a tile's columns, lies within one tap.
template <int kStep, int kFanIn, class Conv, class Index>
PYCNN_INLINE auto steps_of(const Conv& geometry, const Job<Index>& job, int first_column) {
  using Rows = typename Conv::Rows;
  using Cols = typename Conv::Cols;
  constexpr Layer layer = Conv::kLayer;
  constexpr int kHeight = Conv::kDgrad ? layer.window.rows.out : layer.window.rows.size;
  constexpr int kWidth = Conv::kDgrad ? layer.window.cols.out : layer.window.cols.size;
  const auto share = [&](int steps) {
    return StepRange::share<kFanIn>(steps, job.split, gridDim.y);
  };
  if constexpr (layer.box.images == 1) {
    const Index terms = Conv::kWgrad ? geometry.args.pixels : geometry.window_size();
    const StepRange range = share(ceil_div(terms, kStep));
    const Index first = Conv::kWgrad ? geometry.args.first_pixel : 0;
    return Steps<Index, kStep>{first + Index(range.first) * kStep, range.count};
  } else if constexpr (Conv::kWgrad) {
    const Tap tap = geometry.tap_at(first_column);
    const Span rows = Span::inside(kHeight, geometry.rows.start(0) + tap.row * Rows::kDilation,
                                   Rows::kStride, layer.grid_rows);
    const Span cols = Span::inside(kWidth, geometry.cols.start(0) + tap.col * Cols::kDilation,
                                   Cols::kStride, layer.grid_cols);
    const int grids = ceil_div(geometry.args.batch, layer.box.images);
    return RectangleSteps<Index, kStep, 1>(rows, cols, share(grids * rows.count * cols.count));
  } else {
    constexpr int kTapSteps = Conv::kSourceChannels / kStep;
    const Pixel<Index> pixel = geometry.pixel_at(job.first_row);
    const Span rows =
        Span::inside(kHeight, geometry.rows.start(pixel.row), Rows::kDilation, geometry.rows.taps);
    const Span cols =
        Span::inside(kWidth, geometry.cols.start(pixel.col), Cols::kDilation, geometry.cols.taps);
    return RectangleSteps<Index, kStep, kTapSteps>(rows, cols,
                                                   share(kTapSteps * rows.count * cols.count));
  }
}

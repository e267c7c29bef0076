// The operands of halo.cu, as views for planes.cuh.
#pragma once

#include "planes.cuh"

// All that the windows of a box read from the source. A cell is a pixel, padded to whole chunks.
// With kStrips it is instead the row of a window, for one column of the box: few channels then fill
// their chunks, and adjacent windows are adjacent cells whatever the stride.
template <class Conv, bool kStrips>
struct Halo {
  using Index = typename Conv::Index;
  using Rows = typename Conv::Rows;
  using Cols = typename Conv::Cols;
  static constexpr Box kBox = Conv::kLayer.box;
  static_assert(Conv::kParts == 1 && kBox.cols == 8 && kBox.rows > 1);
  static_assert((kStrips ? Cols::kDilation : Cols::kStride) == 1);
  static constexpr int kChannels = Conv::kSourceChannels;
  static constexpr int kCellTaps = kStrips ? Cols::kMaxTaps : 1, kCellSize = kCellTaps * kChannels;
  static constexpr int kWindowCols = Cols::kMaxTaps / kCellTaps;  // in cells
  static constexpr int kImageRows =
      (kBox.rows - 1) * Rows::kStride + (Rows::kMaxTaps - 1) * Rows::kDilation + 1;
  static constexpr int kRows = kBox.images * kImageRows;
  static constexpr int kRowCells = kBox.cols + (kWindowCols - 1) * Cols::kDilation;
  static constexpr int kChunks = ceil_div(kCellSize, 8);
  static constexpr int kWindowChunks = Rows::kMaxTaps * kWindowCols * kChunks;
  static constexpr int kVectorWidth = vector_width<typename Conv::T>(kChannels);

  const Conv& geometry;
  Pixel<Index> corner;
  Source<Conv> tensor = source_of(geometry);

  PYCNN_INLINE Place<Index> line(unsigned row) const {
    const Index image = corner.image + (kBox.images > 1 ? row / kImageRows : 0);
    const int within = kBox.images > 1 ? row % kImageRows : row;
    return tensor.at(image, geometry.rows.start(corner.row) + within, 0, 0)
        .only_if(kBox.images == 1 || image < geometry.args.batch);
  }

  PYCNN_INLINE Run<Index> run(int cell, int element) const {
    const int col = geometry.cols.start(corner.col + cell);
    Place<Index> place = tensor.at(0, 0, col, element);
    int first = 0, end = kCellTaps;  // the cell's taps that lie in the image
    if constexpr (kStrips) {
      first = min(max(-col, 0), end), end = min(max(tensor.kCols - col, 0), end);
      place.col = 0;
    }
    return {place,
            vectors_between<kVectorWidth>(first * kChannels - element, end * kChannels - element)};
  }

  // A blank plane follows the others. It stands for the chunks past the window's end.
  static constexpr int kBlank = Planes<Halo>::kBytes;
  static constexpr int kBytes = kBlank + ceil_div(kRows * kRowCells, 8) * 128;

  template <int kThreads>
  PYCNN_INLINE static void fill_blank(char* planes, float value) {
    const auto chunk = Pack<typename Conv::T>::of(Vec<float, 8>(value));
    block_strided_for<kThreads, kRows * kRowCells>([&](unsigned cell) {
      chunk.store(reinterpret_cast<typename Conv::T*>(planes + kBlank + 16 * cell));
    });
  }

  // Chunk j of the window at a pixel of the box is at the sum of these two offsets.
  PYCNN_INLINE static int pixel_offset(unsigned pixel) {
    const unsigned row = pixel / kBox.cols;
    const int source_row = row / kBox.rows * kImageRows + row % kBox.rows * Rows::kStride;
    return Planes<Halo>::offset(source_row * kRowCells + pixel % kBox.cols, 0);
  }

  PYCNN_INLINE static int chunk_offset(unsigned j) {
    const unsigned tap = j / kChunks;
    const int cell =
        tap / kWindowCols * Rows::kDilation * kRowCells + tap % kWindowCols * Cols::kDilation;
    return j < kWindowChunks ? Planes<Halo>::offset(cell, j % kChunks) : kBlank;
  }

  // Element i of the window's chunks: where it lies in the window, and how many follow in its cell.
  struct Element {
    int position, left;
  };

  PYCNN_INLINE static Element element(unsigned i) {
    const int cell = i / (8 * kChunks), within = i % (8 * kChunks);
    return {cell * kCellSize + within, i < 8 * kWindowChunks ? kCellSize - within : 0};
  }
};

// For forward: a cell for each of kCount filters, whose kTerms elements match those of the halo.
template <class Conv, class Windows, int kCount, int kTerms>
struct ResidentFilters {
  using Index = typename Conv::Index;
  static constexpr int kRows = kCount, kRowCells = 1, kChunks = kTerms / 8;
  static constexpr int kVectorWidth = Windows::kVectorWidth;

  const Conv& geometry;
  int first;
  Images<typename Conv::T, Index, 1, 1, Conv::kFilterSize> tensor{geometry.args.data.w};

  PYCNN_INLINE Place<Index> line(int i) const {
    return tensor.at(first + i, 0, 0, 0).only_if(first + i < Conv::kGroupK);
  }

  PYCNN_INLINE Run<Index> run(int, int i) const {
    const auto [position, left] = Windows::element(i);
    return {tensor.at(0, 0, 0, position), vectors_between<kVectorWidth>(0, left)};
  }
};

// For dgrad: a cell for each of those elements, holding kCount input channels.
template <class Conv, class Windows, int kCount, int kTerms>
struct ResidentMirroredFilters : MirroredFilters<Conv> {
  using Index = typename Conv::Index;
  using Base = MirroredFilters<Conv>;
  static constexpr int kRows = kTerms, kRowCells = 1, kChunks = kCount / 8;

  int first;

  PYCNN_INLINE ResidentMirroredFilters(const Conv& geometry, int first)
      : Base(geometry), first(first) {}

  PYCNN_INLINE Place<Index> line(int i) const {
    const auto [position, left] = Windows::element(i);
    return Base::line(position).only_if(left > 0);
  }

  PYCNN_INLINE Run<Index> run(int, int i) const {
    return {Base::spot(first + i),
            vectors_between<Base::kVectorWidth>(0, Conv::kGroupC - first - i)};
  }
};

// For wgrad: a cell for each pixel of the box, holding dy for kCount filters.
template <class Conv, int kCount>
struct BoxGradients {
  using Index = typename Conv::Index;
  static constexpr Box kBox = Conv::kLayer.box;
  static constexpr int kRows = kBox.images * kBox.rows, kRowCells = kBox.cols, kChunks = kCount / 8;
  static constexpr int kVectorWidth = vector_width<typename Conv::T>(Conv::kGroupK);

  const Conv& geometry;
  Pixel<Index> corner;
  int first;
  Gradients<Conv> tensor{geometry.args.data.dy, geometry.args.data.dy_mask};

  PYCNN_INLINE Place<Index> line(unsigned row) const {
    const Index image = corner.image + row / kBox.rows;
    return tensor.at(image, corner.row + row % kBox.rows, 0, 0)
        .only_if(kBox.images == 1 || image < geometry.args.batch);
  }

  PYCNN_INLINE Run<Index> run(int cell, int i) const {
    return {tensor.at(0, 0, corner.col + cell, first + i),
            vectors_between<kVectorWidth>(0, Conv::kGroupK - first - i)};
  }
};

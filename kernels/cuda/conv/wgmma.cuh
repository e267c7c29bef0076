// What the tasks of wgmma.cu share.
//
// Operands are made of panels: lines of 64 channels, swizzled. TMA lays out a box of pixels row by
// row, then image by image. The box under one tap is the same box at shifted coordinates, so TMA
// does all indexing. And a box with a halo of further rows holds those of all the taps below, each
// a whole number of swizzle periods on, if a row of the box has a multiple of 8 pixels.
#pragma once

#include "geometry.cuh"
#include "ring.cuh"

constexpr int kPanel = 64, kLineBytes = 2 * kPanel;

struct WgmmaTile {
  int rows, cols;
  bool halo, resident;
  int a_stages, b_stages;
  int staged_bytes;  // of each warpgroup
  int fan_in;        // of the statistics' tree

  PYCNN_INLINE constexpr int panels() const { return rows / kPanel; }
};

// Shared memory opens with verdicts and the rings' barriers, padded to the swizzle's period.
constexpr int kHeaderBytes = 1024;
extern __shared__ __align__(kHeaderBytes)
char shared[];

// Either of the two that multiply.
struct Warpgroup {
  static constexpr int kThreads = 4 * kWarp;
  using Verdicts = bool[2];

  PYCNN_INLINE static int number() { return threadIdx.x / kThreads; }
  PYCNN_INLINE static bool leads() { return threadIdx.x % kThreads == 0; }
  PYCNN_INLINE static void sync() { bar_sync<kThreads>(1 + number()); }

  // Only the leader ever votes.
  PYCNN_INLINE static bool any(bool vote) {
    if (leads()) shared[number()] = vote;
    sync();
    return shared[number()];
  }

  // A barrier's parity cannot tell a ring's rounds apart, so none may wait for a stage too early.
  PYCNN_INLINE static void await_turn() { bar_sync<2 * kThreads>(3 + number()); }
  PYCNN_INLINE static void pass_turn() { bar_arrive<2 * kThreads>(4 - number()); }
};

// How wgmma finds 16 terms, from `k` on, in panels that start at `first` and lie kPanelStride bytes
// apart.
template <bool kKMajor, int kPanelStride = 16>
PYCNN_INLINE unsigned long long descriptor(const char* first, int k) {
  constexpr unsigned long long kNext8Lines = 8 * kLineBytes;
  constexpr unsigned long long kLayout =
      1ULL << 62 /* swizzled by 128 bytes */ | kNext8Lines / 16 << 32 | kPanelStride / 16 << 16;
  const unsigned start = shared_address(first) % (1 << 18) / 16;
  return kLayout | start + k * (kKMajor ? 2 : kLineBytes) / 16;
}

// The boxes of the image that the window slides over.
template <class Conv, bool kHalo>
struct SourceBox {
  static constexpr Box kBox = Conv::kLayer.box;
  static constexpr int kPanels = ceil_div(Conv::kSourceChannels, kPanel);  // under one tap
  static constexpr int kTaps = kHalo ? Conv::Rows::kMaxTaps : 1;           // that one box serves
  static constexpr int kTapBytes = Conv::Rows::kDilation * kBox.images * kBox.cols * kLineBytes;
  static constexpr int kBytes = Conv::kBoxPixels * kLineBytes + (kTaps - 1) * kTapBytes;

  // The map is of (channel, group, column, image, row), like that of every image.
  PYCNN_INLINE static void copy(char* to, const TensorMap& map, const Conv& geometry,
                                Pixel<typename Conv::Index> corner, Tap tap, Mbarrier& full) {
    const int col = geometry.cols.start(corner.col) + tap.col * Conv::Cols::kDilation;
    const int row = geometry.rows.start(corner.row) + tap.row * Conv::Rows::kDilation;
    cp_async_bulk_tensor(to, map, {tap.channel, geometry.group, col, int(corner.image), row}, full);
  }
};

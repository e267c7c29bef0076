// The geometry that every convolution kernel shares, and the planner's geometry.py mirrors.
//
// Each pass slides a window over a source image, to every position of an output grid:
//   forward, wgrad  The layer's own window over x. The grid is y's pixels.
//   dgrad           A mirrored window of stride 1 over dy, once for each phase: the pixels of dx
//                   with the same remainders by the stride. A phase meets only some of the taps,
//                   so no zeros are multiplied.
// A part is one phase of one group, and is a matrix product of its own.
#pragma once

#include "../expression.cuh"
#include "../normaliser.cuh"

#include "../../common/window.h"

enum class Pass { forward, dgrad, wgrad };

// Pixels are numbered box by box, so that a tile holds whole pool windows, or a patch of an image.
struct Box {
  int images, rows, cols;
};

// The result is taken as matrices of this size, and each is stored turned over.
struct Transposition {
  int rows, cols;
};

struct Layer {
  Pass kind;
  int c, k, groups;
  Window window;
  int grid_rows, grid_cols;
  Box box;
  Transposition transposed;
  bool bias;              // forward adds it; wgrad gives its gradient too
  bool pool;              // forward pools its result; the gradients start from a pooled dy
  bool pool_key;          // the pool compares a function of its values
  Activation activation;  // forward applies it; dgrad carries its result back through it
  bool dropout;
  bool statistics;  // forward: the moments of y; dgrad: the sums of a batch norm's gradient
};

// Where blocks combine their partial results: see reduction_tree.cuh.
struct ReductionTrees {
  void* slots;
  int* tickets;
  int leaves, nodes;  // of each tree
};

// Those that a pass goes without are null.
template <class T, class Real = Accumulator<T>>
struct Operands {
  const T *x, *w, *dy;
  const unsigned char* dy_mask;
  const Real* bias;
  const long long* key;
  T* result;  // y or dx
  unsigned char* y_mask;
  Real *mean, *var, *dw, *db;  // dgrad stores dgamma and dbeta as dw and db
  ActivationData<T> activation;
};

// What a kernel is given at run time.
template <class T, class Index>
struct Arguments {
  Operands<T> data;
  ReductionTrees splits, statistics;
  Index batch;
  Index first_pixel, pixels;  // the range of the grid that this launch covers
  int drop_threshold;
  Accumulator<T> scale;             // of dropout
  Statistics<Accumulator<T>> norm;  // of the batch norm behind dgrad
};

PYCNN_INLINE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
PYCNN_INLINE constexpr int const_min(int a, int b) { return a < b ? a : b; }
PYCNN_INLINE constexpr int const_max(int a, int b) { return a > b ? a : b; }

// The window along one axis, for one phase.
template <Axis kAxis, bool kMirrored>
struct ConvAxis {
  static constexpr int kPhases = kMirrored ? kAxis.stride : 1;
  static constexpr int kTapStep = kPhases / gcd(kPhases, kAxis.dilation);
  static constexpr int kMaxTaps = ceil_div(kAxis.taps, kTapStep);
  static constexpr int kStride = kAxis.stride / kPhases;
  static constexpr int kDilation = kAxis.dilation / gcd(kPhases, kAxis.dilation);

  int phase;
  int taps = kAxis.taps;  // kMaxTaps, one fewer, or none
  int pad = kAxis.pad;
  int last_tap = 0;

  PYCNN_INLINE explicit ConvAxis(int phase) : phase(phase) {
    if constexpr (kMirrored) {
      taps = 0;
      for (int tap = const_max(kAxis.taps - kTapStep, 0); tap < kAxis.taps; ++tap) {
        const int reach = tap * kAxis.dilation - kAxis.pad - phase;
        if (reach % kPhases == 0) last_tap = tap, taps = tap / kTapStep + 1, pad = reach / kPhases;
      }
    }
  }

  // The source coordinate under the first tap, at that position of the grid.
  PYCNN_INLINE int start(int position) const { return position * kStride - pad; }
  PYCNN_INLINE int filter_tap(int tap) const { return kMirrored ? last_tap - tap * kTapStep : tap; }
  PYCNN_INLINE int result(int position) const { return position * kPhases + phase; }

  // value / taps, with no division at run time.
  PYCNN_INLINE int over_taps(unsigned value) const {
    return taps == kMaxTaps ? value / kMaxTaps : value / const_max(kMaxTaps - 1, 1);
  }
};

template <class Index>
struct Pixel {
  Index image;
  int row, col;
  bool real;  // not past the grid's edge or the batch's end
};

// An element of the window: a tap of the phase, and a channel of the group.
struct Tap {
  int row, col, channel;
};

template <class Stored, class IndexType, Layer kGiven>
struct ConvGeometry {
  using T = Stored;
  using Real = Accumulator<T>;
  using Index = IndexType;
  using Rows = ConvAxis<kGiven.window.rows, kGiven.kind == Pass::dgrad>;
  using Cols = ConvAxis<kGiven.window.cols, kGiven.kind == Pass::dgrad>;

  static constexpr Layer kLayer = kGiven;
  static constexpr bool kForward = kLayer.kind == Pass::forward;
  static constexpr bool kDgrad = kLayer.kind == Pass::dgrad, kWgrad = kLayer.kind == Pass::wgrad;
  static constexpr int kGroupC = kLayer.c / kLayer.groups, kGroupK = kLayer.k / kLayer.groups;
  static constexpr int kTaps = kLayer.window.taps(), kFilterSize = kTaps * kGroupC;
  static constexpr int kPhases = Rows::kPhases * Cols::kPhases, kParts = kLayer.groups * kPhases;
  static constexpr int kBoxPixels = kLayer.box.images * kLayer.box.rows * kLayer.box.cols;
  // A group's channels in the source image, and in the resulting one.
  static constexpr int kSourceChannels = kDgrad ? kGroupK : kGroupC;
  static constexpr int kResultChannels = kDgrad ? kGroupC : kGroupK;
  static constexpr int kMaxWindow = Rows::kMaxTaps * Cols::kMaxTaps * kSourceChannels;

  const Arguments<T, Index>& args;
  int group;
  Rows rows;
  Cols cols;

  PYCNN_INLINE ConvGeometry(const Arguments<T, Index>& args, unsigned part)
      : args(args),
        group(part / kPhases),
        rows(part / Cols::kPhases % Rows::kPhases),
        cols(part % Cols::kPhases) {}

  PYCNN_INLINE int window_size() const { return rows.taps * cols.taps * kSourceChannels; }

  // Element `position` of the window: channels run fastest, then columns.
  PYCNN_INLINE Tap tap_at(unsigned position) const {
    const int tap = position / kSourceChannels, row = cols.over_taps(tap);
    return {row, tap - row * cols.taps, int(position % kSourceChannels)};
  }

  // The number, in a filter, of one of the phase's taps.
  PYCNN_INLINE int filter_tap(int row, int col) const {
    return rows.filter_tap(row) * kLayer.window.cols.taps + cols.filter_tap(col);
  }

  // Where w holds the weight between an element of the window and a channel of the result.
  PYCNN_INLINE Index weight_offset(Tap tap, int channel) const {
    const Index filter = group * kGroupK + (kDgrad ? tap.channel : channel);
    return filter * kFilterSize + filter_tap(tap.row, tap.col) * kGroupC +
           (kDgrad ? channel : tap.channel);
  }

  PYCNN_INLINE Pixel<Index> pixel_at(Index number) const {
    using Unsigned = Conditional<sizeof(Index) == 4, unsigned, unsigned long long>;
    constexpr Box box = kLayer.box;
    constexpr int kDown = ceil_div(kLayer.grid_rows, box.rows);
    constexpr int kAcross = ceil_div(kLayer.grid_cols, box.cols);
    const Unsigned boxes = Unsigned(number) / kBoxPixels, strips = boxes / kAcross;
    const unsigned inner = Unsigned(number) % kBoxPixels;
    const Index image = strips / kDown * box.images + inner / (box.rows * box.cols);
    const int row = strips % kDown * box.rows + inner / box.cols % box.rows;
    const int col = boxes % kAcross * box.cols + inner % box.cols;
    return {image, row, col, image < args.batch && in_grid(row, col)};
  }

  // Whether a pixel of some box lies within the grid's edges.
  PYCNN_INLINE static bool in_grid(int row, int col) {
    return (kLayer.grid_rows % kLayer.box.rows == 0 || row < kLayer.grid_rows) &&
           (kLayer.grid_cols % kLayer.box.cols == 0 || col < kLayer.grid_cols);
  }
};

// One block's share of a pass. Rows and columns are those of the part's matrix product:
//   forward, dgrad  pixels x the result's channels, summed over the window
//   wgrad           filters x the window, summed over pixels
template <class Index>
struct Job {
  int tile, split;
  int part, column_tile;
  Index first_row;

  // Tiles that read the same rows are neighbours, so they run together and share them in L2.
  template <class Conv, int kTileRows, int kColumnTiles>
  PYCNN_INLINE static Job of(const Arguments<typename Conv::T, Index>& args, unsigned tile,
                             int split) {
    const unsigned row_tile = tile / kColumnTiles / Conv::kParts;
    // Phases differ in length. Rotating them keeps a block that strides over tiles from always
    // meeting the same one.
    const unsigned part = (tile / kColumnTiles + (Conv::kPhases > 1 ? row_tile : 0)) % Conv::kParts;
    return {int(tile), split, int(part), int(tile % kColumnTiles),
            (Conv::kWgrad ? 0 : args.first_pixel) + Index(row_tile) * kTileRows};
  }
};

// A kernel's fan-in says how split-K sums are added: by a reduction tree, or in one of these ways.
constexpr int kUnsplit = 1;
constexpr int kTwoPass = 0;  // each stores a copy of dw, for another kernel to add

// The steps along K that one split takes.
struct StepRange {
  int first, count;

  template <int kFanIn>
  PYCNN_INLINE static StepRange share(int steps, int split, int splits) {
    if constexpr (kFanIn == kUnsplit) return {0, steps};
    const int each = unsigned(steps) / splits, extra = steps - each * splits;
    return {split * each + min(split, extra), each + (split < extra)};
  }
};

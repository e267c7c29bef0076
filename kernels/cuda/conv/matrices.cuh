// The operands of each pass, seen as matrices. All convolution indexing of the GEMM is here.
//
// A view is made of lines, along which memory is contiguous in runs of kRun elements. Element
// (i, j) is at the place `line(i) + spot(j)` of its `tensor`, and is zero if that lies outside.
#pragma once

#include "tensors.cuh"

struct PlainView {
  static constexpr bool kRereads = false;  // one block reads an element several times
  static constexpr int kOnesAt = -1;       // the spot, if any, at which every line holds 1
};

// A line for each pixel of the grid, holding the window there. Summed over pixels against dy, a
// further column of ones gives the gradient of the bias.
template <class S>
struct Patches : PlainView {
  using Index = typename S::Index;
  static constexpr int kRun = run_of<typename S::T>(S::kSourceChannels);
  static constexpr bool kRereads = S::kTaps > S::kPhases;
  static constexpr int kOnesAt = S::kWgrad && S::kLayer.bias ? S::kFilterSize : -1;

  const S& sweep;
  Source<S> tensor;

  PYCNN_INLINE explicit Patches(const S& sweep) : sweep(sweep), tensor(source_of(sweep)) {}

  PYCNN_INLINE Place<Index> line(Index i) const { return window_corner(sweep, sweep.pixel_at(i)); }

  PYCNN_INLINE Place<Index> spot(int j) const {
    const Tap tap = sweep.tap_at(j);
    return tensor.at(0, tap.row * S::Rows::kDilation, tap.col * S::Cols::kDilation, tap.channel)
        .only_if(j < sweep.window_size());
  }
};

// Lines `first` to `end` of a matrix, whose tiles start at multiples of kGrain along them.
template <class T, class Index, int kWidth, int kGrain = kWidth>
struct Matrix : PlainView {
  static constexpr int kRun = run_of<T>(kGrain);

  Images<T, Index, 1, 1, kWidth> tensor;
  Index first, end;

  PYCNN_INLINE Place<Index> line(Index i) const {
    return tensor.at(i - first, 0, 0, 0).only_if(i < end);
  }
  PYCNN_INLINE Place<Index> spot(int j) const { return tensor.at(0, 0, 0, j).only_if(j < kWidth); }
};

// im2col writes out the patches of a launch's pixels part by part, in aligned lines this long.
template <class S, int kPack = kPackWidth<typename S::T>>
constexpr int kUnrolledPitch = ceil_div(S::kMostWindow + (Patches<S>::kOnesAt >= 0), kPack) * kPack;

template <bool kUnrolled, class S>
PYCNN_INLINE auto patches_of(const S& sweep, const typename S::T* columns, int part) {
  const auto first = sweep.args.first_pixel, pixels = sweep.args.pixels;
  using Columns = Matrix<typename S::T, typename S::Index, kUnrolledPitch<S>>;
  if constexpr (kUnrolled)
    return Columns{{}, {columns + part * pixels * kUnrolledPitch<S>}, first, first + pixels};
  else
    return Patches<S>(sweep);
}

// For forward: a line for each of the group's filters.
template <class S>
PYCNN_INLINE auto filters(const S& sweep) {
  using Index = typename S::Index;
  const auto* first = sweep.args.data.w + Index(sweep.group) * S::kGroupK * S::kFilterSize;
  return Matrix<typename S::T, Index, S::kFilterSize>{{}, {first}, 0, S::kGroupK};
}

// For dgrad: a line for each element of the mirrored window, holding the group's input channels.
// This is w as it is stored, so nothing needs repacking.
template <class S>
struct MirroredFilters : PlainView {
  using Index = typename S::Index;
  static constexpr int kRun = run_of<typename S::T>(S::kGroupC);

  const S& sweep;
  Images<typename S::T, Index, 1, 1, 1> tensor;

  PYCNN_INLINE explicit MirroredFilters(const S& sweep) : sweep(sweep), tensor{sweep.args.data.w} {}

  PYCNN_INLINE Place<Index> line(int i) const {
    return tensor.at(sweep.weight_offset(sweep.tap_at(i), 0), 0, 0, 0)
        .only_if(i < sweep.window_size());
  }
  PYCNN_INLINE Place<Index> spot(int j) const {
    return tensor.at(0, 0, 0, j).only_if(j < S::kGroupC);
  }
};

// For wgrad: a line of dy for each pixel of the grid. A box is one pixel, or one pool window.
template <class S>
struct PixelGradients : PlainView {
  using Index = typename S::Index;
  static constexpr int kRun = run_of<typename S::T>(S::kGroupK);
  static constexpr bool kRereads = S::kLayer.pool;
  static constexpr int kSide = S::kLayer.pool ? 2 : 1;
  static_assert(S::kLayer.box.rows == kSide && S::kBoxPixels == kSide * kSide);

  const S& sweep;
  Images<typename S::T, Index, kSide, kSide, S::kLayer.k, S::kLayer.pool> tensor;

  PYCNN_INLINE explicit PixelGradients(const S& sweep)
      : sweep(sweep), tensor{sweep.args.data.dy, sweep.args.data.dy_mask} {}

  PYCNN_INLINE Place<Index> line(Index i) const {
    const int inner = i & (S::kBoxPixels - 1);
    return tensor.at(i >> 2 * (kSide - 1), inner / kSide, inner % kSide, sweep.group * S::kGroupK)
        .only_if(i < sweep.args.first_pixel + sweep.args.pixels);
  }
  PYCNN_INLINE Place<Index> spot(int j) const {
    return tensor.at(0, 0, 0, j).only_if(j < S::kGroupK);
  }
};

template <class A, class B>
struct Factors {
  A a;
  B b;
};

template <class S, class Windows>
PYCNN_INLINE auto factors(const S& sweep, const Windows& patches) {
  if constexpr (S::kForward)
    return Factors<Windows, decltype(filters(sweep))>{patches, filters(sweep)};
  else if constexpr (S::kDgrad)
    return Factors<Windows, MirroredFilters<S>>{patches, MirroredFilters<S>(sweep)};
  else
    return Factors<PixelGradients<S>, Windows>{PixelGradients<S>(sweep), patches};
}

// 16 bytes of one of a view's lines, gathered run by run.
template <class T, class View>
struct Chunk {
  using Tensor = decltype(View::tensor);
  using At = decltype(Tensor::at(0, 0, 0, 0));
  static constexpr int kRun = View::kRun, kRuns = kPackWidth<T> / kRun;

  // Where a chunk lies along any line.
  struct Spots {
    int first;
    At runs[kRuns];

    PYCNN_INLINE Spots(const View& view, int first) : first(first) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) runs[i] = view.spot(first + i * kRun).settled();
    }

    PYCNN_INLINE bool holds_ones(int run) const {
      return View::kOnesAt >= 0 && run == View::kOnesAt / kRun % kRuns &&
             first + run * kRun == View::kOnesAt;
    }
  };

  typename Tensor::template Fetched<kRun> runs[kRuns];

  PYCNN_INLINE static Pack<T, kRun> ones() {
    return Pack<T, kRun>::of(Vec<Accumulator<T>, kRun>(1));
  }

  PYCNN_INLINE void fetch(const Tensor& tensor, At line, const Spots& spots) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const auto outside = spots.holds_ones(i) ? ones() : Pack<T, kRun>{};
      runs[i] = tensor.template fetch<kRun>(line + spots.runs[i], outside);
    }
  }

  PYCNN_INLINE Pack<T> arrived() const {
    Vec<Pack<T, kRun>, kRuns> whole;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) whole[i] = runs[i].arrived();
    return bit_cast<Pack<T>>(whole);
  }
};

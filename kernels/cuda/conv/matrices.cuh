// The operands of each pass, seen as matrices. All convolution indexing of the GEMM is here.
//
// A view is made of lines, along which memory is contiguous in vectors of kVectorWidth elements.
// Element (i, j) is at the place `line(i) + spot(j)` of its `tensor`, and is zero if that lies
// outside.
#pragma once

#include "tensors.cuh"

struct PlainView {
  static constexpr bool kRereads = false;  // one block reads an element several times
  static constexpr int kOnesAt = -1;       // the spot, if any, at which every line holds 1
};

// A line for each pixel of the grid, holding the window there. Summed over pixels against dy, a
// further column of ones gives the gradient of the bias.
template <class Conv>
struct Patches : PlainView {
  using Index = typename Conv::Index;
  static constexpr int kVectorWidth = vector_width<typename Conv::T>(Conv::kSourceChannels);
  static constexpr bool kRereads = Conv::kTaps > Conv::kPhases;
  static constexpr int kOnesAt = Conv::kWgrad && Conv::kLayer.bias ? Conv::kFilterSize : -1;

  const Conv& geometry;
  Source<Conv> tensor;

  PYCNN_INLINE explicit Patches(const Conv& geometry)
      : geometry(geometry), tensor(source_of(geometry)) {}

  PYCNN_INLINE Place<Index> line(Index i) const {
    return window_corner(geometry, geometry.pixel_at(i));
  }

  PYCNN_INLINE Place<Index> spot(int j) const {
    const Tap tap = geometry.tap_at(j);
    return tensor
        .at(0, tap.row * Conv::Rows::kDilation, tap.col * Conv::Cols::kDilation, tap.channel)
        .only_if(j < geometry.window_size());
  }
};

// Lines `first` to `end` of a matrix, whose tiles start at multiples of kGrain along them.
template <class T, class Index, int kWidth, int kGrain = kWidth>
struct Matrix : PlainView {
  static constexpr int kVectorWidth = vector_width<T>(kGrain);

  Images<T, Index, 1, 1, kWidth> tensor;
  Index first, end;

  PYCNN_INLINE Place<Index> line(Index i) const {
    return tensor.at(i - first, 0, 0, 0).only_if(i < end);
  }
  PYCNN_INLINE Place<Index> spot(int j) const { return tensor.at(0, 0, 0, j).only_if(j < kWidth); }
};

// im2col writes out the patches of a launch's pixels part by part, in aligned lines this long.
template <class Conv, int kPack = kPackWidth<typename Conv::T>>
constexpr int kUnrolledPitch =
    ceil_div(Conv::kMaxWindow + (Patches<Conv>::kOnesAt >= 0), kPack) * kPack;

template <bool kUnrolled, class Conv>
PYCNN_INLINE auto patches_of(const Conv& geometry, const typename Conv::T* columns, int part) {
  const auto first = geometry.args.first_pixel, pixels = geometry.args.pixels;
  using Columns = Matrix<typename Conv::T, typename Conv::Index, kUnrolledPitch<Conv>>;
  if constexpr (kUnrolled)
    return Columns{{}, {columns + part * pixels * kUnrolledPitch<Conv>}, first, first + pixels};
  else
    return Patches<Conv>(geometry);
}

// For forward: a line for each of the group's filters.
template <class Conv>
PYCNN_INLINE auto filters(const Conv& geometry) {
  using Index = typename Conv::Index;
  const auto* first =
      geometry.args.data.w + Index(geometry.group) * Conv::kGroupK * Conv::kFilterSize;
  return Matrix<typename Conv::T, Index, Conv::kFilterSize>{{}, {first}, 0, Conv::kGroupK};
}

// For dgrad: a line for each element of the mirrored window, holding the group's input channels.
// This is w as it is stored, so nothing needs repacking.
template <class Conv>
struct MirroredFilters : PlainView {
  using Index = typename Conv::Index;
  static constexpr int kVectorWidth = vector_width<typename Conv::T>(Conv::kGroupC);

  const Conv& geometry;
  Images<typename Conv::T, Index, 1, 1, 1> tensor;

  PYCNN_INLINE explicit MirroredFilters(const Conv& geometry)
      : geometry(geometry), tensor{geometry.args.data.w} {}

  PYCNN_INLINE Place<Index> line(int i) const {
    return tensor.at(geometry.weight_offset(geometry.tap_at(i), 0), 0, 0, 0)
        .only_if(i < geometry.window_size());
  }
  PYCNN_INLINE Place<Index> spot(int j) const {
    return tensor.at(0, 0, 0, j).only_if(j < Conv::kGroupC);
  }
};

// For wgrad: a line of dy for each pixel of the grid.
template <class Conv>
struct PixelGradients : PlainView {
  using Index = typename Conv::Index;
  static constexpr int kVectorWidth = vector_width<typename Conv::T>(Conv::kGroupK);
  static constexpr bool kRereads = Conv::kLayer.pool;
  static constexpr int kSide = Conv::kLayer.pool ? 2 : 1;
  // Boxes of one pixel, or one pool window, come in the order in which dy is stored.
  static constexpr bool kInOrder = Conv::kLayer.box.images == 1;
  static_assert(Conv::kLayer.box.rows == kSide && Conv::kLayer.box.cols == kSide);

  const Conv& geometry;
  Conditional<kInOrder, Images<typename Conv::T, Index, kSide, kSide, Conv::kLayer.k, kSide == 2>,
              Gradients<Conv>>
      tensor;

  PYCNN_INLINE explicit PixelGradients(const Conv& geometry)
      : geometry(geometry), tensor{geometry.args.data.dy, geometry.args.data.dy_mask} {}

  PYCNN_INLINE Place<Index> line(Index i) const {
    const int channel = geometry.group * Conv::kGroupK;
    if constexpr (!kInOrder) {
      const Pixel<Index> pixel = geometry.pixel_at(i);
      return tensor.at(pixel.image, pixel.row, pixel.col, channel).only_if(pixel.real);
    }
    const int inner = i & (kSide * kSide - 1);
    return tensor.at(i >> 2 * (kSide - 1), inner / kSide, inner % kSide, channel)
        .only_if(i < geometry.args.first_pixel + geometry.args.pixels);
  }
  PYCNN_INLINE Place<Index> spot(int j) const {
    return tensor.at(0, 0, 0, j).only_if(j < Conv::kGroupK);
  }
};

template <class A, class B>
struct Factors {
  A a;
  B b;
};

template <class Conv, class Windows>
PYCNN_INLINE auto factors(const Conv& geometry, const Windows& patches) {
  if constexpr (Conv::kForward)
    return Factors<Windows, decltype(filters(geometry))>{patches, filters(geometry)};
  else if constexpr (Conv::kDgrad)
    return Factors<Windows, MirroredFilters<Conv>>{patches, MirroredFilters<Conv>(geometry)};
  else
    return Factors<PixelGradients<Conv>, Windows>{PixelGradients<Conv>(geometry), patches};
}

// 16 bytes of one of a view's lines, gathered vector by vector.
template <class T, class View>
struct Chunk {
  using Tensor = decltype(View::tensor);
  using At = decltype(Tensor::at(0, 0, 0, 0));
  static constexpr int kVectorWidth = View::kVectorWidth, kVectors = kPackWidth<T> / kVectorWidth;

  // Where a chunk lies along any line.
  struct Spots {
    int first;
    At vectors[kVectors];

    PYCNN_INLINE Spots(const View& view, int first) : first(first) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[i] = view.spot(first + i * kVectorWidth).settled();
    }

    PYCNN_INLINE bool holds_ones(int vector) const {
      return View::kOnesAt >= 0 && vector == View::kOnesAt / kVectorWidth % kVectors &&
             first + vector * kVectorWidth == View::kOnesAt;
    }
  };

  typename Tensor::template Fetched<kVectorWidth> vectors[kVectors];

  PYCNN_INLINE static Pack<T, kVectorWidth> ones() {
    return Pack<T, kVectorWidth>::of(Vec<Accumulator<T>, kVectorWidth>(1));
  }

  PYCNN_INLINE void fetch(const Tensor& tensor, At line, const Spots& spots) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto outside = spots.holds_ones(i) ? ones() : Pack<T, kVectorWidth>{};
      vectors[i] = tensor.template fetch<kVectorWidth>(line + spots.vectors[i], outside);
    }
  }

  PYCNN_INLINE Pack<T> arrived() const {
    Vec<Pack<T, kVectorWidth>, kVectors> whole;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) whole[i] = vectors[i].arrived();
    return bit_cast<Pack<T>>(whole);
  }
};

// Reading the operands: zeros outside an image, and a pooled gradient as if it had been unpooled.
#pragma once

#include "../ptx.cuh"
#include "geometry.cuh"

// A position in a tensor. Places add up, so the part that a loop leaves alone is computed once.
template <class Index>
struct Place {
  Index offset;
  int row, col;

  PYCNN_INLINE Place operator+(Place other) const {
    return {offset + other.offset, row + other.row, col + other.col};
  }

  PYCNN_INLINE Place settled() const { return {opaque(offset), row, col}; }

  // Unless `real`, a place so far above every image that no sum comes back inside.
  PYCNN_INLINE Place only_if(bool real) const { return {offset, real ? row : -(1 << 30), col}; }
};

// N elements on their way from global memory. Nothing waits for them until `arrived`.
template <class T, int N, bool kPooled>
struct Fetch {
  Pack<T, N> values;
  Pack<unsigned char, N> winners;  // of each element's pool window
  int tap;                         // the pixel of that window which is wanted

  PYCNN_INLINE Pack<T, N> arrived() const {
    if constexpr (!kPooled) {
      return values;
    } else if constexpr (kIsHalf<T> && N >= 4) {
      auto pairs = bit_cast<Vec<unsigned, N / 2>>(values);
#pragma unroll
      for (int i = 0; i < N / 4; ++i) {
        // A byte keeps its sign bit just where the winner is the tap.
        const unsigned four = bit_cast<Vec<unsigned, N / 4>>(winners).lane[i];
        const unsigned won = 0x80808080u - (four ^ tap * 0x01010101u);
        pairs[2 * i] &= prmt(won, 0x9988);
        pairs[2 * i + 1] &= prmt(won, 0xbbaa);
      }
      return bit_cast<Pack<T, N>>(pairs);
    } else {
      auto elements = bit_cast<Vec<T, N>>(values);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (bit_cast<Vec<unsigned char, N>>(winners).lane[i] != tap) elements[i] = T{};
      }
      return bit_cast<Pack<T, N>>(elements);
    }
  }
};

// Dense NHWC images. Pooled ones store a value and a mask for each whole 2x2 window.
// A matrix is a batch of 1x1 images.
template <class T, class Index, int kHeight, int kWidth, int kChannels, bool kIsPooled = false>
struct Images {
  static constexpr bool kPooled = kIsPooled;
  static constexpr int kShrink = kPooled ? 2 : 1;
  static constexpr int kRows = kHeight / kShrink, kCols = kWidth / kShrink;  // as stored
  template <int N>
  using Fetched = Fetch<T, N, kPooled>;

  const T* data;
  const unsigned char* mask;

  PYCNN_INLINE static Place<Index> at(Index image, int row, int col, int channel) {
    const Index within = kPooled ? 0 : Index(row) * kCols + col;
    return {(image * kRows * kCols + within) * kChannels + channel, row, col};
  }

  PYCNN_INLINE static bool holds(Place<Index> place) {
    return (unsigned(place.row) < kRows * kShrink) & (unsigned(place.col) < kCols * kShrink);
  }

  template <int N>
  PYCNN_INLINE Fetched<N> fetch(Place<Index> place, Pack<T, N> outside = {}) const {
    return fetch_if<N>(holds(place), place, 0, outside);
  }

  // The N elements that lie `further` on from a place.
  template <int N>
  PYCNN_INLINE Fetched<N> fetch_if(bool inside, Place<Index> place, int further,
                                   Pack<T, N> outside = {}) const {
    Fetched<N> fetched{outside};
    Index offset = place.offset;
    if constexpr (kPooled) {
      offset += (Index(place.row >> 1) * kCols + (place.col >> 1)) * kChannels;
      fetched.tap = (place.row & 1) * 2 + (place.col & 1);
    }
    const T* values = data + offset;
    if (inside) {
      fetched.values = Pack<T, N>::load(values + further);
      if constexpr (kPooled)
        fetched.winners = Pack<unsigned char, N>::load(mask + offset + further);
    }
    return fetched;
  }

  template <int N>
  PYCNN_INLINE Vec<Accumulator<T>, N> read(Place<Index> place) const {
    return fetch<N>(place).arrived().values();
  }
};

template <class Conv>
using Inputs = Images<typename Conv::T, typename Conv::Index, Conv::kLayer.window.rows.size,
                      Conv::kLayer.window.cols.size, Conv::kLayer.c>;

template <class Conv>
using Gradients = Images<typename Conv::T, typename Conv::Index, Conv::kLayer.window.rows.out,
                         Conv::kLayer.window.cols.out, Conv::kLayer.k, Conv::kLayer.pool>;

// The images that the window slides over.
template <class Conv>
using Source = Conditional<Conv::kDgrad, Gradients<Conv>, Inputs<Conv>>;

template <class Conv>
PYCNN_INLINE Source<Conv> source_of(const Conv& geometry) {
  return {Conv::kDgrad ? geometry.args.data.dy : geometry.args.data.x, geometry.args.data.dy_mask};
}

// The source's place under the window's first element, when the window is at `pixel`.
template <class Conv, class Index>
PYCNN_INLINE Place<Index> window_corner(const Conv& geometry, Pixel<Index> pixel) {
  return Source<Conv>::at(pixel.image, geometry.rows.start(pixel.row),
                          geometry.cols.start(pixel.col), geometry.group * Conv::kSourceChannels)
      .only_if(pixel.real);
}

// Stores adjacent elements of y or dx. Their `offset` is as if the result were not transposed.
template <Transposition kMatrix, class T, class Index, class Real, int N>
PYCNN_INLINE void store_result(T* result, Index offset, const Vec<Real, N>& values) {
  if constexpr (kMatrix.rows == 1) {
    Lanes<Real, N>::store(result + offset, values);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const unsigned within = (offset + i) % (kMatrix.rows * kMatrix.cols);
      const int turned = within % kMatrix.cols * kMatrix.rows + within / kMatrix.cols;
      result[offset + i - Index(within) + turned] = T(values[i]);
    }
  }
}

// The widest vector that is always aligned, within pixels of so many channels.
template <class T>
PYCNN_INLINE constexpr int vector_width(int channels) {
  return gcd(channels, kPackWidth<T>);
}

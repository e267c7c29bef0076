// Winograd convolution for square filters of kTaps = 3 or 5 at stride 1. A 6x6 patch of input gives
// a cell of 4x4 or 2x2 outputs through 36 independent matrix products, one for each pair of points.
// The `patches` window has 6 taps, and the cell's side as its stride.
//
// Where that would be inexact, the same kernels multiply directly: around an outlier (see
// magnitudes.h), and where quantising would show (see winograd_noise.h).
#pragma once

#include "magnitudes.h"
#include "multiply.h"
#include "winograd_cells.h"

namespace VARIANT {

constexpr int kProducts = kPoints * kPoints;
constexpr int side_of(int taps) { return kPoints + 1 - taps; }

// Hides a value from the optimiser. Otherwise a loop over patches would keep an address for each of
// their pixels and points, far more than there are registers.
template <class T>
PYCNN_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A vector of channels of each pixel (i, j) of the patch that starts at `corner`.
PYCNN_INLINE auto pixels_from(const Stored* corner, Index down, Index across) {
  return [corner = opaque(corner), down = opaque(down), across = opaque(across)](int i, int j) {
    return Lanes(kLanes).load(opaque(corner + j * across) + i * down);
  };
}

// 36 matrices.
template <class T>
struct Planes {
  Index row_stride, plane_stride;
  T* data;

  // An odd number of lines keeps the planes from all falling into one set of the cache.
  Planes(Scratch& scratch, Index rows, Index columns, Index sets = 1)
      : row_stride(round_up(columns, kLanes)),
        plane_stride(round_up(rows * row_stride, kLine) | kLine),
        data(scratch.take<T>(sets * kProducts * plane_stride)) {}

  T* plane(Index product) const { return data + product * plane_stride; }

  // Where that element of the plane of each pair of points (i, j) lies.
  PYCNN_INLINE auto places(Index offset) const {
    return [first = opaque(data + offset), stride = opaque(plane_stride)](int i, int j) {
      return opaque(first + i * kPoints * stride) + j * stride;
    };
  }

  Planes moved(Index offset) const {
    Planes planes = *this;
    planes.data += offset;
    return planes;
  }

 private:
  static constexpr Index kLine = kLineBytes / sizeof(T);
};

// Offsets from -1/2 to 1/2, spread evenly over any run of places along a sum.
PYCNN_INLINE Vec dither_at(Vec places) {
  const Vec turns = places * Vec(0.618034), whole(0x1.8p23);
  return (turns - ((turns + whole) - whole)) * Vec(0.999);
}

// A transform_square whose results are ready to be quantised. Equal values would round alike, so
// that their errors added up instead of cancelling. To part them, each place along the sum is
// scaled by exp(dither / 16), which the other factor undoes by passing the opposite dither. That is
// too little for values of a few quanta, so to those the dither is also added.
template <size_t n, class Transform, class Get, class Put>
PYCNN_INLINE void transform_scaled(Transform transform, const PerPoint& gains, Vec scale,
                                   Vec dither, Get get, Put put) {
  constexpr Real kFewQuanta = 32;
  const Vec exponent = dither * Vec(1. / 16);
  scale = scale * (Vec(1) + exponent + exponent * exponent * Vec(0.5));
  transform_square<n>(transform, get, [&](int i, int j, Vec value) {
    if (!kNarrow) return put(i, j, value);
    const Vec factor = scale * Vec(1 / (gains[i] * gains[j]));
    if (i + j == 0)
      dither = select(fast_max(value, -value) * factor < Vec(kFewQuanta), dither, Vec(0));
    put(i, j, value * factor + dither);
  });
}

#define FOR_BOTH_SIZES(name) KERNEL_AS(#name "_3", name<3>), KERNEL_AS(#name "_5", name<5>)

}  // namespace VARIANT

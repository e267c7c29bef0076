// One warp's kRows x kCols of a matrix product, on tensor cores or by FMA.
//
// Both kinds `load` a slab of kSlab terms from the shared tiles into registers, `add` its product
// to their sums, and in the end show those to a visitor as (row, column, adjacent values).
#pragma once

#include "loader.cuh"

// 16 rows or columns by 32 bytes of depth, as mma.sync wants them: four 8 x 16-byte quarters.
// The second register lies across from the first in A, but deeper than it in B.
template <class Tile, bool kIsB>
struct FragmentReader {
  using T = typename Tile::T;
  static constexpr int kHalfDepth = kPackWidth<T>;
  // ldmatrix can transpose only 16-bit elements.
  static constexpr bool kByMatrix = Tile::kAlongDepth || kIsHalf<T>;

  int own;

  PYCNN_INLINE static int quarter(int number) {
    const int across = kIsB ? number / 2 : number % 2, deeper = kIsB ? number % 2 : number / 2;
    return Tile::offset(8 * across, kHalfDepth * deeper);
  }

  PYCNN_INLINE FragmentReader(int across, int depth) {
    const int lane = threadIdx.x % kWarp;
    const int inner = kByMatrix ? quarter(lane / 8) ^ Tile::swizzled(lane % 8, 0)
                                : Tile::offset(lane / 4, lane % 4);
    own = opaque(Tile::offset(across, depth) ^ inner);
  }

  PYCNN_INLINE uint4 read(const char* tile, int across, int depth) const {
    const int corner = Tile::offset(across, depth);
    Vec<unsigned, 4> words;
    if constexpr (kByMatrix)
      words = bit_cast<Vec<unsigned, 4>>(
          ldmatrix_x4<!Tile::kAlongDepth>(Tile::joined(tile, own, corner)));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (!kByMatrix)
        words[i] = *reinterpret_cast<const unsigned*>(Tile::joined(tile, own, corner ^ quarter(i)));
      if constexpr (!kIsHalf<T>) words[i] = cvt_tf32(words[i]);
    }
    return bit_cast<uint4>(words);
  }
};

// Shows a lane's four sums of the 16 x 8 at (row, col); mma.sync and wgmma lay them out alike.
template <class Visit>
PYCNN_INLINE void show_fragment(const float* sums, int row, int col, Visit visit) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vec<float, 2> pair;
    pair[0] = sums[2 * half], pair[1] = sums[2 * half + 1];
    visit(row + 8 * half + lane / 4, col + lane % 4 * 2, pair);
  }
}

template <class TileA, class TileB, int kRows, int kCols>
struct TensorCoreProduct {
  using T = typename TileA::T;
  using Shown = Vec<float, 2>;
  static constexpr int kSlab = 32 / sizeof(T);
  struct Slab {
    uint4 a[kRows / 16], b[kCols / 16];
  };

  FragmentReader<TileA, false> a;
  FragmentReader<TileB, true> b;
  float sums[kRows / 16][kCols / 8][4] = {};

  PYCNN_INLINE TensorCoreProduct(int row, int col, int depth) : a(row, depth), b(col, depth) {}

  PYCNN_INLINE Slab load(const char* tile_a, const char* tile_b, int depth) const {
    Slab slab;
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) slab.a[i] = a.read(tile_a, 16 * i, depth);
#pragma unroll
    for (int j = 0; j < kCols / 16; ++j) slab.b[j] = b.read(tile_b, 16 * j, depth);
    return slab;
  }

  PYCNN_INLINE void add(const Slab& slab) {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kCols / 16; ++j) {
        mma_sync<T>(sums[i][2 * j], slab.a[i], {slab.b[j].x, slab.b[j].y});
        mma_sync<T>(sums[i][2 * j + 1], slab.a[i], {slab.b[j].z, slab.b[j].w});
      }
    }
  }

  template <class Visit>
  PYCNN_INLINE void show(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) show_fragment(sums[i][j], 16 * i, 8 * j, visit);
    }
  }
};

// A thread's share of kExtent rows or columns, which kLanes lanes divide among them. It takes them
// in runs where they are adjacent in shared memory, and else reads both terms of a slab at once.
template <class Tile, int kExtent, int kLanes>
struct LaneReader {
  using T = typename Tile::T;
  using Real = Accumulator<T>;
  static constexpr int kCount = kExtent / kLanes;
  static constexpr int kRun = Tile::kAlongDepth ? 1 : lesser(kCount, kPackWidth<T>);

  int first, own;

  PYCNN_INLINE LaneReader(int lane, int across, int depth)
      : first(lane * kRun), own(opaque(Tile::offset(across + first, depth))) {}

  // How far the thread's row or column i lies from its first.
  PYCNN_INLINE static int distance(int i) { return i / kRun * kRun * kLanes + i % kRun; }

  PYCNN_INLINE void read(const char* tile, int depth, Real (&values)[2][kCount]) const {
    const auto at = [&](int i, int term) {
      const int offset = Tile::offset(distance(i), depth + term);
      return reinterpret_cast<const T*>(Tile::joined(tile, own, offset));
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int term = 0; term < 2; ++term) {
        if constexpr (Tile::kAlongDepth)
          values[term][i] = Lanes<Real, 2>::load(at(i, 0))[term];
        else
          values[term][i] = Lanes<Real, kRun>::load(at(i - i % kRun, term))[i % kRun];
      }
    }
  }
};

template <class TileA, class TileB, int kRows, int kCols>
struct FmaProduct {
  using Real = Accumulator<typename TileA::T>;
  using Shown = Vec<Real, 1>;
  static constexpr int kSlab = 2, kDown = kRows / 4, kAcross = kCols / 8;
  struct Slab {
    Real a[kSlab][kDown], b[kSlab][kAcross];
  };

  LaneReader<TileA, kRows, 4> a;
  LaneReader<TileB, kCols, 8> b;
  Real sums[kDown][kAcross] = {};

  PYCNN_INLINE FmaProduct(int row, int col, int depth)
      : a(threadIdx.x / 8 % 4, row, depth), b(threadIdx.x % 8, col, depth) {}

  PYCNN_INLINE Slab load(const char* tile_a, const char* tile_b, int depth) const {
    Slab slab;
    a.read(tile_a, depth, slab.a);
    b.read(tile_b, depth, slab.b);
    return slab;
  }

  PYCNN_INLINE void add(const Slab& slab) {
#pragma unroll
    for (int term = 0; term < kSlab; ++term) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
#pragma unroll
        for (int j = 0; j < kAcross; ++j) sums[i][j] += slab.a[term][i] * slab.b[term][j];
      }
    }
  }

  template <class Visit>
  PYCNN_INLINE void show(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        visit(a.first + a.distance(i), b.first + b.distance(j), Shown(sums[i][j]));
    }
  }
};

// One warp's kRows x kCols of a matrix product, on tensor cores or by FMA.
//
// Both kinds `load` a k-fragment of kFragmentK terms from the shared tiles into registers, and
// `add` its product to their sums. `for_each_accumulator` visits (row, column, adjacent sums).
#pragma once

#include "loader.cuh"

// 16 rows or columns by 32 bytes of K, as mma.sync wants them: four 8 x 16-byte quarters.
// The second register lies across from the first in A, but further along K in B.
template <class Tile, bool kIsB>
struct FragmentReader {
  using T = typename Tile::T;
  static constexpr int kHalfK = kPackWidth<T>;
  // ldmatrix can transpose only 16-bit elements.
  static constexpr bool kByMatrix = Tile::kKMajor || kIsHalf<T>;

  int own;

  PYCNN_INLINE static int quarter(int number) {
    const int across = kIsB ? number / 2 : number % 2, along_k = kIsB ? number % 2 : number / 2;
    return Tile::offset(8 * across, kHalfK * along_k);
  }

  PYCNN_INLINE FragmentReader(int across, int k) {
    const int lane = threadIdx.x % kWarp;
    const int inner = kByMatrix ? quarter(lane / 8) ^ Tile::swizzled(lane % 8, 0)
                                : Tile::offset(lane / 4, lane % 4);
    own = opaque(Tile::offset(across, k) ^ inner);
  }

  PYCNN_INLINE uint4 read(const char* tile, int across, int k) const {
    const int corner = Tile::offset(across, k);
    if constexpr (kByMatrix) {
      return ldmatrix_x4<!Tile::kKMajor>(Tile::joined(tile, own, corner));
    } else {
      Vec<unsigned, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = *reinterpret_cast<const unsigned*>(Tile::joined(tile, own, corner ^ quarter(i)));
      return bit_cast<uint4>(words);
    }
  }
};

// Visits a lane's four sums of the 16 x 8 at (row, col); mma.sync and wgmma lay them out alike.
template <class Visit>
PYCNN_INLINE void for_each_in_fragment(const float* sums, int row, int col, Visit visit) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vec<float, 2> pair;
    pair[0] = sums[2 * half], pair[1] = sums[2 * half + 1];
    visit(row + 8 * half + lane / 4, col + lane % 4 * 2, pair);
  }
}

// The first or second half of a fragment of B, as `which` is even or odd.
PYCNN_INLINE uint2 eight_columns(uint4 b, int which) {
  return which % 2 ? uint2{b.z, b.w} : uint2{b.x, b.y};
}

template <class T, int kRows, int kCols>
struct TensorCoreSums {
  using Accumulators = Vec<float, 2>;
  static constexpr int kFragmentK = 32 / sizeof(T);
  struct KFragment {
    uint4 a[kRows / 16], b[kCols / 16];
  };

  float sums[kRows / 16][kCols / 8][4] = {};

  // From functions that read the 16 rows, or columns, from a given one on.
  template <class ReadA, class ReadB>
  PYCNN_INLINE static KFragment fragment(ReadA read_a, ReadB read_b) {
    KFragment fragment;
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) fragment.a[i] = read_a(16 * i);
#pragma unroll
    for (int j = 0; j < kCols / 16; ++j) fragment.b[j] = read_b(16 * j);
    return fragment;
  }

  PYCNN_INLINE void add(const KFragment& fragment) {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j)
        mma_sync<T>(sums[i][j], fragment.a[i], eight_columns(fragment.b[j / 2], j));
    }
  }

  template <class Visit>
  PYCNN_INLINE void for_each_accumulator(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) for_each_in_fragment(sums[i][j], 16 * i, 8 * j, visit);
    }
  }
};

// A float32 fragment as high + low / kLowScale, both in TF32.
struct TwoTf32 {
  // Without it, the low part of a value under 1e-35 would fall below TF32's range.
  static constexpr float kLowScale = 512;
  uint4 high, low;

  TwoTf32() = default;
  PYCNN_INLINE explicit TwoTf32(uint4 fragment) {
    constexpr unsigned kDropped = 0x1fff;
    auto kept = bit_cast<Vec<unsigned, 4>>(fragment);
    auto rest = bit_cast<Vec<float, 4>>(fragment);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Rounds to odd, which makes no tiny value zero, and no NaN or huge value infinite.
      kept[i] = (kept[i] | (kept[i] & kDropped) + kDropped) & ~kDropped;
      rest[i] = (rest[i] - __uint_as_float(kept[i])) * kLowScale;
    }
    high = bit_cast<uint4>(kept), low = bit_cast<uint4>(rest);
  }
};

// float32 keeps its precision by three TF32 products (Ootomo and Yokota, 2022).
template <int kRows, int kCols>
struct TripleTf32Sums : TensorCoreSums<float, kRows, kCols> {
  float corrections[kRows / 16][kCols / 8][4] = {};  // the products with a low part

  PYCNN_INLINE void add(const typename TripleTf32Sums::KFragment& fragment) {
    TwoTf32 rows[kRows / 16];
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) rows[i] = TwoTf32(fragment.a[i]);
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      const TwoTf32 cols(fragment.b[j / 2]);
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) {
        mma_sync<float>(corrections[i][j], rows[i].low, eight_columns(cols.high, j));
        mma_sync<float>(corrections[i][j], rows[i].high, eight_columns(cols.low, j));
        // Tensor cores truncate, so they add only one fragment of the large products.
        float part[4] = {};
        mma_sync<float>(part, rows[i].high, eight_columns(cols.high, j));
#pragma unroll
        for (int n = 0; n < 4; ++n) this->sums[i][j][n] += part[n];
      }
    }
  }

  template <class Visit>
  PYCNN_INLINE void for_each_accumulator(Visit visit) const {
    TensorCoreSums<float, kRows, kCols> total = *this;
#pragma unroll
    for (int at = 0; at < kRows * kCols / kWarp; ++at) {
      const int i = at / 4 / (kCols / 8), j = at / 4 % (kCols / 8), n = at % 4;
      // The low part of an infinity is NaN, and its sums need no correcting.
      if (const float correction = corrections[i][j][n]; fabs(correction) < infinity<float>())
        total.sums[i][j][n] += correction * (1 / TwoTf32::kLowScale);
    }
    total.for_each_accumulator(visit);
  }
};

template <class TileA, class TileB, int kRows, int kCols, bool kTriple,
          class Base = Conditional<kTriple, TripleTf32Sums<kRows, kCols>,
                                   TensorCoreSums<typename TileA::T, kRows, kCols>>>
struct TensorCoreProduct : Base {
  FragmentReader<TileA, false> a;
  FragmentReader<TileB, true> b;

  PYCNN_INLINE TensorCoreProduct(int row, int col, int k) : a(row, k), b(col, k) {}

  PYCNN_INLINE auto load(const char* tile_a, const char* tile_b, int k) const {
    return Base::fragment([&](int row) { return as_factor(a.read(tile_a, row, k)); },
                          [&](int col) { return as_factor(b.read(tile_b, col, k)); });
  }

 private:
  PYCNN_INLINE static uint4 as_factor(uint4 words) {
    if constexpr (kIsHalf<typename TileA::T> || kTriple)
      return words;
    else
      return {cvt_tf32(words.x), cvt_tf32(words.y), cvt_tf32(words.z), cvt_tf32(words.w)};
  }
};

// A thread's share of kExtent rows or columns, which kLanes lanes divide among them. It takes them
// as vectors where they are adjacent in shared memory, and else reads both terms of a k-fragment.
template <class Tile, int kExtent, int kLanes>
struct LaneReader {
  using T = typename Tile::T;
  using Real = Accumulator<T>;
  static constexpr int kCount = kExtent / kLanes;
  static constexpr int kVectorWidth = Tile::kKMajor ? 1 : const_min(kCount, kPackWidth<T>);

  int first, own;

  PYCNN_INLINE LaneReader(int lane, int across, int k)
      : first(lane * kVectorWidth), own(opaque(Tile::offset(across + first, k))) {}

  // How far the thread's row or column i lies from its first.
  PYCNN_INLINE static int distance(int i) {
    return i / kVectorWidth * kVectorWidth * kLanes + i % kVectorWidth;
  }

  PYCNN_INLINE void read(const char* tile, int k, Real (&values)[2][kCount]) const {
    const auto at = [&](int i, int term) {
      const int offset = Tile::offset(distance(i), k + term);
      return reinterpret_cast<const T*>(Tile::joined(tile, own, offset));
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int term = 0; term < 2; ++term) {
        if constexpr (Tile::kKMajor)
          values[term][i] = Lanes<Real, 2>::load(at(i, 0))[term];
        else
          values[term][i] =
              Lanes<Real, kVectorWidth>::load(at(i - i % kVectorWidth, term))[i % kVectorWidth];
      }
    }
  }
};

template <class TileA, class TileB, int kRows, int kCols>
struct FmaProduct {
  using Real = Accumulator<typename TileA::T>;
  using Accumulators = Vec<Real, 1>;
  static constexpr int kFragmentK = 2, kDown = kRows / 4, kAcross = kCols / 8;
  struct KFragment {
    Real a[kFragmentK][kDown], b[kFragmentK][kAcross];
  };

  LaneReader<TileA, kRows, 4> a;
  LaneReader<TileB, kCols, 8> b;
  Real sums[kDown][kAcross] = {};

  PYCNN_INLINE FmaProduct(int row, int col, int k)
      : a(threadIdx.x / 8 % 4, row, k), b(threadIdx.x % 8, col, k) {}

  PYCNN_INLINE KFragment load(const char* tile_a, const char* tile_b, int k) const {
    KFragment fragment;
    a.read(tile_a, k, fragment.a);
    b.read(tile_b, k, fragment.b);
    return fragment;
  }

  PYCNN_INLINE void add(const KFragment& fragment) {
#pragma unroll
    for (int term = 0; term < kFragmentK; ++term) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
#pragma unroll
        for (int j = 0; j < kAcross; ++j) sums[i][j] += fragment.a[term][i] * fragment.b[term][j];
      }
    }
  }

  template <class Visit>
  PYCNN_INLINE void for_each_accumulator(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        visit(a.first + a.distance(i), b.first + b.distance(j), Accumulators(sums[i][j]));
    }
  }
};

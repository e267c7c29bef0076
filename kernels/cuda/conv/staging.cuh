// A block's tile of sums in shared memory. Every kernel ends by putting its sums here, however its
// threads held them, so that one epilogue serves all and stores whole vectors of channels.
#pragma once

#include "reduction_tree.cuh"

// All the threads of a block of kCount.
template <int kCount>
struct ThreadBlock : WholeBlock {
  static constexpr int kThreads = kCount;
};

// kSlices partial sums of each element; kCols is a power of two from 8 on.
template <class Real, int kHeight, int kWidth, class Threads, int kSlices = 1>
struct Staging {
  using ThreadGroup = Threads;
  static constexpr int kRows = kHeight, kCols = kWidth, kSize = kRows * kCols;
  static constexpr int kBytes = kSlices * kSize * sizeof(Real);
  static constexpr int kVectorWidth = kPackWidth<Real>;

  Real* sums;

  PYCNN_INLINE explicit Staging(char* shared) : sums(reinterpret_cast<Real*>(shared)) {}

  // Swizzled for both a tensor core's 8 columns of 4 rows and a reader's every other 4 columns.
  PYCNN_INLINE static int index(unsigned row, unsigned col) {
    const unsigned plain = row * kCols + col;
    return plain ^ (plain >> 3 & 4) ^ (row / const_max(32 / kCols, 1) % 4 * 8 & (kCols - 1));
  }

  template <int N>
  PYCNN_INLINE void put(int row, int col, const Vec<Real, N>& values, int slice = 0) const {
    constexpr int kStep = const_min(N, kVectorWidth);
#pragma unroll
    for (int i = 0; i < N / kStep; ++i) {
      Lanes<Real, kStep>::store(sums + slice * kSize + index(row, col + i * kStep),
                                bit_cast<Vec<Vec<Real, kStep>, N / kStep>>(values).lane[i]);
    }
  }

  // As `put`, but down a column.
  template <int N>
  PYCNN_INLINE void put_down(int row, int col, const Vec<Real, N>& values, int slice) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[slice * kSize + index(row + i, col)] = values[i];
  }

  template <int N>
  PYCNN_INLINE Vec<Real, N> get(int row, int col) const {
    constexpr int kStep = const_min(N, kVectorWidth);
    Vec<Vec<Real, kStep>, N / kStep> values;
#pragma unroll
    for (int i = 0; i < N / kStep; ++i)
      values[i] = Lanes<Real, kStep>::load(sums + index(row, col + i * kStep));
    return bit_cast<Vec<Real, N>>(values);
  }

  // For a kernel that puts sums in only some of the elements.
  PYCNN_INLINE void clear() const {
    block_strided_for<ThreadGroup::kThreads, kSlices * kSize>([&](unsigned i) { sums[i] = 0; });
    ThreadGroup::sync();
  }

  // Adds up the slices, and the splits if a tree joins them. True if this block has the total.
  template <int kFanIn>
  PYCNN_INLINE bool total(const ReductionTrees& splits, int tile, int split) const {
    using Vector = Pack<Real>;
    const auto add = [](Vector a, Vector b) { return Vector::of(a.values() + b.values()); };
    constexpr int kVectors = kSize / kVectorWidth;
    Vector* vectors = reinterpret_cast<Vector*>(sums);
    ThreadGroup::sync();
    if constexpr (kSlices > 1) {
      block_strided_for<ThreadGroup::kThreads, kVectors>([&](unsigned i) {
        Vector sum = vectors[i];
#pragma unroll
        for (int slice = 1; slice < kSlices; ++slice) sum = add(sum, vectors[slice * kVectors + i]);
        vectors[i] = sum;
      });
    }
    if constexpr (kFanIn > 1) {
      const auto merge = [&](const Vector(&children)[kFanIn]) {
        return sum_in_order(children, add);
      };
      if (!tree_reduce<ThreadGroup, kVectors, kFanIn>(vectors, splits, tile, split, merge))
        return false;
    }
    if constexpr (kSlices > 1 || kFanIn > 1) ThreadGroup::sync();
    return true;
  }
};

// An operand that is held in shared memory whole, and the copy that fills it.
//
// A view is kRows rows of kRowCells cells, and a cell is kChunks chunks of 16 bytes. The chunk
// that starts at element e of cell x in row r is at the place `line(r) + run(x, e).place` of the
// view's `tensor`. It is contiguous there, in vectors of kVectorWidth elements.
#pragma once

#include "loader.cuh"

template <class Index>
struct Run {
  Place<Index> place;
  unsigned inside;  // a bit for each vector; the others are zeros
};

// The bits of a chunk's vectors that lie from element `first` to `end` of it.
template <int kVectorWidth>
PYCNN_INLINE unsigned vectors_between(int first, int end) {
  const auto below = [](int element) { return 1u << min(max(element, 0), 8) / kVectorWidth; };
  return (below(end) - 1) & -below(first);
}

// A plane holds one chunk of every cell, so ldmatrix reads any 8 adjacent cells without conflicts.
// The planes' pitch spreads 8 chunks that are adjacent in global memory over the banks too.
template <class View>
struct Planes {
  static constexpr int kCells = View::kRows * View::kRowCells, kCount = View::kChunks;
  static constexpr int kSkew = kCount % 2 ? kCount % 8 : 8 / gcd(kCount, 8);
  static constexpr int kPitch = kCells + (kSkew - kCells & 7);
  static constexpr int kBytes = ceil_div(kCount * kPitch, 8) * 128;

  PYCNN_INLINE static int offset(int cell, int chunk) { return (chunk * kPitch + cell) * 16; }
};

// A thread keeps to one chunk of one column of cells, and takes rows in rounds. Whole vectors go by
// cp.async. Others pass through registers, of which about kBudget are held from start to finish.
template <class T, class View, int kThreads, int kBudget>
class PlaneCopy {
  using Tensor = decltype(View::tensor);
  static constexpr int kWidth = View::kVectorWidth, kVectors = kPackWidth<T> / kWidth;
  static constexpr bool kAsync = kHasAsyncCopy && kVectors == 1 && !Tensor::kPooled;
  static constexpr int kPerRow = View::kRowCells * View::kChunks, kRowsAtOnce = kThreads / kPerRow;
  static constexpr int kRounds = ceil_div(View::kRows, kRowsAtOnce);
  static constexpr int kRegisters = const_max(4, kVectors) + Tensor::kPooled * (kVectors + 2);
  static constexpr int kBatches = ceil_div(kRounds, kAsync ? 16 : kBudget / kRegisters);
  static constexpr int kBatch = ceil_div(kRounds, kBatches);

 public:
  PYCNN_INLINE void start(char* planes, const View& view) {
    const auto run = view.run(cell, chunk * kPackWidth<T>);
#pragma unroll 1
    for (int batch = 0; batch < kBatches - 1; ++batch)
      fetch(planes, view, run, batch), store(planes, batch);
    fetch(planes, view, run, kBatches - 1);
  }

  // Other threads may read the planes after this, `await_copies` and a barrier.
  PYCNN_INLINE void finish(char* planes) const { store(planes, kBatches - 1); }

 private:
  unsigned own_row = threadIdx.x / kPerRow;
  unsigned cell = threadIdx.x % kPerRow / View::kChunks, chunk = threadIdx.x % View::kChunks;
  typename Tensor::template Fetched<kWidth> held[kBatch][kVectors];

  PYCNN_INLINE unsigned row(int batch, int round) const {
    return own_row + (batch * kBatch + round) * kRowsAtOnce;
  }

  PYCNN_INLINE bool owns(unsigned row) const { return own_row < kRowsAtOnce & row < View::kRows; }

  PYCNN_INLINE T* target(char* planes, unsigned row) const {
    return reinterpret_cast<T*>(planes + Planes<View>::offset(row * View::kRowCells + cell, chunk));
  }

  template <class Index>
  PYCNN_INLINE void fetch(char* planes, const View& view, Run<Index> run, int batch) {
#pragma unroll
    for (int round = 0; round < kBatch; ++round) {
      const unsigned at = row(batch, round);
      const Place<Index> place = view.line(at) + run.place;
      const unsigned inside = owns(at) & Tensor::holds(place) ? run.inside : 0;
      if constexpr (kAsync) {
        if (owns(at)) cp_async<false>(target(planes, at), view.tensor.data + place.offset, inside);
      } else {
#pragma unroll
        for (int i = 0; i < kVectors; ++i)
          held[round][i] =
              view.tensor.template fetch_if<kWidth>(inside >> i & 1, place, i * kWidth);
      }
    }
  }

  PYCNN_INLINE void store(char* planes, int batch) const {
#pragma unroll
    for (int round = 0; round < kBatch * !kAsync; ++round) {
      Vec<Pack<T, kWidth>, kVectors> whole;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) whole[i] = held[round][i].arrived();
      if (owns(row(batch, round)))
        bit_cast<Pack<T>>(whole).store(target(planes, row(batch, round)));
    }
  }
};

PYCNN_INLINE void await_copies() {
  if constexpr (kHasAsyncCopy) cp_async_commit_group(), cp_async_wait_group<0>();
}

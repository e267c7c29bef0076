// The pipelined main loop: one block's tile of A times B^T, for any two views (matrices.cuh).
// Tiles     A block's warps divide its rows x cols, and in `slices` the K of each step.
// Shared    `stages` steps of A and B, swizzled (loader.cuh); afterwards the staged sums.
#pragma once

#include "products.cuh"
#include "staging.cuh"
#include "steps.cuh"

struct Tile {
  int rows, cols, k;
  int warps_down, warps_across, slices;
  int stages;
  int mma_products;  // of each pair of fragments on tensor cores: 1, or 3 for float32; 0 for FMA
  int resident;      // the blocks to an SM that the plan counts on, which bounds their registers

  PYCNN_INLINE constexpr int threads() const { return warps_down * warps_across * slices * kWarp; }
};

// The rows, columns and K of a tile that this thread's warp takes.
template <Tile kTile>
struct WarpTile {
  static constexpr int kRows = kTile.rows / kTile.warps_down;
  static constexpr int kCols = kTile.cols / kTile.warps_across, kTerms = kTile.k / kTile.slices;

  int number = threadIdx.x / kWarp;
  int slice = number / (kTile.warps_down * kTile.warps_across) % kTile.slices;
  int row = number % kTile.warps_down * kRows;
  int col = number / kTile.warps_down % kTile.warps_across * kCols;
  int k = slice * kTerms;

  template <class Product, class Sums>
  PYCNN_INLINE void stage(const Product& product, const Sums& sums) const {
    product.for_each_accumulator([&](int i, int j, typename Product::Accumulators values) {
      sums.put(row + i, col + j, values, slice);
    });
  }
};

template <class T, Tile kTile, bool kAKMajor, bool kBKMajor>
struct Gemm {
  using Warp = WarpTile<kTile>;
  static constexpr int kThreads = kTile.threads();

  // Unless the tile is K-major, a TF32 fragment takes 32 bytes from each of four lines.
  template <int kExtent, bool kKMajor>
  using Shared = SharedTile<T, kExtent, kTile.k, kKMajor,
                            kTile.mma_products && !kIsHalf<T> && !kKMajor ? 32 : 16>;
  using TileA = Shared<kTile.rows, kAKMajor>;
  using TileB = Shared<kTile.cols, kBKMajor>;
  using Product = Conditional<
      (kTile.mma_products > 0),
      TensorCoreProduct<TileA, TileB, Warp::kRows, Warp::kCols, kTile.mma_products == 3>,
      FmaProduct<TileA, TileB, Warp::kRows, Warp::kCols>>;
  using Sums = Staging<Accumulator<T>, kTile.rows, kTile.cols, ThreadBlock<kThreads>, kTile.slices>;
  static constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
  static constexpr int kFragments = Warp::kTerms / Product::kFragmentK;

  // Multiplies the tile at (row, col) over some steps along K, and stages the sums.
  template <class A, class B, class Index, class Steps>
  PYCNN_INLINE static Sums multiply(char* shared, const A& a, const B& b, Index row, Index col,
                                    Steps iterator) {
    const int steps = iterator.count;
    const Warp warp;
    Product product(warp.row, warp.col, warp.k);
    Loader<A, TileA, kThreads, Index> load_a(a, row);
    Loader<B, TileB, kThreads, Index> load_b(b, col);

    int filling = 0, reading = 0;  // stages, by their offsets
    const auto advance = [](int& stage) {
      stage = stage == (kTile.stages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    };
    const auto start_loading = [&](int step) {
      const Index at = iterator.next();
      load_a.start(shared + filling, at, step < steps);
      load_b.start(shared + filling + TileA::kBytes, at, step < steps);
    };
    const auto finish_loading = [&](int step) {
      load_a.finish(shared + filling, step < steps);
      load_b.finish(shared + filling + TileA::kBytes, step < steps);
      if constexpr (kHasAsyncCopy) cp_async_commit_group();
      advance(filling);
    };
    // Past this barrier the next stage has landed, and the last one is free to be refilled.
    const auto await_stage = [] {
      if constexpr (kHasAsyncCopy) cp_async_wait_group<kTile.stages - 2>();
      __syncthreads();
    };
    const auto read = [&](int fragment) {
      const char* stage = shared + reading;
      return product.load(stage, stage + TileA::kBytes, fragment * Product::kFragmentK);
    };

    if (steps > 0) {
#pragma unroll 1
      for (int step = 0; step < kTile.stages - 1; ++step) start_loading(step), finish_loading(step);
      await_stage();
      // Registers run one k-fragment ahead of the arithmetic, across the barrier too.
      typename Product::KFragment next = read(0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
#pragma unroll
        for (int fragment = 1; fragment <= kFragments; ++fragment) {
          const typename Product::KFragment current = next;
          if (fragment < kFragments) next = read(fragment);
          if (fragment == 1) start_loading(step + kTile.stages - 1);
          if (fragment == kFragments) {
            finish_loading(step + kTile.stages - 1);
            await_stage();
            if (step + 1 < steps) advance(reading);
            next = read(0);  // needless after the last step, but a branch would cost more
          }
          product.add(current);
        }
      }
      if constexpr (kHasAsyncCopy) cp_async_wait_group<0>();
      __syncthreads();  // the sums take the stages' place
    }

    const Sums sums(shared);
    warp.stage(product, sums);
    return sums;
  }
};

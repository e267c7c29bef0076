// All three passes of a convolution, and of a dense layer, as one matrix product A times B^T.
//             rows      columns        depth         A               B
//   forward   pixels    filters        the window    patches of x    w
//   dgrad     pixels    channels       the window    patches of dy   w, mirrored
//   wgrad     filters   the window     pixels        dy              patches of x
// Tiles     A block owns rows x cols of one part's product. Its warps divide that tile, and in
//           `slices` the depth of each step; blocks along grid y split the steps.
// Layouts   Images NHWC, w KRSC, all dense and 16-byte aligned. Sums are float, or double.
// Shared    `stages` steps of A and B, swizzled (loader.cuh); afterwards the staged sums.
// Edges     Padding, and all that lies past the end of an operand, loads as zero.
#include "epilogue.cuh"
#include "products.cuh"

struct Tile {
  int rows, cols, depth;
  int warps_down, warps_across, slices;
  int stages;
  bool tensor_cores;
};

template <class T, Tile kTile, bool kAAlongDepth, bool kBAlongDepth>
struct Gemm {
  static constexpr int kWarps = kTile.warps_down * kTile.warps_across;
  static constexpr int kThreads = kWarps * kTile.slices * kWarp;
  static constexpr int kWarpRows = kTile.rows / kTile.warps_down;
  static constexpr int kWarpCols = kTile.cols / kTile.warps_across;
  static constexpr int kWarpDepth = kTile.depth / kTile.slices;

  // Across the depth, a TF32 fragment takes 32 bytes from each of four lines.
  template <int kExtent, bool kAlongDepth>
  using Shared = SharedTile<T, kExtent, kTile.depth, kAlongDepth,
                            kTile.tensor_cores && !kIsHalf<T> && !kAlongDepth ? 32 : 16>;
  using TileA = Shared<kTile.rows, kAAlongDepth>;
  using TileB = Shared<kTile.cols, kBAlongDepth>;
  using Product = Either<kTile.tensor_cores, TensorCoreProduct<TileA, TileB, kWarpRows, kWarpCols>,
                         FmaProduct<TileA, TileB, kWarpRows, kWarpCols>>;
  using Sums = Staging<Accumulator<T>, kTile.rows, kTile.cols, Everyone<kThreads>, kTile.slices>;
  static constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
  static constexpr int kSlabs = kWarpDepth / Product::kSlab;

  // Multiplies `steps` steps from (row, col, depth) on, and stages the sums.
  template <class A, class B, class Index>
  PYCNN_INLINE static Sums multiply(char* shared, const A& a, const B& b, Index row, Index col,
                                    Index depth, int steps) {
    const int warp = threadIdx.x / kWarp, slice = warp / kWarps % kTile.slices;
    const int warp_row = warp % kTile.warps_down * kWarpRows;
    const int warp_col = warp / kTile.warps_down % kTile.warps_across * kWarpCols;
    Product product(warp_row, warp_col, slice * kWarpDepth);
    Loader<A, TileA, kThreads, Index> load_a(a, row);
    Loader<B, TileB, kThreads, Index> load_b(b, col);

    int filling = 0, reading = 0;  // stages, by their offsets
    const auto advance = [](int& stage) {
      stage = stage == (kTile.stages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    };
    const auto start_loading = [&](int step) {
      const Index at = depth + Index(step) * kTile.depth;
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
    const auto read = [&](int slab) {
      const char* stage = shared + reading;
      return product.load(stage, stage + TileA::kBytes, slab * Product::kSlab);
    };

    if (steps > 0) {
#pragma unroll 1
      for (int step = 0; step < kTile.stages - 1; ++step) start_loading(step), finish_loading(step);
      await_stage();
      // Registers run one slab ahead of the arithmetic, across the barrier too.
      typename Product::Slab next = read(0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
#pragma unroll
        for (int slab = 1; slab <= kSlabs; ++slab) {
          const typename Product::Slab current = next;
          if (slab < kSlabs) next = read(slab);
          if (slab == 1) start_loading(step + kTile.stages - 1);
          if (slab == kSlabs) {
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
    product.show([&](int i, int j, typename Product::Shown values) {
      sums.put(warp_row + i, warp_col + j, values, slice);
    });
    return sums;
  }
};

// With kUnrolled, the patches come from `columns`, where im2col wrote them.
template <class T, class Index, Layer kLayer, Tile kTile, int kFanIn, bool kUnrolled>
__global__ void __launch_bounds__(kTile.warps_down* kTile.warps_across* kTile.slices* kWarp)
    conv_gemm(const Arguments<T, Index> args, const T* columns) {
  using S = Sweep<T, Index, kLayer>;
  using G = Gemm<T, kTile, !S::kWgrad, S::kForward>;
  constexpr int kColumns = S::kWgrad ? S::kFilterSize + kLayer.bias : S::kResultChannels;
  extern __shared__ __align__(128) char shared[];
  wait_for_earlier_kernels();

  const auto job = Job<Index>::template of<S, kTile.rows, ceil_div(kColumns, kTile.cols)>(
      args, blockIdx.x, blockIdx.y);
  const S sweep(args, job.part);
  const int first_column = job.column_tile * kTile.cols;
  const Steps steps = Steps::share<kFanIn>(
      ceil_div(S::kWgrad ? args.pixels : sweep.window_size(), kTile.depth), job.split, gridDim.y);
  const auto [a, b] = factors(sweep, patches_of<kUnrolled>(sweep, columns, job.part));
  const Index depth = (S::kWgrad ? args.first_pixel : 0) + Index(steps.first) * kTile.depth;
  const Epilogue<S, typename G::Sums> epilogue{sweep, job.first_row, first_column};

  const auto sums =
      G::multiply(shared, a, b, job.first_row, Index(first_column), depth, steps.count);
  if (sums.template total<kFanIn>(args.splits, job.tile, job.split)) epilogue.store(sums);
}

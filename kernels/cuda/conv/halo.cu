// The three passes of a layer with few channels, such as a net's first. They are the products of
// implicit.cu, but no patch is gathered: a block copies what a box of pixels reads to shared memory
// once, and ldmatrix picks each window out of that halo.
// Tiles     forward, dgrad  A block keeps the weights of its columns, and takes boxes in turn.
//           wgrad           A block owns a tile of dw; blocks along grid y share out the boxes.
//           The window is padded to whole chunks, as halo.cuh lays it out.
// Requires  16-bit operands, one group, and for dgrad a stride of 1. Layouts as in implicit.cu.
// Edges     Padding loads as zero. Pixels that only fill up a box reach no result.
#include "epilogue.cuh"
#include "gemm.cuh"
#include "halo.cuh"

// Registers for chunks on their way to shared memory.
constexpr int kHaloBudget = 72, kOtherBudget = 32;

// Shared    The halo, the weights, and the staged sums.
template <class T, class Index, Layer kLayer, Tile kTile, bool kStrips>
__global__ void __launch_bounds__(kTile.threads(), kTile.resident)
    conv_halo(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Windows = Halo<Conv, kStrips>;
  using Weights = Conditional<Conv::kForward, ResidentFilters<Conv, Windows, kTile.cols, kTile.k>,
                              ResidentMirroredFilters<Conv, Windows, kTile.cols, kTile.k>>;
  using Warp = WarpTile<kTile>;
  using Product = TensorCoreSums<T, Warp::kRows, Warp::kCols>;
  constexpr int kThreads = kTile.threads(), kSteps = Warp::kTerms / 16;
  using Sums = Staging<float, kTile.rows, kTile.cols, ThreadBlock<kThreads>, kTile.slices>;
  extern __shared__ __align__(128) char shared[];
  char *halo = shared, *weights = halo + Windows::kBytes;
  const Sums sums(weights + Planes<Weights>::kBytes);
  if constexpr (kTile.k > 8 * Windows::kWindowChunks)
    Windows::template fill_blank<kThreads>(halo, 0);
  wait_for_earlier_kernels();

  const Conv geometry(args, 0);
  const int first_column = blockIdx.y * kTile.cols;
  Index first_row = Index(blockIdx.x) * kTile.rows;
  const ImageEpilogue<Conv, Sums> epilogue(geometry, first_row, first_column);
  typename ImageEpilogue<Conv, Sums>::Tally tally;
  PlaneCopy<T, Weights, kThreads, kOtherBudget> copy_weights;
  PlaneCopy<T, Windows, kThreads, kHaloBudget> copy_halo;
  copy_weights.start(weights, {geometry, first_column});
  copy_halo.start(halo, {geometry, geometry.pixel_at(first_row)});
  copy_weights.finish(weights);

  // ldmatrix takes an address from each lane: that of row lane % 8 of quarter lane / 8.
  const Warp warp;
  const unsigned lane = threadIdx.x % kWarp, upper = lane / 16;
  const auto weights_at = [](unsigned col, unsigned k, unsigned row) {
    return Conv::kForward ? Planes<Weights>::offset(col + row, k / 8)
                          : Planes<Weights>::offset(k + row, col / 8);
  };
  const char* a = halo + Windows::pixel_offset(warp.row + lane % 16);
  const char* b = weights + weights_at(warp.col + 8 * upper, warp.k + (lane & 8), lane % 8);

#pragma unroll 1
  do {
    copy_halo.finish(halo);
    await_copies();
    __syncthreads();  // also, the last box's sums have been stored

    Product product;
#pragma unroll(kSteps <= 20 ? kSteps : 4)
    for (int step = 0; step < kSteps; ++step) {
      const char* chunk = a + Windows::chunk_offset(warp.k / 8 + 2 * step + upper);
      product.add(Product::fragment(
          [&](int row) { return ldmatrix_x4<false>(chunk + Windows::pixel_offset(row)); },
          [&](int col) { return ldmatrix_x4<Conv::kDgrad>(b + weights_at(col, 16 * step, 0)); }));
    }
    warp.stage(product, sums);
    sums.template total<kUnsplit>(args.splits, 0, 0);  // past its barrier, the halo is free

    const Index stride = Index(gridDim.x) * kTile.rows, next = first_row + stride;
    if (next < args.pixels) copy_halo.start(halo, {geometry, geometry.pixel_at(next)});
    epilogue.store(sums, first_row, tally, first_row < stride);
    first_row = next;
  } while (first_row < args.pixels);
  epilogue.merge(tally, sums, blockIdx.x);
}

// Shared    Two stages of the halo and dy; afterwards the staged sums, kStagedCols wide.
template <class T, class Index, Layer kLayer, Tile kTile, bool kStrips, int kStagedCols, int kFanIn>
__global__ void __launch_bounds__(kTile.threads(), kTile.resident)
    conv_halo_wgrad(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Windows = Halo<Conv, kStrips>;
  using Dy = BoxGradients<Conv, kTile.rows>;
  using Warp = WarpTile<kTile>;
  using Product = TensorCoreSums<T, Warp::kRows, Warp::kCols>;
  constexpr Box box = kLayer.box;
  constexpr int kThreads = kTile.threads(), kStageBytes = Windows::kBytes + Planes<Dy>::kBytes;
  constexpr int kOnesAt = 8 * Windows::kWindowChunks;  // the column that sums to db
  using Sums = Staging<float, kTile.rows, kStagedCols, ThreadBlock<kThreads>, kTile.slices>;
  extern __shared__ __align__(128) char shared[];
  Windows::template fill_blank<kThreads>(shared, 1);
  Windows::template fill_blank<kThreads>(shared + kStageBytes, 1);
  wait_for_earlier_kernels();

  const auto job =
      Job<Index>::template of<Conv, kTile.rows, ceil_div(kOnesAt + kLayer.bias, kTile.cols)>(
          args, blockIdx.x, blockIdx.y);
  const Conv geometry(args, 0);
  const int first_filter = job.first_row, first_column = job.column_tile * kTile.cols;
  const StepRange boxes = StepRange::share<kFanIn>(args.pixels / kTile.k, job.split, gridDim.y);
  const auto corner_of = [&](int i) { return geometry.pixel_at(Index(boxes.first + i) * kTile.k); };
  PlaneCopy<T, Windows, kThreads, kHaloBudget> copy_halo;
  PlaneCopy<T, Dy, kThreads, kOtherBudget> copy_dy;
  const auto start_copies = [&](int i) {
    char* stage = shared + i % 2 * kStageBytes;
    copy_dy.start(stage + Windows::kBytes, {geometry, corner_of(i), first_filter});
    copy_halo.start(stage, {geometry, corner_of(i)});
  };

  const Warp warp;
  const unsigned lane = threadIdx.x % kWarp, upper = lane / 16, pixel = warp.k + lane % 16;
  const int a = Windows::kBytes +
                Planes<Dy>::offset(warp.k + 8 * upper + lane % 8, warp.row / 8 + lane / 8 % 2);
  int b[Warp::kCols / 16];
#pragma unroll
  for (int j = 0; j < Warp::kCols / 16; ++j) {
    const unsigned chunk = (first_column + warp.col) / 8 + 2 * j + upper;
    b[j] = opaque(Windows::pixel_offset(pixel) + Windows::chunk_offset(chunk));
  }

  Product product;
  if (boxes.count > 0) start_copies(0);
#pragma unroll 1
  for (int i = 0; i < boxes.count; ++i) {
    char* stage = shared + i % 2 * kStageBytes;
    copy_dy.finish(stage + Windows::kBytes);
    copy_halo.finish(stage);
    await_copies();
    __syncthreads();  // also, the other stage has been read
    if (i + 1 < boxes.count) start_copies(i + 1);

    const Pixel<Index> corner = corner_of(i);
#pragma unroll
    for (int k = 0; k < Warp::kTerms; k += 16) {
      const bool real = geometry.in_grid(corner.row + (pixel + k) / box.cols % box.rows,
                                         corner.col + pixel % box.cols);
      product.add(Product::fragment(
          [&](int row) { return ldmatrix_x4<true>(stage + a + Planes<Dy>::offset(k, row / 8)); },
          [&](int col) {
            // Past the grid dy is 0, but x may be infinite. Read blanks there, in the same banks.
            const int at = b[col / 16] + Windows::pixel_offset(k);
            return ldmatrix_x4<true>(stage + (real ? at : Windows::kBlank | at & 0x70));
          }));
    }
  }
  __syncthreads();  // the sums take the stages' place

  const Sums sums(shared);
  if constexpr (kStagedCols > kTile.cols) sums.clear();
  warp.stage(product, sums);
  if (!sums.template total<kFanIn>(args.splits, job.tile, job.split)) return;
  store_filter_gradients<Conv::kFilterSize, vector_width<float>(Windows::kCellSize)>(
      geometry, sums, first_filter, kFanIn == kTwoPass ? job.split : 0, [&](int column) {
        const auto [position, left] = Windows::element(first_column + column);
        const bool wanted = left > 0 || first_column + column == kOnesAt;
        return wanted && column < kTile.cols ? position : Conv::kFilterSize + 1;
      });
}

// All three passes of a convolution, and of a dense layer, as one matrix product A times B^T.
//             rows      columns        K             A               B
//   forward   pixels    filters        the window    patches of x    w
//   dgrad     pixels    channels       the window    patches of dy   w, mirrored
//   wgrad     filters   the window     pixels        dy              patches of x
// Tiles     A block owns one tile of one part's product; blocks along grid y split its K.
// Layouts   Images NHWC, w KRSC, all dense and 16-byte aligned. Sums are float, or double.
// Edges     Padding, and all that lies past the end of an operand, loads as zero.
//           Where a box is one position of many images, steps that meet only padding are skipped.
#include "epilogue.cuh"
#include "gemm.cuh"

// With kUnrolled, the patches come from `columns`, where im2col wrote them.
template <class T, class Index, Layer kLayer, Tile kTile, int kFanIn, bool kUnrolled>
__global__ void __launch_bounds__(kTile.threads(), kTile.resident)
    conv_gemm(const Arguments<T, Index> args, const T* columns) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using G = Gemm<T, kTile, !Conv::kWgrad, Conv::kForward>;
  constexpr int kColumns = Conv::kWgrad ? Conv::kFilterSize + kLayer.bias : Conv::kResultChannels;
  extern __shared__ __align__(128) char shared[];

  const auto job = Job<Index>::template of<Conv, kTile.rows, ceil_div(kColumns, kTile.cols)>(
      args, blockIdx.x, blockIdx.y);
  const Conv geometry(args, job.part);
  const int first_column = job.column_tile * kTile.cols;
  const auto steps = steps_of<kTile.k, kFanIn>(geometry, job, first_column);
  const auto [a, b] = factors(geometry, patches_of<kUnrolled>(geometry, columns, job.part));
  wait_for_earlier_kernels();

  const auto epilogue = epilogue_of<typename G::Sums, kFanIn>(geometry, job);
  const auto sums = G::multiply(shared, a, b, job.first_row, Index(first_column), steps);
  if (sums.template total<kFanIn>(args.splits, job.tile, job.split)) epilogue.store(sums);
}

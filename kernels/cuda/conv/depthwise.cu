// Depthwise convolution: filter k sees channel k alone, so memory is the limit, not arithmetic.
// Tiles     A thread takes a vector of channels of one box, a strip along a row. It reads
//           each pixel under a row of taps once, in one access, and leaves the rest to L1.
//           forward, dgrad: a block owns `pixels` x `channels` of the result.
//           wgrad: a block owns `channels` whole filters and sums over its split's strips; a thread
//           owns one row of their taps, for a slice of the strips.
// Layouts   As in implicit.cu. The layer is described as one group of c = k channels.
// Edges     Padding loads as zero, and a phase's missing taps are skipped.
#include "epilogue.cuh"

struct DepthwiseTile {
  int pixels, channels, vector_width;
  int slices, columns;  // of wgrad's staged sums
  int threads;
};

// The source's pixels under one row of taps, along the strip that starts at `pixel`.
template <class Conv, int kVectorWidth>
struct Strip {
  using Cols = typename Conv::Cols;
  static constexpr int kPixels = Conv::kLayer.box.cols;
  static constexpr int kSpan =
      (kPixels - 1) * Cols::kStride + (Cols::kMaxTaps - 1) * Cols::kDilation + 1;

  typename Source<Conv>::template Fetched<kVectorWidth> fetched[kSpan];

  PYCNN_INLINE Strip(const Conv& geometry, Pixel<typename Conv::Index> pixel, int tap_row,
                     int channel) {
    const auto source = source_of(geometry);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const auto shift = source.at(0, tap_row * Conv::Rows::kDilation, i, channel);
      fetched[i] = source.template fetch<kVectorWidth>(window_corner(geometry, pixel) + shift);
    }
  }

  PYCNN_INLINE Vec<typename Conv::Real, kVectorWidth> under(int pixel, int tap) const {
    return fetched[pixel * Cols::kStride + tap * Cols::kDilation].arrived().values();
  }
};

template <class T, class Index, Layer kLayer, DepthwiseTile kTile>
__global__ void __launch_bounds__(kTile.threads) conv_depthwise(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Real = typename Conv::Real;
  using Sums = Staging<Real, kTile.pixels, kTile.channels, ThreadBlock<kTile.threads>>;
  constexpr int kVectors = kTile.channels / kTile.vector_width, kStrip = kLayer.box.cols;
  static_assert(kTile.threads == kVectors * kTile.pixels / kStrip);
  extern __shared__ __align__(128) char shared[];
  Real* weights = reinterpret_cast<Real*>(shared + Sums::kBytes);  // (tap, channel)
  wait_for_earlier_kernels();

  const auto job = Job<Index>::template of<Conv, kTile.pixels, ceil_div(kLayer.c, kTile.channels)>(
      args, blockIdx.x, 0);
  const Conv geometry(args, job.part);
  const int first_channel = job.column_tile * kTile.channels;
  const ImageEpilogue<Conv, Sums> epilogue(geometry, job.first_row, first_channel);
  block_strided_for<kTile.threads, kTile.channels * Conv::kTaps>([&](unsigned i) {
    const int channel = i % kTile.channels, tap = i / kTile.channels;
    if (first_channel + channel < kLayer.c)
      weights[i] = args.data.w[Index(first_channel + channel) * Conv::kTaps + tap];
  });
  __syncthreads();

  const int column = threadIdx.x % kVectors * kTile.vector_width,
            row = threadIdx.x / kVectors * kStrip;
  const auto pixel = geometry.pixel_at(job.first_row + row);
  Vec<Real, kTile.vector_width> own[kStrip] = {};
  if (first_channel + column < kLayer.c) {
    // Unrolled, a small filter has all its loads in flight at once.
#pragma unroll(Conv::kTaps <= 9 ? Conv::Rows::kMaxTaps : 1)
    for (int tap_row = 0; tap_row < Conv::Rows::kMaxTaps; ++tap_row) {
      if (tap_row >= geometry.rows.taps) break;
      const Strip<Conv, kTile.vector_width> strip(geometry, pixel, tap_row, first_channel + column);
#pragma unroll
      for (int tap = 0; tap < Conv::Cols::kMaxTaps; ++tap) {
        if (tap >= geometry.cols.taps) break;
        const auto weight = Lanes<Real, kTile.vector_width>::load(
            weights + geometry.filter_tap(tap_row, tap) * kTile.channels + column);
#pragma unroll
        for (int j = 0; j < kStrip; ++j) own[j] = own[j] + strip.under(j, tap) * weight;
      }
    }
  }

  const Sums sums(shared);
#pragma unroll
  for (int j = 0; j < kStrip; ++j) sums.put(row + j, column, own[j]);
  __syncthreads();
  epilogue.store(sums);
}

template <class T, class Index, Layer kLayer, DepthwiseTile kTile, int kFanIn>
__global__ void __launch_bounds__(kTile.threads)
    conv_depthwise_wgrad(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Real = typename Conv::Real;
  using Sums =
      Staging<Real, kTile.channels, kTile.columns, ThreadBlock<kTile.threads>, kTile.slices>;
  constexpr int kVectors = kTile.channels / kTile.vector_width, kStrip = kLayer.box.cols;
  constexpr int kTapRows = Conv::Rows::kMaxTaps, kTapCols = Conv::Cols::kMaxTaps;
  extern __shared__ __align__(128) char shared[];
  wait_for_earlier_kernels();

  const auto job = Job<Index>::template of<Conv, kTile.channels, 1>(args, blockIdx.x, blockIdx.y);
  const Conv geometry(args, 0);
  const Gradients<Conv> dy{args.data.dy, args.data.dy_mask};
  const int own_channel = threadIdx.x % kVectors * kTile.vector_width,
            channel = job.first_row + own_channel;
  const int tap_row = threadIdx.x / kVectors % kTapRows, slice = threadIdx.x / kVectors / kTapRows;
  const Sums sums(shared);
  sums.clear();

  if (slice < kTile.slices && channel < kLayer.c) {
    Vec<Real, kTile.vector_width> own[kTapCols] = {}, own_bias(0);
    const StepRange strips = StepRange::share<kFanIn>(args.pixels / kStrip, job.split, gridDim.y);
    for (int i = slice; i < strips.count; i += kTile.slices) {
      const auto pixel = geometry.pixel_at(Index(strips.first + i) * kStrip);
      const Strip<Conv, kTile.vector_width> strip(geometry, pixel, tap_row, channel);
      Vec<Real, kTile.vector_width> gradients[kStrip];
#pragma unroll
      for (int j = 0; j < kStrip; ++j)
        gradients[j] = dy.template read<kTile.vector_width>(
            dy.at(pixel.image, pixel.row, pixel.col + j, channel));
#pragma unroll
      for (int j = 0; j < kStrip; ++j) {
        // Past the grid's edge dy is zero, but x may hold an infinity.
        if (kLayer.grid_cols % kStrip && pixel.col + j >= kLayer.grid_cols) break;
        own_bias = own_bias + gradients[j];
#pragma unroll
        for (int tap = 0; tap < kTapCols; ++tap)
          own[tap] = own[tap] + strip.under(j, tap) * gradients[j];
      }
    }
#pragma unroll
    for (int tap = 0; tap < kTapCols; ++tap)
      sums.put_down(own_channel, tap_row * kTapCols + tap, own[tap], slice);
    if (kLayer.bias && tap_row == 0) sums.put_down(own_channel, Conv::kTaps, own_bias, slice);
  }
  if (!sums.template total<kFanIn>(args.splits, job.tile, job.split)) return;
  store_filter_gradients<Conv::kTaps, 1>(geometry, sums, job.first_row, 0,
                                         [](int column) { return column; });
}

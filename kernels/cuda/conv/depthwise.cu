// Depthwise convolution: filter k sees channel k alone, so memory is the limit, not arithmetic.
// Tiles     A thread takes a run of channels of one box, a strip of pixels along a row. It reads
//           each pixel under a row of taps once, in one access, and leaves the rest to L1.
//           forward, dgrad: a block owns `pixels` x `channels` of the result.
//           wgrad: a block owns `channels` whole filters and sums over its split's strips; a thread
//           owns one row of their taps, for a slice of the strips.
// Layouts   As in implicit.cu. The layer is described as one group of c = k channels.
// Edges     Padding loads as zero, and a phase's missing taps are skipped.
#include "epilogue.cuh"

struct DepthwiseTile {
  int pixels, channels, run;
  int slices, columns;  // of wgrad's staged sums
  int threads;
};

// The source's pixels under one row of taps, along the strip that starts at `pixel`.
template <class S, int kRun>
struct Strip {
  using Cols = typename S::Cols;
  static constexpr int kPixels = S::kLayer.box.cols;
  static constexpr int kSpan =
      (kPixels - 1) * Cols::kStride + (Cols::kMostTaps - 1) * Cols::kDilation + 1;

  typename Source<S>::template Fetched<kRun> fetched[kSpan];

  PYCNN_INLINE Strip(const S& sweep, Pixel<typename S::Index> pixel, int tap_row, int channel) {
    const auto source = source_of(sweep);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const auto shift = source.at(0, tap_row * S::Rows::kDilation, i, channel);
      fetched[i] = source.template fetch<kRun>(window_corner(sweep, pixel) + shift);
    }
  }

  PYCNN_INLINE Vec<typename S::Real, kRun> under(int pixel, int tap) const {
    return fetched[pixel * Cols::kStride + tap * Cols::kDilation].arrived().values();
  }
};

template <class T, class Index, Layer kLayer, DepthwiseTile kTile>
__global__ void __launch_bounds__(kTile.threads) conv_depthwise(const Arguments<T, Index> args) {
  using S = Sweep<T, Index, kLayer>;
  using Real = typename S::Real;
  using Sums = Staging<Real, kTile.pixels, kTile.channels, Everyone<kTile.threads>>;
  constexpr int kRuns = kTile.channels / kTile.run, kStrip = kLayer.box.cols;
  static_assert(kTile.threads == kRuns * kTile.pixels / kStrip);
  extern __shared__ __align__(128) char shared[];
  Real* weights = reinterpret_cast<Real*>(shared + Sums::kBytes);  // (tap, channel)
  wait_for_earlier_kernels();

  const auto job = Job<Index>::template of<S, kTile.pixels, ceil_div(kLayer.c, kTile.channels)>(
      args, blockIdx.x, 0);
  const S sweep(args, job.part);
  const int first_channel = job.column_tile * kTile.channels;
  const ImageEpilogue<S, Sums> epilogue(sweep, job.first_row, first_channel);
  share_out<kTile.threads, kTile.channels * S::kTaps>([&](unsigned i) {
    const int channel = i % kTile.channels, tap = i / kTile.channels;
    if (first_channel + channel < kLayer.c)
      weights[i] = args.data.w[Index(first_channel + channel) * S::kTaps + tap];
  });
  __syncthreads();

  const int column = threadIdx.x % kRuns * kTile.run, row = threadIdx.x / kRuns * kStrip;
  const auto pixel = sweep.pixel_at(job.first_row + row);
  Vec<Real, kTile.run> own[kStrip] = {};
  if (first_channel + column < kLayer.c) {
    // Unrolled, a small filter has all its loads in flight at once.
#pragma unroll(S::kTaps <= 9 ? S::Rows::kMostTaps : 1)
    for (int tap_row = 0; tap_row < S::Rows::kMostTaps; ++tap_row) {
      if (tap_row >= sweep.rows.taps) break;
      const Strip<S, kTile.run> strip(sweep, pixel, tap_row, first_channel + column);
#pragma unroll
      for (int tap = 0; tap < S::Cols::kMostTaps; ++tap) {
        if (tap >= sweep.cols.taps) break;
        const auto weight = Lanes<Real, kTile.run>::load(
            weights + sweep.filter_tap(tap_row, tap) * kTile.channels + column);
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
  using S = Sweep<T, Index, kLayer>;
  using Real = typename S::Real;
  using Sums = Staging<Real, kTile.channels, kTile.columns, Everyone<kTile.threads>, kTile.slices>;
  constexpr int kRuns = kTile.channels / kTile.run, kStrip = kLayer.box.cols;
  constexpr int kTapRows = S::Rows::kMostTaps, kTapCols = S::Cols::kMostTaps;
  extern __shared__ __align__(128) char shared[];
  wait_for_earlier_kernels();

  const auto job = Job<Index>::template of<S, kTile.channels, 1>(args, blockIdx.x, blockIdx.y);
  const S sweep(args, 0);
  const Gradients<S> dy{args.data.dy, args.data.dy_mask};
  const int run = threadIdx.x % kRuns * kTile.run, channel = job.first_row + run;
  const int tap_row = threadIdx.x / kRuns % kTapRows, slice = threadIdx.x / kRuns / kTapRows;
  const Sums sums(shared);
  sums.clear();

  if (slice < kTile.slices && channel < kLayer.c) {
    Vec<Real, kTile.run> own[kTapCols] = {}, own_bias(0);
    const Steps strips = Steps::share<kFanIn>(args.pixels / kStrip, job.split, gridDim.y);
    for (int i = slice; i < strips.count; i += kTile.slices) {
      const auto pixel = sweep.pixel_at(Index(strips.first + i) * kStrip);
      const Strip<S, kTile.run> strip(sweep, pixel, tap_row, channel);
      Vec<Real, kTile.run> gradients[kStrip];
#pragma unroll
      for (int j = 0; j < kStrip; ++j)
        gradients[j] =
            dy.template read<kTile.run>(dy.at(pixel.image, pixel.row, pixel.col + j, channel));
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
      sums.put_down(run, tap_row * kTapCols + tap, own[tap], slice);
    if (kLayer.bias && tap_row == 0) sums.put_down(run, S::kTaps, own_bias, slice);
  }
  if (!sums.template total<kFanIn>(args.splits, job.tile, job.split)) return;
  store_filter_gradients<S::kTaps, 1>(sweep, sums, job.first_row, 0,
                                      [](int column) { return column; });
}

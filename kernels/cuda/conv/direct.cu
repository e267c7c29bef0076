// Direct convolution by FMA: a box's patch of the source is read into shared memory once, with its
// halo, and every tap is taken from there.
// Tiles     forward, dgrad: a block owns one box of pixels x `filters` channels of the result, and
//           a thread a strip of adjacent pixels x 4 channels.
//           wgrad: a block owns `filters` filters x one brick and sums over its split's boxes; a
//           thread owns 4 filters x one channel of one row of taps, for a slice of the strips.
//           A brick is the piece of the window handled at once: rows x cols taps x `channels`.
// Layouts   As in implicit.cu. Shared memory holds sums' types, not stored ones.
// Edges     Padding loads as zero, and taps past the window's end are skipped.
#include "epilogue.cuh"

struct DirectTile {
  int filters, strip;
  int tap_rows, tap_cols, channels;
  int slices, columns;  // of wgrad's staged sums
  int threads;
};

constexpr int kFilterRun = 4;

// One direction of a halo. It keeps only every kUnit-th pixel, if the window reads no others.
template <class Walk, int kStops, int kTaps>
struct Reach {
  static constexpr int kUnit =
      greater(gcd(kStops > 1 ? Walk::kStride : 0, kTaps > 1 ? Walk::kDilation : 0), 1);
  static constexpr int kStride = Walk::kStride / kUnit, kDilation = Walk::kDilation / kUnit;
  static constexpr int kLength = (kStops - 1) * kStride + (kTaps - 1) * kDilation + 1;
};

// What one box reads of the source under one brick: a plane for each channel.
template <class S, DirectTile kTile>
struct Halo {
  using Real = typename S::Real;
  static constexpr Box kBox = S::kLayer.box;
  using Down = Reach<typename S::Rows, kBox.rows, kTile.tap_rows>;
  using Across = Reach<typename S::Cols, kBox.cols, kTile.tap_cols>;
  static constexpr int kPixels = kBox.images * Down::kLength * Across::kLength;
  static constexpr int kPlane = kPixels | 1;  // odd, so that channels fall in different banks
  static constexpr int kBricksAcross = ceil_div(S::Cols::kMostTaps, kTile.tap_cols);
  static constexpr int kBricksDeep = ceil_div(S::kSourceChannels, kTile.channels);
  static constexpr int kBricks =
      ceil_div(S::Rows::kMostTaps, kTile.tap_rows) * kBricksAcross * kBricksDeep;

  Real* planes;

  // The window's element at a brick's corner.
  PYCNN_INLINE static Tap brick(unsigned number) {
    return {int(number / kBricksDeep / kBricksAcross * kTile.tap_rows),
            int(number / kBricksDeep % kBricksAcross * kTile.tap_cols),
            int(number % kBricksDeep * kTile.channels)};
  }

  // Element `number` of the brick at `corner`.
  PYCNN_INLINE static Tap element(Tap corner, unsigned number) {
    const int tap = number / kTile.channels;
    return {corner.row + tap / kTile.tap_cols, corner.col + tap % kTile.tap_cols,
            corner.channel + int(number % kTile.channels)};
  }

  PYCNN_INLINE static bool in_window(const S& sweep, Tap tap) {
    return tap.row < sweep.rows.taps && tap.col < sweep.cols.taps &&
           tap.channel < S::kSourceChannels;
  }

  PYCNN_INLINE void load(const S& sweep, typename S::Index first_pixel, Tap corner) const {
    const auto origin = sweep.pixel_at(first_pixel);
    const auto source = source_of(sweep);
    share_out<kTile.threads, kPixels * kTile.channels>([&](unsigned i) {
      const int channel = i % kTile.channels, pixel = i / kTile.channels;
      const int image = pixel / Across::kLength / Down::kLength;
      const int row = pixel / Across::kLength % Down::kLength, col = pixel % Across::kLength;
      const auto shift = source.at(image, corner.row * S::Rows::kDilation + row * Down::kUnit,
                                   corner.col * S::Cols::kDilation + col * Across::kUnit,
                                   corner.channel + channel);
      const bool real =
          origin.image + image < sweep.args.batch && corner.channel + channel < S::kSourceChannels;
      planes[channel * kPlane + pixel] =
          source.template read<1>(window_corner(sweep, origin) + shift.only_if(real))[0];
    });
  }

  // The values under a row of the brick's taps, from the box's pixel `pixel` on.
  PYCNN_INLINE const Real* line(unsigned pixel, int tap_row, int channel) const {
    const int image = pixel / kBox.cols / kBox.rows, row = pixel / kBox.cols % kBox.rows;
    const int down = image * Down::kLength + row * Down::kStride + tap_row * Down::kDilation;
    return planes + channel * kPlane + down * Across::kLength + pixel % kBox.cols * Across::kStride;
  }

  // Neighbouring pixels and taps meet the same values, which the compiler keeps in registers.
  PYCNN_INLINE static Vec<Real, kFilterRun> under(const Real* line, int pixel, int tap_col) {
    return Vec<Real, kFilterRun>(line[pixel * Across::kStride + tap_col * Across::kDilation]);
  }
};

template <class T, class Index, Layer kLayer, DirectTile kTile>
__global__ void __launch_bounds__(kTile.threads) conv_direct(const Arguments<T, Index> args) {
  using S = Sweep<T, Index, kLayer>;
  using Real = typename S::Real;
  using H = Halo<S, kTile>;
  using Sums = Staging<Real, S::kBoxPixels, kTile.filters, Everyone<kTile.threads>>;
  constexpr int kBrickSize = kTile.tap_rows * kTile.tap_cols * kTile.channels;
  constexpr int kRuns = kTile.filters / kFilterRun;
  static_assert(kTile.threads == kRuns * S::kBoxPixels / kTile.strip);
  extern __shared__ __align__(128) char shared[];
  Real* weights = reinterpret_cast<Real*>(shared);  // (element of the brick, filter)
  const H halo{weights + kBrickSize * kTile.filters};
  wait_for_earlier_kernels();

  const auto job =
      Job<Index>::template of<S, S::kBoxPixels, ceil_div(S::kResultChannels, kTile.filters)>(
          args, blockIdx.x, 0);
  const S sweep(args, job.part);
  const int first_column = job.column_tile * kTile.filters;
  const ImageEpilogue<S, Sums> epilogue(sweep, job.first_row, first_column);
  const int column = threadIdx.x % kRuns * kFilterRun, pixel = threadIdx.x / kRuns * kTile.strip;
  Vec<Real, kFilterRun> own[kTile.strip] = {};

  for (int brick = 0; brick < H::kBricks; ++brick) {
    const Tap corner = H::brick(brick);
    halo.load(sweep, job.first_row, corner);
    share_out<kTile.threads, kBrickSize * kTile.filters>([&](unsigned i) {
      const Tap tap = H::element(corner, i / kTile.filters);
      const int filter = first_column + i % kTile.filters;
      const bool real = H::in_window(sweep, tap) && filter < S::kResultChannels;
      weights[i] = real ? Real(args.data.w[sweep.weight_offset(tap, filter)]) : 0;
    });
    __syncthreads();

    const int lines = min(kTile.tap_rows, sweep.rows.taps - corner.row) * kTile.channels;
#pragma unroll 1
    for (int i = 0; i < lines; ++i) {
      const int tap_row = unsigned(i) / kTile.channels, channel = unsigned(i) % kTile.channels;
      const Real* line = halo.line(pixel, tap_row, channel);
#pragma unroll
      for (int tap = 0; tap < kTile.tap_cols; ++tap) {
        if (corner.col + tap >= sweep.cols.taps) break;
        const int element = (tap_row * kTile.tap_cols + tap) * kTile.channels + channel;
        const auto weight =
            Lanes<Real, kFilterRun>::load(weights + element * kTile.filters + column);
#pragma unroll
        for (int j = 0; j < kTile.strip; ++j) own[j] = own[j] + H::under(line, j, tap) * weight;
      }
    }
    __syncthreads();  // before the next brick, or the sums, overwrite this one
  }

  const Sums sums(shared);
#pragma unroll
  for (int j = 0; j < kTile.strip; ++j) sums.put(pixel + j, column, own[j]);
  __syncthreads();
  epilogue.store(sums);
}

template <class T, class Index, Layer kLayer, DirectTile kTile, int kFanIn>
__global__ void __launch_bounds__(kTile.threads) conv_direct_wgrad(const Arguments<T, Index> args) {
  using S = Sweep<T, Index, kLayer>;
  using Real = typename S::Real;
  using H = Halo<S, kTile>;
  using Sums = Staging<Real, kTile.filters, kTile.columns, Everyone<kTile.threads>, kTile.slices>;
  constexpr int kBrickSize = kTile.tap_rows * kTile.tap_cols * kTile.channels;
  constexpr int kRuns = kTile.filters / kFilterRun, kLines = kTile.tap_rows * kTile.channels;
  extern __shared__ __align__(128) char shared[];
  Real* gradients = reinterpret_cast<Real*>(shared);  // (pixel of the box, filter)
  const H halo{gradients + S::kBoxPixels * kTile.filters};
  wait_for_earlier_kernels();

  const auto job =
      Job<Index>::template of<S, kTile.filters, H::kBricks>(args, blockIdx.x, blockIdx.y);
  const S sweep(args, job.part);
  const Tap corner = H::brick(job.column_tile);
  const Gradients<S> dy{args.data.dy, args.data.dy_mask};
  const int run = threadIdx.x % kRuns * kFilterRun, slice = threadIdx.x / kRuns / kLines;
  const int channel = threadIdx.x / kRuns % kTile.channels;
  const int tap_row = threadIdx.x / kRuns % kLines / kTile.channels;
  const bool works = slice < kTile.slices;
  Vec<Real, kFilterRun> own[kTile.tap_cols] = {}, own_bias(0);

  const Steps boxes = Steps::share<kFanIn>(args.pixels / S::kBoxPixels, job.split, gridDim.y);
  for (int box = boxes.first; box < boxes.first + boxes.count; ++box) {
    const Index first_pixel = Index(box) * S::kBoxPixels;
    halo.load(sweep, first_pixel, corner);
    share_out<kTile.threads, S::kBoxPixels * kTile.filters>([&](unsigned i) {
      const auto pixel = sweep.pixel_at(first_pixel + i / kTile.filters);
      const int filter = job.first_row + i % kTile.filters;
      const auto place =
          dy.at(pixel.image, pixel.row, pixel.col, sweep.group * S::kGroupK + filter);
      gradients[i] = dy.template read<1>(place.only_if(pixel.real && filter < S::kGroupK))[0];
    });
    __syncthreads();

#pragma unroll 1
    for (int pixel = slice * kTile.strip; works && pixel < S::kBoxPixels;
         pixel += kTile.slices * kTile.strip) {
      const Real* line = halo.line(pixel, tap_row, channel);
      const auto at = sweep.pixel_at(first_pixel + pixel);
#pragma unroll
      for (int j = 0; j < kTile.strip; ++j) {
        // Past the grid's edge dy is zero, but the halo may hold an infinity.
        if (!at.real || at.col + j >= kLayer.grid_cols) break;
        const auto gradient =
            Lanes<Real, kFilterRun>::load(gradients + (pixel + j) * kTile.filters + run);
        own_bias = own_bias + gradient;
#pragma unroll
        for (int tap = 0; tap < kTile.tap_cols; ++tap)
          own[tap] = own[tap] + H::under(line, j, tap) * gradient;
      }
    }
    __syncthreads();  // before the next box, or the sums, overwrite this one
  }

  const Sums sums(shared);
  sums.clear();
  if (works) {
#pragma unroll
    for (int tap = 0; tap < kTile.tap_cols; ++tap) {
      const int column = (tap_row * kTile.tap_cols + tap) * kTile.channels + channel;
      sums.put_down(run, column, own[tap], slice);
    }
    if (kLayer.bias && tap_row + channel == 0) sums.put_down(run, kBrickSize, own_bias, slice);
  }
  if (!sums.template total<kFanIn>(args.splits, job.tile, job.split)) return;
  store_filter_gradients<S::kFilterSize, 1>(sweep, sums, job.first_row, 0, [&](int column) {
    const Tap tap = H::element(corner, column);
    if (column < kBrickSize && H::in_window(sweep, tap))
      return sweep.filter_tap(tap.row, tap.col) * S::kGroupC + tap.channel;
    return S::kFilterSize + (column != kBrickSize || job.column_tile > 0);
  });
}

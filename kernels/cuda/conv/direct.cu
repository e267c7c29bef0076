// Direct convolution by FMA: a box's patch of the source is read into shared memory once, with its
// halo, and every tap is taken from there.
// Tiles     forward, dgrad: a block owns one box of pixels x `filters` channels of the result, and
//           a thread a strip of adjacent pixels x 4 channels.
//           wgrad: a block owns `filters` filters x one filter tile and sums over its split's
//           boxes; a thread owns 4 filters x one channel of one row of taps, for some strips.
//           A filter tile is the piece of the window handled at once: taps x `channels`.
// Layouts   As in implicit.cu. Shared memory holds sums' types, not stored ones.
// Edges     Padding loads as zero, and taps past the window's end are skipped.
#include "epilogue.cuh"

struct DirectTile {
  int filters, strip;
  int tap_rows, tap_cols, channels;
  int slices, columns;  // of wgrad's staged sums
  int threads;
};

constexpr int kFilterWidth = 4;

// One direction of a halo. It keeps only every kUnit-th pixel, if the window reads no others.
template <class Along, int kPositions, int kTaps>
struct Reach {
  static constexpr int kUnit =
      const_max(gcd(kPositions > 1 ? Along::kStride : 0, kTaps > 1 ? Along::kDilation : 0), 1);
  static constexpr int kStride = Along::kStride / kUnit, kDilation = Along::kDilation / kUnit;
  static constexpr int kLength = (kPositions - 1) * kStride + (kTaps - 1) * kDilation + 1;
};

// What one box reads of the source under one filter tile: a plane for each channel.
template <class Conv, DirectTile kTile>
struct Halo {
  using Real = typename Conv::Real;
  static constexpr Box kBox = Conv::kLayer.box;
  using Down = Reach<typename Conv::Rows, kBox.rows, kTile.tap_rows>;
  using Across = Reach<typename Conv::Cols, kBox.cols, kTile.tap_cols>;
  static constexpr int kPixels = kBox.images * Down::kLength * Across::kLength;
  static constexpr int kPlane = kPixels | 1;  // odd, so that channels fall in different banks
  static constexpr int kFilterTilesAcross = ceil_div(Conv::Cols::kMaxTaps, kTile.tap_cols);
  static constexpr int kChannelTiles = ceil_div(Conv::kSourceChannels, kTile.channels);
  static constexpr int kFilterTiles =
      ceil_div(Conv::Rows::kMaxTaps, kTile.tap_rows) * kFilterTilesAcross * kChannelTiles;

  Real* planes;

  // The window's element at a filter tile's corner.
  PYCNN_INLINE static Tap filter_tile(unsigned number) {
    return {int(number / kChannelTiles / kFilterTilesAcross * kTile.tap_rows),
            int(number / kChannelTiles % kFilterTilesAcross * kTile.tap_cols),
            int(number % kChannelTiles * kTile.channels)};
  }

  // Element `number` of the filter tile at `corner`.
  PYCNN_INLINE static Tap element(Tap corner, unsigned number) {
    const int tap = number / kTile.channels;
    return {corner.row + tap / kTile.tap_cols, corner.col + tap % kTile.tap_cols,
            corner.channel + int(number % kTile.channels)};
  }

  PYCNN_INLINE static bool in_window(const Conv& geometry, Tap tap) {
    return tap.row < geometry.rows.taps && tap.col < geometry.cols.taps &&
           tap.channel < Conv::kSourceChannels;
  }

  PYCNN_INLINE void load(const Conv& geometry, typename Conv::Index first_pixel, Tap corner) const {
    const auto origin = geometry.pixel_at(first_pixel);
    const auto source = source_of(geometry);
    block_strided_for<kTile.threads, kPixels * kTile.channels>([&](unsigned i) {
      const int channel = i % kTile.channels, pixel = i / kTile.channels;
      const int image = pixel / Across::kLength / Down::kLength;
      const int row = pixel / Across::kLength % Down::kLength, col = pixel % Across::kLength;
      const auto shift = source.at(image, corner.row * Conv::Rows::kDilation + row * Down::kUnit,
                                   corner.col * Conv::Cols::kDilation + col * Across::kUnit,
                                   corner.channel + channel);
      const bool real = origin.image + image < geometry.args.batch &&
                        corner.channel + channel < Conv::kSourceChannels;
      planes[channel * kPlane + pixel] =
          source.template read<1>(window_corner(geometry, origin) + shift.only_if(real))[0];
    });
  }

  // The values under a row of the filter tile's taps, from the box's pixel `pixel` on.
  PYCNN_INLINE const Real* line(unsigned pixel, int tap_row, int channel) const {
    const int image = pixel / kBox.cols / kBox.rows, row = pixel / kBox.cols % kBox.rows;
    const int down = image * Down::kLength + row * Down::kStride + tap_row * Down::kDilation;
    return planes + channel * kPlane + down * Across::kLength + pixel % kBox.cols * Across::kStride;
  }

  // Neighbouring pixels and taps meet the same values, which the compiler keeps in registers.
  PYCNN_INLINE static Vec<Real, kFilterWidth> under(const Real* line, int pixel, int tap_col) {
    return Vec<Real, kFilterWidth>(line[pixel * Across::kStride + tap_col * Across::kDilation]);
  }
};

template <class T, class Index, Layer kLayer, DirectTile kTile>
__global__ void __launch_bounds__(kTile.threads) conv_direct(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Real = typename Conv::Real;
  using H = Halo<Conv, kTile>;
  using Sums = Staging<Real, Conv::kBoxPixels, kTile.filters, ThreadBlock<kTile.threads>>;
  constexpr int kFilterTileSize = kTile.tap_rows * kTile.tap_cols * kTile.channels;
  constexpr int kVectors = kTile.filters / kFilterWidth;
  static_assert(kTile.threads == kVectors * Conv::kBoxPixels / kTile.strip);
  extern __shared__ __align__(128) char shared[];
  Real* weights = reinterpret_cast<Real*>(shared);  // (element of the filter tile, filter)
  const H halo{weights + kFilterTileSize * kTile.filters};
  wait_for_earlier_kernels();

  const auto job =
      Job<Index>::template of<Conv, Conv::kBoxPixels,
                              ceil_div(Conv::kResultChannels, kTile.filters)>(args, blockIdx.x, 0);
  const Conv geometry(args, job.part);
  const int first_column = job.column_tile * kTile.filters;
  const ImageEpilogue<Conv, Sums> epilogue(geometry, job.first_row, first_column);
  const int column = threadIdx.x % kVectors * kFilterWidth,
            pixel = threadIdx.x / kVectors * kTile.strip;
  Vec<Real, kFilterWidth> own[kTile.strip] = {};

  for (int filter_tile = 0; filter_tile < H::kFilterTiles; ++filter_tile) {
    const Tap corner = H::filter_tile(filter_tile);
    halo.load(geometry, job.first_row, corner);
    block_strided_for<kTile.threads, kFilterTileSize * kTile.filters>([&](unsigned i) {
      const Tap tap = H::element(corner, i / kTile.filters);
      const int filter = first_column + i % kTile.filters;
      const bool real = H::in_window(geometry, tap) && filter < Conv::kResultChannels;
      weights[i] = real ? Real(args.data.w[geometry.weight_offset(tap, filter)]) : 0;
    });
    __syncthreads();

    const int lines = min(kTile.tap_rows, geometry.rows.taps - corner.row) * kTile.channels;
#pragma unroll 1
    for (int i = 0; i < lines; ++i) {
      const int tap_row = unsigned(i) / kTile.channels, channel = unsigned(i) % kTile.channels;
      const Real* line = halo.line(pixel, tap_row, channel);
#pragma unroll
      for (int tap = 0; tap < kTile.tap_cols; ++tap) {
        if (corner.col + tap >= geometry.cols.taps) break;
        const int element = (tap_row * kTile.tap_cols + tap) * kTile.channels + channel;
        const auto weight =
            Lanes<Real, kFilterWidth>::load(weights + element * kTile.filters + column);
#pragma unroll
        for (int j = 0; j < kTile.strip; ++j) own[j] = own[j] + H::under(line, j, tap) * weight;
      }
    }
    __syncthreads();  // before the next filter tile, or the sums, overwrite this one
  }

  const Sums sums(shared);
#pragma unroll
  for (int j = 0; j < kTile.strip; ++j) sums.put(pixel + j, column, own[j]);
  __syncthreads();
  epilogue.store(sums);
}

template <class T, class Index, Layer kLayer, DirectTile kTile, int kFanIn>
__global__ void __launch_bounds__(kTile.threads) conv_direct_wgrad(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using Real = typename Conv::Real;
  using H = Halo<Conv, kTile>;
  using Sums =
      Staging<Real, kTile.filters, kTile.columns, ThreadBlock<kTile.threads>, kTile.slices>;
  constexpr int kFilterTileSize = kTile.tap_rows * kTile.tap_cols * kTile.channels;
  constexpr int kVectors = kTile.filters / kFilterWidth, kLines = kTile.tap_rows * kTile.channels;
  extern __shared__ __align__(128) char shared[];
  Real* gradients = reinterpret_cast<Real*>(shared);  // (pixel of the box, filter)
  const H halo{gradients + Conv::kBoxPixels * kTile.filters};
  wait_for_earlier_kernels();

  const auto job =
      Job<Index>::template of<Conv, kTile.filters, H::kFilterTiles>(args, blockIdx.x, blockIdx.y);
  const Conv geometry(args, job.part);
  const Tap corner = H::filter_tile(job.column_tile);
  const Gradients<Conv> dy{args.data.dy, args.data.dy_mask};
  const int own_filter = threadIdx.x % kVectors * kFilterWidth,
            slice = threadIdx.x / kVectors / kLines;
  const int channel = threadIdx.x / kVectors % kTile.channels;
  const int tap_row = threadIdx.x / kVectors % kLines / kTile.channels;
  const bool works = slice < kTile.slices;
  Vec<Real, kFilterWidth> own[kTile.tap_cols] = {}, own_bias(0);

  const StepRange boxes =
      StepRange::share<kFanIn>(args.pixels / Conv::kBoxPixels, job.split, gridDim.y);
  for (int box = boxes.first; box < boxes.first + boxes.count; ++box) {
    const Index first_pixel = Index(box) * Conv::kBoxPixels;
    halo.load(geometry, first_pixel, corner);
    block_strided_for<kTile.threads, Conv::kBoxPixels * kTile.filters>([&](unsigned i) {
      const auto pixel = geometry.pixel_at(first_pixel + i / kTile.filters);
      const int filter = job.first_row + i % kTile.filters;
      const auto place =
          dy.at(pixel.image, pixel.row, pixel.col, geometry.group * Conv::kGroupK + filter);
      gradients[i] = dy.template read<1>(place.only_if(pixel.real && filter < Conv::kGroupK))[0];
    });
    __syncthreads();

#pragma unroll 1
    for (int pixel = slice * kTile.strip; works && pixel < Conv::kBoxPixels;
         pixel += kTile.slices * kTile.strip) {
      const Real* line = halo.line(pixel, tap_row, channel);
      const auto at = geometry.pixel_at(first_pixel + pixel);
#pragma unroll
      for (int j = 0; j < kTile.strip; ++j) {
        // Past the grid's edge dy is zero, but the halo may hold an infinity.
        if (!at.real || at.col + j >= kLayer.grid_cols) break;
        const auto gradient =
            Lanes<Real, kFilterWidth>::load(gradients + (pixel + j) * kTile.filters + own_filter);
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
      sums.put_down(own_filter, column, own[tap], slice);
    }
    if (kLayer.bias && tap_row + channel == 0)
      sums.put_down(own_filter, kFilterTileSize, own_bias, slice);
  }
  if (!sums.template total<kFanIn>(args.splits, job.tile, job.split)) return;
  store_filter_gradients<Conv::kFilterSize, 1>(geometry, sums, job.first_row, 0, [&](int column) {
    const Tap tap = H::element(corner, column);
    if (column < kFilterTileSize && H::in_window(geometry, tap))
      return geometry.filter_tap(tap.row, tap.col) * Conv::kGroupC + tap.channel;
    return Conv::kFilterSize + (column != kFilterTileSize || job.column_tile > 0);
  });
}

// The input gradient of a layer with very few input channels, such as a net's first.
// As a product whose columns are those channels, it would read dy once for each tap and leave the
// tensor cores nearly empty. So the sum over filters comes first, and that over taps second:
//   per_tap[r,s,c][p,q] = sum over k of w[k,r,s,c] * dy[n,p,q,k]           by the main loop
//   dx[n,h,w,c] = sum of per_tap[r,s,c][p,q] over the taps that read (h,w)  from shared memory
// Tiles     A block owns a region of one image of dx. The product's columns are the pixels of dy
//           that read it, and its rows as many whole rows of taps as fit; it takes them in rounds.
//           A thread then sums for a few pixels of one column of the region.
// Layouts   As in implicit.cu, with one group.
// Edges     Pixels beyond dy are never summed, and those beyond dx are not stored.
#include "gemm.cuh"

struct Region {
  int rows, cols;
  int reader_rows, reader_cols;  // the most pixels of dy whose windows reach into it
};

// A line of dy for each pixel of a rectangle.
template <class Conv, Region kRegion>
struct Readers : PlainView {
  using Index = typename Conv::Index;
  static constexpr int kVectorWidth = vector_width<typename Conv::T>(Conv::kGroupK);
  static constexpr bool kRereads = true;

  Gradients<Conv> tensor;
  Index image;
  int top, left;

  PYCNN_INLINE Place<Index> line(unsigned i) const {
    const int row = i / kRegion.reader_cols, col = i % kRegion.reader_cols;
    return tensor.at(image, top + row, left + col, 0).only_if(row < kRegion.reader_rows);
  }
  PYCNN_INLINE Place<Index> spot(int j) const {
    return tensor.at(0, 0, 0, j).only_if(j < Conv::kGroupK);
  }
};

// The output whose tap reads input i; axis.out or more if there is none.
PYCNN_INLINE unsigned reader(Axis axis, int i, int tap) {
  const int reach = i + axis.pad - tap * axis.dilation;
  return reach >= 0 && unsigned(reach) % axis.stride == 0 ? unsigned(reach) / axis.stride
                                                          : axis.out;
}

template <class T, class Index, Layer kLayer, Tile kTile, Region kRegion>
__global__ void __launch_bounds__(kTile.threads(), kTile.resident)
    conv_thin_dgrad(const Arguments<T, Index> args) {
  using Conv = ConvGeometry<T, Index, kLayer>;
  using G = Gemm<T, kTile, false, true>;
  constexpr Axis rows = kLayer.window.rows, cols = kLayer.window.cols;
  constexpr int kTapRowSize = cols.taps * kLayer.c, kTapRows = kTile.rows / kTapRowSize;
  constexpr int kDown = ceil_div(rows.size, kRegion.rows);
  constexpr int kAcross = ceil_div(cols.size, kRegion.cols);
  constexpr int kRowsAtOnce = G::kThreads / kRegion.cols,
                kOwn = ceil_div(kRegion.rows, kRowsAtOnce);
  extern __shared__ __align__(128) char shared[];
  wait_for_earlier_kernels();

  const Index image = blockIdx.x / (kDown * kAcross);
  const int top = blockIdx.x / kAcross % kDown * kRegion.rows;
  const int left = blockIdx.x % kAcross * kRegion.cols;
  const Matrix<T, Index, Conv::kFilterSize, kTapRowSize> weights{{}, {args.data.w}, 0, kLayer.k};
  const Readers<Conv, kRegion> readers{{},
                                       {args.data.dy, args.data.dy_mask},
                                       image,
                                       rows.first_reader(top),
                                       cols.first_reader(left)};
  const unsigned own_row = threadIdx.x / kRegion.cols, w = left + threadIdx.x % kRegion.cols;
  const int end = own_row < kRowsAtOnce && w < cols.size ? min(top + kRegion.rows, rows.size) : 0;
  const typename Conv::Cols col_axis(w % cols.stride);

  Vec<typename Conv::Real, kLayer.c> sums[kOwn] = {};
#pragma unroll 1
  for (int first = 0; first < rows.taps; first += kTapRows) {
    const auto per_tap = G::multiply(shared, weights, readers, Index(first * kTapRowSize), Index(0),
                                     Steps<Index, kTile.k>{0, ceil_div(kLayer.k, kTile.k)});
    __syncthreads();
#pragma unroll 1
    for (int r = first; r < min(first + kTapRows, rows.taps); ++r) {
#pragma unroll(kOwn > 2 ? 1 : Conv::Cols::kMaxTaps)
      for (int j = 0; j < Conv::Cols::kMaxTaps; ++j) {
        const unsigned q = col_axis.start(w / cols.stride) + j * Conv::Cols::kDilation;
        if (j >= col_axis.taps || q >= cols.out) continue;
        const int tap = (r - first) * cols.taps + col_axis.filter_tap(j);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          const int h = top + own_row + i * kRowsAtOnce;
          const unsigned p = reader(rows, h, r);
          if (h >= end || p >= rows.out) continue;
          const int pixel = (p - readers.top) * kRegion.reader_cols + q - readers.left;
#pragma unroll
          for (int c = 0; c < kLayer.c; ++c)
            sums[i][c] += per_tap.template get<1>(tap * kLayer.c + c, pixel)[0];
        }
      }
    }
    __syncthreads();  // the next round's stages take the sums' place
  }

#pragma unroll
  for (int i = 0; i < kOwn * kLayer.c; ++i) {
    const int own = i / kLayer.c, c = i % kLayer.c, h = top + own_row + own * kRowsAtOnce;
    if (h < end) args.data.result[Inputs<Conv>::at(image, h, w, c).offset] = T(sums[own][c]);
  }
}

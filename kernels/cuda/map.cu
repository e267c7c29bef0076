// The Map problem: y = op(arguments) over strided views.
// Layouts   With kWidth > 1, the last dimension has stride 1 in y and 1 or 0 in each argument, and
//           every pack is aligned. Only a map of one dimension may end in part of a pack.
// Aliasing  y may be an argument that has the same view: a thread reads before it writes.
#include "flat.cuh"

#include "../common/elementwise.h"

#define PYCNN_OP(name)                       \
  struct name##_op {                         \
    template <class... Real>                 \
    PYCNN_INLINE static auto of(Real... x) { \
      return name(x...);                     \
    }                                        \
  };
// clang-format off
PYCNN_OP(copy) PYCNN_OP(neg) PYCNN_OP(abs) PYCNN_OP(sign) PYCNN_OP(exp) PYCNN_OP(log) PYCNN_OP(sqrt)
PYCNN_OP(add) PYCNN_OP(sub) PYCNN_OP(mul) PYCNN_OP(div) PYCNN_OP(pow) PYCNN_OP(muladd)
PYCNN_OP(maximum) PYCNN_OP(minimum) PYCNN_OP(where)
PYCNN_OP(eq) PYCNN_OP(ne) PYCNN_OP(lt) PYCNN_OP(le)
PYCNN_OP(relu) PYCNN_OP(relu_grad) PYCNN_OP(relu6) PYCNN_OP(relu6_grad)
PYCNN_OP(leaky_relu) PYCNN_OP(leaky_relu_grad) PYCNN_OP(bce) PYCNN_OP(bce_grad)
PYCNN_OP(tanh) PYCNN_OP(tanh_grad) PYCNN_OP(sigmoid) PYCNN_OP(sigmoid_grad)
PYCNN_OP(gelu) PYCNN_OP(gelu_grad) PYCNN_OP(gelu_tanh) PYCNN_OP(gelu_tanh_grad)
#undef PYCNN_OP

template <class Index, int kRank>
struct Coordinates {
  // clang-format on
  Index along[kRank];
};

template <class T, class Index, int kRank>
struct View {
  T* data;
  Coordinates<Index, kRank> strides;

  PYCNN_INLINE T* at(const Coordinates<Index, kRank>& place) const {
    Index offset = 0;
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) offset += place.along[dim] * strides.along[dim];
    return data + offset;
  }
};

// An argument is a view or a constant. Converting it is left until all have been asked for.
template <int kWidth, class T, class Index, int kRank>
PYCNN_INLINE Pack<T, kWidth> fetch(const View<const T, Index, kRank>& view,
                                   const Coordinates<Index, kRank>& place, Index left) {
  const T* from = view.at(place);
  if (kWidth > 1 && view.strides.along[kRank - 1] == 0)
    return bit_cast<Pack<T, kWidth>>(Vec<T, kWidth>(*from));
  return Pack<T, kWidth>::load(from, left);
}

template <int kWidth, class Real, class... Unused>
PYCNN_INLINE Pack<Real, kWidth> fetch(Real constant, const Unused&...) {
  return Pack<Real, kWidth>::of(Vec<Real, kWidth>(constant));
}

template <class Op, class Real, int kWidth, class... Arguments>
PYCNN_INLINE Vec<Real, kWidth> lane_by_lane(const Arguments&... x) {
  return [](const auto&... values) {
    Vec<Real, kWidth> y;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) y[i] = Op::of(values[i]...);
    return y;
  }(x.template values<Real>()...);
}

template <class Op, class Real, int kWidth, bool kChecked, class Y, class Index, int kRank,
          class... Arguments>
__global__ __launch_bounds__(kBlock) void map(Index size, Coordinates<Index, kRank> shape,
                                              const long long* fault, View<Y, Index, kRank> y,
                                              Arguments... x) {
  wait_for_earlier_kernels();
  Index rest = thread_in_grid<Index>() * kWidth;
  if (rest >= size || (kChecked && *fault)) return;
  const Index left = kRank == 1 ? size - rest : kWidth;
  Coordinates<Index, kRank> place;
#pragma unroll
  for (int dim = kRank - 1; dim > 0; --dim) {
    place.along[dim] = rest % shape.along[dim];
    rest /= shape.along[dim];
  }
  place.along[0] = rest;
  const auto result = lane_by_lane<Op, Real, kWidth>(fetch<kWidth>(x, place, left)...);
  Lanes<Real, kWidth>::store(y.at(place), result, left);
}

// A copy whose last two dimensions are (rows, columns), with y dense along the columns and x along
// the rows. A block turns one square through shared memory, so that both sides move whole sectors.
// Requires  rows % kRead == 0 and columns % kWritten == 0, and every pack aligned.
constexpr int kSquare = 64;

template <class Real, int kRead, int kWritten, class X, class Y, class Index, int kRank>
__global__ __launch_bounds__(kBlock) void transpose(Coordinates<Index, kRank> shape,
                                                    View<Y, Index, kRank> y,
                                                    View<const X, Index, kRank> x) {
  wait_for_earlier_kernels();
  constexpr int kRow = kRank - 2, kColumn = kRank - 1;
  __shared__ Real square[kSquare][kSquare + 1];  // the padding spreads a column over the banks

  Coordinates<Index, kRank> corner;
  Index rest = blockIdx.x;
#pragma unroll
  for (int dim = kRank - 1; dim >= 0; --dim) {
    const int step = dim >= kRow ? kSquare : 1;
    const Index count = ceil_div(shape.along[dim], step);
    corner.along[dim] = rest % count * step;
    rest /= count;
  }
  const Index rows = shape.along[kRow] - corner.along[kRow];
  const Index columns = shape.along[kColumn] - corner.along[kColumn];
  const X* from = x.at(corner);
  Y* to = y.at(corner);

  // Loads are unconditional, so that all are in flight at once; past the edge they read the corner.
#pragma unroll
  for (int round = 0; round < kSquare * kSquare / kRead / kBlock; ++round) {
    const int at = (round * kBlock + threadIdx.x) * kRead, row = at % kSquare, col = at / kSquare;
    const Index offset = row < rows && col < columns ? row + col * x.strides.along[kColumn] : 0;
    const auto values = Lanes<Real, kRead>::load(from + offset);
#pragma unroll
    for (int i = 0; i < kRead; ++i) square[row + i][col] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int round = 0; round < kSquare * kSquare / kWritten / kBlock; ++round) {
    const int at = (round * kBlock + threadIdx.x) * kWritten, col = at % kSquare,
              row = at / kSquare;
    Vec<Real, kWritten> values;
#pragma unroll
    for (int i = 0; i < kWritten; ++i) values[i] = square[row][col + i];
    if (row < rows && col < columns)
      Lanes<Real, kWritten>::store(to + row * y.strides.along[kRow] + col, values);
  }
}

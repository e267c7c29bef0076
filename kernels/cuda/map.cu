// The Map problem: an expression over strided views.
// Layouts   With kWidth > 1, the last dimension has stride 1 in each result and 1 or 0 in each
//           argument, and every pack is aligned. Only one dimension may end in part of a pack.
// Aliasing  A result may be an argument that has the same view: a thread reads before it writes.
#include "expression.cuh"
#include "flat.cuh"

template <class Index, int kRank>
struct Coordinates {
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

// An operand is a view, a constant or a result, which reads as 0.
// Converting it is left until all have been asked for.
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

template <int kWidth, class T, class Index, int kRank>
PYCNN_INLINE Pack<T, kWidth> fetch(const View<T, Index, kRank>&, const Coordinates<Index, kRank>&,
                                   Index) {
  return {};
}

template <class Operand>
constexpr bool kIsResult = false;
template <class T, class Index, int kRank>
constexpr bool kIsResult<View<T, Index, kRank>> = !kSame<T, const T>;

// The last kResults operands are the results.
template <class Real, int kWidth, bool kChecked, int kResults, class Index, int kRank,
          class... Operands>
__global__ __launch_bounds__(kBlock) void map(Index size, Coordinates<Index, kRank> shape,
                                              const long long* fault, Operands... operands) {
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
  Vec<Real, kWidth> y[kResults];
  [&](const auto&... packs) {
    evaluate({packs.template values<Real>()...}, Vec<Real, kWidth>(0), y);
  }(fetch<kWidth>(operands, place, left)...);
  int result = kResults - int(sizeof...(Operands));
  const auto store = [&]<class Operand>(const Operand& operand) {
    if constexpr (kIsResult<Operand>)
      Lanes<Real, kWidth>::store(operand.at(place), y[result], left);
    ++result;
  };
  (store(operands), ...);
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

// Softmax, its gradient and cross-entropy. See lines.cuh for who reads what.
// Passes    If kHeld, a block's lines stay in shared memory and global memory is read once.
// Range     The line's maximum is subtracted before any exponential.
#include "lines.cuh"

#include "../common/loss.h"

// A long row leaves room for only one block in an SM, which must then be a large one.
constexpr int kMaxBlock = 1024;

template <bool kRow>
constexpr int kMaxThreads = kRow ? kMaxBlock : kBlock;

struct Max {
  template <class V>
  PYCNN_INLINE V operator()(V a, V b) const {
    return fmax(a, b);  // a NaN is lost here, but reaches the sum of exponentials
  }
};

// Exact exponentials would make a 16-bit softmax compute-bound, and round to the same values.
template <class T, class Real, int N>
PYCNN_INLINE Vec<Real, N> exp_for(Vec<Real, N> x) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = kIsHalf<T> ? quick_exp(x[i]) : exp(x[i]);
  return x;
}

// Each lane's total over its whole line.
template <bool kRow, class Group, class V, class Combine = Sum>
PYCNN_INLINE V over_line(const Group& group, const V& lanes, Combine combine = {}) {
  const auto total = group.reduce(reduce_lanes<kRow>(lanes, combine), combine);
  if constexpr (kRow)
    return V(total[0]);
  else
    return total;
}

template <class V>
struct Normaliser {
  V peak;
  V term;  // the reciprocal of the sum of exp(x - peak), or else its logarithm
};

template <class T, class V, bool kRow, class Passes>
PYCNN_INLINE Normaliser<V> normaliser(const Passes& passes, bool logarithm) {
  V peak(-infinity<Accumulator<T>>()), sum(0);
  passes.first([&](const auto& pack, const auto&) { peak = fmax(peak, pack.values()); });
  peak = over_line<kRow>(passes.group, peak, Max{});
  if (logarithm) {
    V peaks(0);
    passes.again([&](const auto& pack, const auto&) {
      const V shifted = pack.values() - peak;
      sum = sum + select(shifted == V(0), V(0), exp_for<T>(shifted));
      peaks = peaks + select(shifted == V(0), V(1), V(0));
    });
    sum = over_line<kRow>(passes.group, sum);
    return {peak, log_of_sum(sum, over_line<kRow>(passes.group, peaks))};
  }
  passes.again(
      [&](const auto& pack, const auto&) { sum = sum + exp_for<T>(pack.values() - peak); });
  return {peak, V(1) / over_line<kRow>(passes.group, sum)};
}

template <class T, int kWidth, bool kRow, bool kHeld, class Index>
__global__ __launch_bounds__(kMaxThreads<kRow>) void softmax(Lines<Index> lines, const T* x, T* y,
                                                             bool logarithm) {
  wait_for_earlier_kernels();
  using Packed = Pack<T, kWidth>;
  using V = Vec<Accumulator<T>, kWidth>;
  const LineGroup<Index, kMaxThreads<kRow>> group(lines, kRow);
  const auto passes = passes_over<kHeld>(
      group, [&](const auto& place) { return Packed::load(x + place.at * kWidth); });

  const Normaliser<V> line = normaliser<T, V, kRow>(passes, logarithm);
  passes.again([&](const Packed& pack, const auto& place) {
    const V shifted = pack.values() - line.peak;
    Packed::of(logarithm ? shifted - line.term : exp_for<T>(shifted) * line.term)
        .store(y + place.at * kWidth);
  });
}

template <class T, int kWidth, bool kRow, bool kHeld, class Index>
__global__ __launch_bounds__(kMaxThreads<kRow>) void softmax_backward(Lines<Index> lines,
                                                                      const T* dy, const T* y,
                                                                      T* dx, bool logarithm) {
  wait_for_earlier_kernels();
  using Packed = Pack<T, kWidth>;
  using V = Vec<Accumulator<T>, kWidth>;
  struct Both {
    Packed dy, y;
  };
  const LineGroup<Index, kMaxThreads<kRow>> group(lines, kRow);
  const auto passes = passes_over<kHeld>(group, [&](const auto& place) {
    return Both{Packed::load(dy + place.at * kWidth), Packed::load(y + place.at * kWidth)};
  });

  V sum(0);
  passes.first([&](const Both& both, const auto&) {
    sum = sum + softmax_grad_term(logarithm, both.dy.values(), both.y.values());
  });
  sum = over_line<kRow>(group, sum);
  passes.again([&](const Both& both, const auto& place) {
    const V gradient = softmax_grad(logarithm, both.dy.values(), both.y.values(), sum);
    Packed::of(gradient).store(dx + place.at * kWidth);
  });
}

// The sum over all threads of the block, whose size is known only at run time.
template <class Real>
PYCNN_INLINE Real sum_over_block(Real value) {
  return LineGroup<int, kMaxBlock>({1, 0, 1, int(blockDim.x)}, true).reduce(Vec<Real, 1>(value))[0];
}

// The sum over all threads of the grid. True in the one thread that then holds it.
template <class Real>
PYCNN_INLINE bool sum_over_grid(Real& value, Real* partials, int* ticket) {
#pragma unroll 1
  for (bool whole = gridDim.x == 1;; whole = true) {
    value = sum_over_block(value);
    if (whole) return threadIdx.x == 0;
    if (threadIdx.x == 0) partials[blockIdx.x] = value;
    if (!last_block_done(ticket, gridDim.x)) return false;
    value = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += blockDim.x) value += partials[i];
  }
}

template <class Real>
struct Labels {
  const long long* of_row;
  const Real* weights;  // of each class, or null
  long long rows, classes, ignored;

  // The weights of rows first, first + stride and so on: a share of what a mean is divided by.
  PYCNN_INLINE Real weigh(long long first, long long stride) const {
    Real total = 0;
    for (long long row = first; row < rows; row += stride) {
      const long long label = of_row[row];
      if (label != ignored && label >= 0 && label < classes) total += weights ? weights[label] : 1;
    }
    return total;
  }
};

// For more rows than each block of cross_entropy could afford to weigh for itself.
template <class Real>
__global__ __launch_bounds__(kBlock) void weigh_labels(Labels<Real> labels, Real* total,
                                                       Real* partials, int* ticket) {
  wait_for_earlier_kernels();
  Real sum = labels.weigh(thread_in_grid<long long>(), 1LL * gridDim.x * kBlock);
  if (sum_over_grid(sum, partials, ticket)) *total = sum;
}

enum class Reduction { mean, sum, none };

template <class Real>
struct Criterion {
  Reduction reduction;
  bool logits;
  Real smoothing;
  const Real* total_weight;  // from weigh_labels, or null
};

template <class T, class Dx, int kWidth, bool kHeld, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kMaxBlock) void cross_entropy(Lines<Index> lines, const T* x,
                                                           Labels<Real> labels,
                                                           Criterion<Real> criterion,
                                                           long long* fault, Real* loss, Dx* dx,
                                                           Real* partials, int* ticket) {
  wait_for_earlier_kernels();
  using Packed = Pack<T, kWidth>;
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const LineGroup<Index, kMaxBlock> group(lines, true);
  const auto passes = passes_over<kHeld>(
      group, [&](const auto& place) { return Packed::load(x + place.at * kWidth); });

  const long long label = group.real ? labels.of_row[group.line] : labels.ignored;
  const Normaliser<V> row = normaliser<T, V, true>(passes, true);  // while the label loads
  const bool counted = label != labels.ignored && in_range(label, labels.classes, fault);
  Real divisor = 1;
  if (criterion.total_weight)
    divisor = *criterion.total_weight;
  else if (criterion.reduction == Reduction::mean)
    divisor = sum_over_block(labels.weigh(threadIdx.x, blockDim.x));

  const auto target = [&](Index position) {
    V hit;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) hit[i] = position * kWidth + i == Index(label);
    const V weight = labels.weights ? L::load(labels.weights + position * kWidth) : V(1);
    return target_share(hit, weight, V(criterion.smoothing), V(labels.classes));
  };
  V total(0);
  group.template for_each<1>([&](const auto& place) { return target(place.position); },
                             [&](const V& share, const auto&) { total = total + share; });
  total = over_line<true>(group, total);

  const V scale(1 / divisor);
  V cost(0);
  passes.again([&](const Packed& pack, const auto& place) {
    const V log_probability =
        criterion.logits ? pack.values() - row.peak - row.term : pack.values();
    const V share = target(place.position);
    cost = cost + cross_entropy_term(share, log_probability);
    // An ignored row gets zeros, but NaN where its softmax is, as in PyTorch.
    const V own = cross_entropy_grad(criterion.logits, counted ? share : V(0),
                                     counted ? total : V(0), log_probability);
    L::store(dx + place.at * kWidth, counted ? own * scale : own);
  });

  Real sum = counted ? reduce_lanes<true>(cost)[0] : 0;
  if (criterion.reduction == Reduction::none) {
    sum = group.reduce(Vec<Real, 1>(sum))[0];
    if (group.leads()) loss[group.line] = sum;
  } else if (sum_over_grid(sum, partials, ticket)) {
    *loss = sum / divisor;
  }
}

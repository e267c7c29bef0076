// Group norm of (images, pixels, channels), and layer norm of rows. See lines.cuh for who reads
// what. Groups    A line is one image's pixels, for a pack of channels. Sums are first taken along
// those
//           lines, and a small kernel then joins the channels of each group.
// Rows      If kHeld, a block's rows stay in shared memory and global memory is read once.
#include "lines.cuh"

#include "../common/group_norm.h"

// A long row leaves room for only one block in an SM, which must then be a large one.
constexpr int kMaxBlock = 1024;

template <class Real>
struct Statistics {
  const Real *mean, *var, *gamma;
  Real eps;
};

struct Grouping {
  int channels, group_size;
};

// Each lane's entry in a table with one for each image and group.
template <int kWidth, class Real, class Index>
PYCNN_INLINE Vec<Real, kWidth> of_groups(const Real* table, Index line, const Grouping& grouping) {
  Vec<Real, kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = table[(line * kWidth + i) / grouping.group_size];
  return values;
}

template <class Real>
struct Both {
  Real first, second;

  PYCNN_INLINE Both operator+(const Both& other) const {
    return {first + other.first, second + other.second};
  }
};

// From each channel's statistics to its group's. A line is the channels of one group.
template <class Real, class Index>
__global__ __launch_bounds__(kBlock) void join_moments(Lines<Index> lines, const Real* means,
                                                       const Real* vars, Real* mean, Real* var) {
  wait_for_earlier_kernels();
  const LineGroup<Index> group(lines, true);
  const Real pivot = group.real ? means[group.line * lines.length] : 0;
  Both<Real> sums{0, 0};
  group.for_each([&](const auto& place) { return Both<Real>{means[place.at], vars[place.at]}; },
                 [&](const Both<Real>& own, const auto&) {
                   const Real gap = own.first - pivot;
                   sums = sums + Both<Real>{gap, gap * gap + own.second};
                 });
  sums = group.reduce(sums);
  if (!group.leads()) return;
  const auto all = Moments<Real>::around(pivot, lines.length, sums.first, sums.second);
  mean[group.line] = all.mean, var[group.line] = all.variance();
}

template <class T, int kWidth, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void group_norm(Lines<Index> lines, Grouping grouping,
                                                     const T* x, Statistics<Real> statistics,
                                                     const Real* beta, T* y) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const LineGroup<Index> group(lines, false);
  if (!group.real) return;
  const int c = group.line % lines.inner * kWidth;
  const V mean = of_groups<kWidth>(statistics.mean, group.line, grouping);
  const V var = of_groups<kWidth>(statistics.var, group.line, grouping);
  const V scale = L::load(statistics.gamma + c) * inverse_deviation(var, V(statistics.eps));
  const V shift = L::load(beta + c);
  group.for_each([&](const auto& place) { return Pack<T, kWidth>::load(x + place.at * kWidth); },
                 [&](const auto& pack, const auto& place) {
                   L::store(y + place.at * kWidth, batch_norm(pack.values(), mean, scale, shift));
                 });
}

// A pack of dy, with the same pack of x.
template <class T>
struct Backward {
  const T *dy, *x;

  template <int kWidth, class Index>
  PYCNN_INLINE Both<Pack<T, kWidth>> load(const PackPlace<Index>& place) const {
    return {Pack<T, kWidth>::load(dy + place.at * kWidth),
            Pack<T, kWidth>::load(x + place.at * kWidth)};
  }
};

// Each line's sums of dy * normalised x and of dy. With kRows the lines are layer norm's columns,
// along which the statistics change.
template <class T, int kWidth, bool kRows, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void backward_sums(Lines<Index> lines, Grouping grouping,
                                                        Backward<T> inputs,
                                                        Statistics<Real> statistics, Real* products,
                                                        Real* sums, void* partials, int* tickets) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  struct Loaded {
    Both<Pack<T, kWidth>> packs;
    Real mean, var;
  };
  const LineGroup<Index> group(lines, false);
  const Index line = group.real ? group.line : 0;
  const V mean = kRows ? V(0) : of_groups<kWidth>(statistics.mean, line, grouping);

  const Both<V> none{V(0), V(0)};
  Both<V> found = none;
  group.for_each(
      [&](const auto& place) {
        return Loaded{inputs.template load<kWidth>(place),
                      kRows ? statistics.mean[place.position] : 0,
                      kRows ? statistics.var[place.position] : 0};
      },
      [&](const Loaded& loaded, const auto&) {
        const V dy = loaded.packs.first.values(), x = loaded.packs.second.values();
        const V centred =
            kRows ? (x - V(loaded.mean)) * V(inverse_deviation(loaded.var, statistics.eps))
                  : x - mean;
        found = found + Both<V>{dy * centred, dy};
      });

  if (!group.gather(found, none, partials, tickets)) return;
  if constexpr (!kRows) {
    const V var = of_groups<kWidth>(statistics.var, line, grouping);
    found.first = found.first * inverse_deviation(var, V(statistics.eps));
  }
  L::store(products + line * kWidth, found.first);
  L::store(sums + line * kWidth, found.second);
}

// From each channel's sums to its group's slope and offset. A line is the channels of one group.
template <class Real, class Index>
__global__ __launch_bounds__(kBlock) void join_sums(Lines<Index> lines, Grouping grouping,
                                                    const Real* products, const Real* sums,
                                                    const Real* gamma, Real count, Real* slopes,
                                                    Real* offsets) {
  wait_for_earlier_kernels();
  const LineGroup<Index> group(lines, true);
  Both<Real> total{0, 0};
  group.for_each(
      [&](const auto& place) {
        const Real scale = gamma[place.at % grouping.channels];
        return Both<Real>{scale * products[place.at], scale * sums[place.at]};
      },
      [&](const Both<Real>& own, const auto&) { total = total + own; });
  total = group.reduce(total);
  if (!group.leads()) return;
  slopes[group.line] = total.first / count, offsets[group.line] = total.second / count;
}

template <class T, int kWidth, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kBlock) void group_norm_backward(Lines<Index> lines, Grouping grouping,
                                                              Backward<T> inputs,
                                                              Statistics<Real> statistics,
                                                              const Real* slopes,
                                                              const Real* offsets, T* dx) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const LineGroup<Index> group(lines, false);
  if (!group.real) return;
  const auto own = [&](const Real* table) {
    return of_groups<kWidth>(table, group.line, grouping);
  };
  const GroupBackward<V> backward{own(statistics.mean),
                                  inverse_deviation(own(statistics.var), V(statistics.eps)),
                                  own(offsets), own(slopes)};
  const V gamma = L::load(statistics.gamma + group.line % lines.inner * kWidth);
  group.for_each([&](const auto& place) { return inputs.template load<kWidth>(place); },
                 [&](const auto& packs, const auto& place) {
                   L::store(dx + place.at * kWidth,
                            backward.dx(packs.first.values() * gamma, packs.second.values()));
                 });
}

template <class T, int kWidth, bool kHeld, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kMaxBlock) void layer_norm(Lines<Index> lines, const T* x,
                                                        const Real* gamma, const Real* beta, T* y,
                                                        Real* means, Real* vars, Real eps) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const LineGroup<Index, kMaxBlock> group(lines, true);
  const auto passes = passes_over<kHeld>(
      group, [&](const auto& place) { return Pack<T, kWidth>::load(x + place.at * kWidth); });
  const auto row_mean = [&](const V& sums) {
    return group.reduce(reduce_lanes<true>(sums))[0] / Real(lines.length * kWidth);
  };

  const Real pivot =
      group.real ? Lanes<Real, 1>::load(x + group.line * lines.length * kWidth)[0] : 0;
  V sum(0), squares(0);
  passes.first([&](const auto& pack, const auto&) { sum = sum + (pack.values() - V(pivot)); });
  const Real mean = pivot + row_mean(sum);
  passes.again([&](const auto& pack, const auto&) {
    const V gap = pack.values() - V(mean);
    squares = squares + gap * gap;
  });
  const Real var = row_mean(squares), inverse = inverse_deviation(var, eps);
  passes.again([&](const auto& pack, const auto& place) {
    const Index c = place.position * kWidth;
    L::store(y + place.at * kWidth, batch_norm(pack.values(), V(mean),
                                               L::load(gamma + c) * V(inverse), L::load(beta + c)));
  });
  if (group.leads()) means[group.line] = mean, vars[group.line] = var;
}

template <class T, int kWidth, bool kHeld, class Index, class Real = Accumulator<T>>
__global__ __launch_bounds__(kMaxBlock) void layer_norm_backward(Lines<Index> lines,
                                                                 Backward<T> inputs,
                                                                 Statistics<Real> statistics,
                                                                 T* dx) {
  wait_for_earlier_kernels();
  using L = Lanes<Real, kWidth>;
  using V = typename L::Vector;
  const LineGroup<Index, kMaxBlock> group(lines, true);
  const auto passes = passes_over<kHeld>(
      group, [&](const auto& place) { return inputs.template load<kWidth>(place); });
  const auto scaled = [&](const auto& packs, const auto& place) {
    return packs.first.values() * L::load(statistics.gamma + place.position * kWidth);
  };
  const Index row = group.real ? group.line : 0;
  GroupBackward<V> backward{V(statistics.mean[row]),
                            V(inverse_deviation(statistics.var[row], statistics.eps))};

  Both<Real> sums{0, 0};
  passes.first([&](const auto& packs, const auto& place) {
    const V g = scaled(packs, place), along = g * backward.normalised(packs.second.values());
    sums = sums + Both<Real>{reduce_lanes<true>(g)[0], reduce_lanes<true>(along)[0]};
  });
  sums = group.reduce(sums);
  const Real count = lines.length * kWidth;
  backward.offset = V(sums.first / count), backward.slope = V(sums.second / count);
  passes.again([&](const auto& packs, const auto& place) {
    L::store(dx + place.at * kWidth, backward.dx(scaled(packs, place), packs.second.values()));
  });
}

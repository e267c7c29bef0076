// The Reduce problem, and global average pooling. See lines.cuh for who reads what.
// Sums      Lanes, then threads, then splits are added in a fixed order.
#include "lines.cuh"

// What a line's elements become, how two such combine, and what is stored.
template <class Real, bool kSquares>
struct Total {
  Real sum;

  PYCNN_INLINE static Total none() { return {0}; }
  PYCNN_INLINE static Total of(Real x, long long) { return {kSquares ? x * x : x}; }
  PYCNN_INLINE Total with(Total other) const { return {sum + other.sum}; }

  template <class Y>
  PYCNN_INLINE Y result(long long divisor) const {
    return Y(divisor == 1 ? sum : sum / Real(divisor));
  }
};

template <class Real>
PYCNN_INLINE Real lowest() {
  if constexpr (kSame<Real, long long>)
    return -0x7fffffffffffffffLL - 1;
  else
    return -infinity<Real>();
}

template <class Real>
struct Maximum {
  Real value;

  PYCNN_INLINE static Maximum none() { return {lowest<Real>()}; }
  PYCNN_INLINE static Maximum of(Real x, long long) { return {x}; }
  PYCNN_INLINE Maximum with(Maximum other) const {
    return value > other.value || value != value ? *this : other;
  }

  template <class Y>
  PYCNN_INLINE Y result(long long) const {
    return value;
  }
};

// NaN beats every number, and the first of equals wins, whatever the order in which they meet.
template <class Real, class Index>
struct FirstMaximum {
  using Position = Conditional<sizeof(Real) == 8, long long, Index>;  // so that there is no padding
  Real value;
  Position position;

  PYCNN_INLINE static FirstMaximum none() {
    return {lowest<Real>(), Position(~0ULL >> (65 - 8 * sizeof(Position)))};
  }
  PYCNN_INLINE static FirstMaximum of(Real x, Position position) { return {x, position}; }
  PYCNN_INLINE FirstMaximum with(FirstMaximum other) const {
    const bool nan = value != value, other_nan = other.value != other.value;
    const bool tie = (value == other.value) | (nan & other_nan);
    const bool wins = tie ? position < other.position : (value > other.value) | nan;
    return {wins ? value : other.value, wins ? position : other.position};
  }

  template <class Y>
  PYCNN_INLINE Y result(long long) const {
    return position;
  }
};

template <class State, class T, class Y, int kWidth, bool kRow, class Index>
__global__ __launch_bounds__(kBlock) void reduce(Lines<Index> lines, const T* x, Y* y,
                                                 long long divisor, void* partials, int* tickets) {
  wait_for_earlier_kernels();
  constexpr int kLines = kRow ? 1 : kWidth;
  using States = Vec<State, kLines>;
  const LineGroup<Index> group(lines, kRow);

  States found(State::none());
  group.for_each(
      [&](const auto& place) { return Pack<T, kWidth>::load(x + place.at * kWidth); },
      [&](const auto& pack, const auto& place) {
        const auto values = pack.values();
        Vec<State, kWidth> lanes;
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          lanes[i] = State::of(values[i], kRow ? place.position * kWidth + i : place.position);
        const States next = reduce_lanes<kRow>(lanes, [](State a, State b) { return a.with(b); });
#pragma unroll
        for (int i = 0; i < kLines; ++i) found[i] = found[i].with(next[i]);
      });

  const auto combine = [](States a, const States& b) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) a[i] = a[i].with(b[i]);
    return a;
  };
  if (!group.gather(found, States(State::none()), partials, tickets, combine)) return;
  Vec<Y, kLines> results;
#pragma unroll
  for (int i = 0; i < kLines; ++i) results[i] = found[i].template result<Y>(divisor);
  bit_cast<Pack<Y, kLines>>(results).store(y + group.line * kLines);
}

// Reading and writing by index, along the middle axis of an (n, length, channels) array.
// Threads   One for each pack of channels. With kShared, one line of indices serves all lines.
// Requires  channels % kWidth == 0, and kWidth == 1 unless the indices are shared.
#include "flat.cuh"

#include "../common/indexing.h"

// `count` indices into each line of `size` values.
template <class Index>
struct Indexing {
  Index elements;  // that this launch covers
  Index count, size, channels, lowest;

  // Of element `at`, along its line of that length.
  PYCNN_INLINE Index position(Index at, Index length) const { return at / channels % length; }

  // The element at `position` of the same line, in an array whose lines are `other` long.
  PYCNN_INLINE Index in_line(Index at, Index length, Index other, Index position) const {
    return (at / channels / length * other + position) * channels + at % channels;
  }
};

template <class T, int kWidth, bool kShared, class Index>
__global__ __launch_bounds__(kBlock) void take(Indexing<Index> by, const T* x,
                                               const long long* indices, long long* fault, T* y) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= by.elements) return;
  const long long index = wrapped(indices[kShared ? by.position(at, by.count) : at], by.lowest);
  Pack<T, kWidth> pack{};
  if (in_range(index, by.size, fault))
    pack = pack.load(x + by.in_line(at, by.count, by.size, index));
  pack.store(y + at);
}

// Scatter, in two steps. Each place, at first -1, learns the last position that points to it.
template <class Index>
__global__ __launch_bounds__(kBlock) void scatter_claim(Indexing<Index> by,
                                                        const long long* indices, long long* fault,
                                                        Index* winners) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>();
  if (at >= by.elements) return;
  const long long index = wrapped(indices[at], by.lowest);
  if (in_range(index, by.size, fault))
    atomicMax(winners + by.in_line(at, by.count, by.size, index), by.position(at, by.count));
}

template <class T, int kWidth, bool kShared, class Index>
__global__ __launch_bounds__(kBlock) void scatter_collect(Indexing<Index> by, const T* x,
                                                          const Index* winners, T* y) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= by.elements) return;
  const Index winner = winners[kShared ? by.position(at, by.size) : at];
  Pack<T, kWidth> pack{};
  if (winner >= 0) pack = pack.load(x + by.in_line(at, by.size, by.count, winner));
  pack.store(y + at);
}

// Ahead of a sort, which must bring the two names of one place together.
template <class Index>
__global__ __launch_bounds__(kBlock) void wrap_indices(Index size, long long lowest,
                                                       const long long* indices, long long* y) {
  wait_for_earlier_kernels();
  const Index at = thread_in_grid<Index>();
  if (at < size) y[at] = wrapped(indices[at], lowest);
}

// Scatter-add into zeros, from the indices in sorted order and the positions that they came from.
// The thread at the start of each run of equal indices sums it. The sort is stable, so that is in
// the order of the positions.
template <class T, int kWidth, bool kShared, class Index>
__global__ __launch_bounds__(kBlock) void scatter_add(Indexing<Index> by, const T* x,
                                                      const long long* sorted,
                                                      const long long* origins, long long* fault,
                                                      T* y) {
  wait_for_earlier_kernels();
  using L = Lanes<Accumulator<T>, kWidth>;
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= by.elements) return;
  const Index step = kShared ? 1 : by.channels, first = by.in_line(at, by.count, by.count, 0);
  Index position = by.position(at, by.count), entry = kShared ? position : at;
  const long long index = sorted[entry];
  if ((position > 0 && sorted[entry - step] == index) || !in_range(index, by.size, fault)) return;
  typename L::Vector sum(0);
  for (; position < by.count && sorted[entry] == index; ++position, entry += step)
    sum = sum + L::load(x + first + Index(origins[entry]) * by.channels);
  L::store(y + by.in_line(at, by.count, by.size, index), sum);
}

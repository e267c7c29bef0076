// A stable merge sort along the middle axis of an (outer, length, inner) array. NaN is the largest.
// Threads   One for each element. To merge two sorted runs, each finds its rank in the other run by
//           binary search, so no two threads depend on each other within a round.
// Launches  `sort_tiles` does the rounds within a tile, in shared memory; then one `merge_runs` for
//           each doubling of the runs.
#include "flat.cuh"

constexpr int kMaxTile = 1024;

template <class Index>
struct SortedLines {
  Index count, length, inner;

  PYCNN_INLINE Index element(Index line, Index position) const {
    return (line / inner * length + position) * inner + line % inner;
  }
};

template <bool kDescending, class Real>
PYCNN_INLINE bool precedes(Real a, Real b) {
  if constexpr (kDescending) return precedes<false>(b, a);
  return a < b || (a == a && b != b);
}

// Where `value` goes when its run, a power of two long, is merged with the adjacent one.
template <bool kDescending, class Index, class Real, class Load>
PYCNN_INLINE Index merged_position(Real value, Index position, Index run, Index length, Load load) {
  const Index own = position & -run, other = own ^ run;
  const bool after = other < own;  // equal values of the earlier run stay ahead
  Index low = other, high = min(other + run, length);
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    const Real found = load(middle);
    if (after ? !precedes<kDescending>(value, found) : precedes<kDescending>(found, value))
      low = middle + 1;
    else
      high = middle;
  }
  return position - (after ? run : 0) + low - other;
}

// Requires  `tile` to be a power of two that divides the block. Short lines share a block.
template <class T, bool kDescending, class Index>
__global__ __launch_bounds__(kMaxTile) void sort_tiles(SortedLines<Index> lines, int tile,
                                                       const T* x, T* y, long long* indices) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  __shared__ Real shared[kMaxTile];
  const Index number = (Index(blockIdx.x) * blockDim.x + threadIdx.x) / tile;
  const Index tiles = ceil_div(lines.length, tile), line = number / tiles;
  const Index start = number % tiles * tile;
  const int length = min(Index(tile), lines.length - start), origin = threadIdx.x % tile;
  const bool active = line < lines.count && origin < length;
  Real* const values = shared + (threadIdx.x - origin);

  const Real value = active ? Real(x[lines.element(line, start + origin)]) : Real(0);
  int position = origin;
  for (int run = 1; run < tile; run *= 2) {
    if (active) values[position] = value;
    __syncthreads();
    if (active) {
      position = merged_position<kDescending>(value, position, run, length,
                                              [&](int i) { return values[i]; });
    }
    __syncthreads();  // the next round moves the values
  }
  if (!active) return;
  const Index to = lines.element(line, start + position);
  y[to] = T(value);
  indices[to] = start + origin;
}

template <class T, bool kDescending, class Index>
__global__ __launch_bounds__(kBlock) void merge_runs(SortedLines<Index> lines, Index run,
                                                     const T* x, const long long* origins, T* y,
                                                     long long* indices) {
  wait_for_earlier_kernels();
  using Real = Accumulator<T>;
  const Index thread = thread_in_grid<Index>(), line = thread / lines.length;
  if (line >= lines.count) return;
  const Index first = lines.element(line, 0), position = thread % lines.length;
  const auto load = [&](Index i) { return Real(x[first + i * lines.inner]); };
  const Index merged =
      merged_position<kDescending>(load(position), position, run, lines.length, load);
  y[first + merged * lines.inner] = x[first + position * lines.inner];
  indices[first + merged * lines.inner] = origins[first + position * lines.inner];
}

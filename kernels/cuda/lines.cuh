// Work along the middle axis of an (outer, length, inner) array of packs.
// Groups    Each of the outer * inner lines belongs to a group of threads in one block. A row's
//           (inner == 1) are adjacent threads; otherwise adjacent threads take adjacent lines.
//           Either way a warp reads contiguous memory.
// Splits    gridDim.y blocks may share the same lines; `gather` joins what they found.
// Order     Every reduction combines in a fixed order, so its bits repeat.
#pragma once

#include "flat.cuh"

template <class Index>
struct Lines {
  Index count, length, inner;
  int group_size;  // a power of two
};

// Where one pack of a line lies.
template <class Index>
struct PackPlace {
  Index position;  // along the line
  Index at;        // in the array
  int slot;        // in shared memory, where a block may hold all its packs
};

// The loads that a thread has in flight at once.
constexpr int kBatch = 4;

// A strided loop that issues kAtOnce loads before using any, to hide their latency.
// It calls use(load(i, iteration), i, iteration).
template <int kAtOnce, class Index, class Load, class Use>
PYCNN_INLINE void in_batches(Index first, Index stride, Index end, Load load, Use use) {
#pragma unroll 1
  for (int iteration = 0; first < end; first += kAtOnce * stride, iteration += kAtOnce) {
    decltype(load(first, 0)) loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < end) loaded[i] = load(first + i * stride, iteration + i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < end) use(loaded[i], first + i * stride, iteration + i);
    }
  }
}

struct Sum {
  template <class V>
  PYCNN_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// Shared memory for exchanges between warps; all reductions of one size use the same.
template <int kWords, int kThreads>
PYCNN_INLINE auto& shared_scratch() {
  __shared__ unsigned words[kWords][kThreads];
  return words;
}

template <class Index, int kMaxThreads = kBlock>
struct LineGroup {
  Index line;
  int rank;
  bool real;  // else the block has run out of lines, but this group must still join the barriers

  // `row` says that inner is 1, which spares a division if it is known at compile time.
  PYCNN_INLINE LineGroup(const Lines<Index>& lines, bool row)
      : inner_(row ? 1 : lines.inner), size_(lines.group_size) {
    const int thread = threadIdx.x, group_bits = __popc(size_ - 1),
              groups = blockDim.x >> group_bits;
    low_bit_ = row ? 1 : groups;
    end_bit_ = low_bit_ * size_;
    rank = thread >> __popc(low_bit_ - 1) & (size_ - 1);
    line = Index(blockIdx.x) * groups + (row ? thread >> group_bits : thread & (groups - 1));
    real = line < lines.count;
    origin_ = real ? line / inner_ * lines.length * inner_ + line % inner_ : 0;
    length_ = real ? lines.length : 0;
  }

  PYCNN_INLINE bool leads() const { return real && rank == 0; }

  // Calls use(load(place), place) for each of this thread's packs, in order.
  template <int kAtOnce = kBatch, class Load, class Use>
  PYCNN_INLINE void for_each(Load load, Use use) const {
    const auto place = [&](Index position, int iteration) {
      return PackPlace<Index>{position, origin_ + position * inner_,
                              int(iteration * blockDim.x + threadIdx.x)};
    };
    in_batches<kAtOnce, Index>(
        blockIdx.y * size_ + rank, gridDim.y * size_, length_,
        [&](Index position, int iteration) { return load(place(position, iteration)); },
        [&](const auto& loaded, Index position, int iteration) {
          use(loaded, place(position, iteration));
        });
  }

  // Combines the group's values, and gives each the result. The whole block must call it.
  template <class V, class Combine = Sum>
  PYCNN_INLINE V reduce(V value, Combine combine = {}) const {
    constexpr int kWords = sizeof(V) / 4;
    auto& slots = shared_scratch<kWords, kMaxThreads>();
#pragma unroll 1
    for (int bit = low_bit_; bit < end_bit_; bit *= 2) {
      auto other = bit_cast<Vec<unsigned, kWords>>(value);
      if (bit < kWarp) {
        other = shuffle_xor(other, bit);
      } else {
#pragma unroll
        for (int i = 0; i < kWords; ++i) slots[i][threadIdx.x] = other[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kWords; ++i) other[i] = slots[i][threadIdx.x ^ bit];
        __syncthreads();  // the next round writes again
      }
      value = combine(value, bit_cast<V>(other));
    }
    return value;
  }

  // Reduces over the splits as well. True in the one thread that then holds a line's whole result.
  // `tickets` has a counter for each blockIdx.x, and `partials` is (blockIdx.x, round, word,
  // thread): one SM reads all the splits, so its threads must read adjacent words.
  template <class V, class Combine = Sum>
  PYCNN_INLINE bool gather(V& value, const V& identity, void* partials, int* tickets,
                           Combine combine = {}) const {
    constexpr int kWords = sizeof(V) / 4;
    constexpr int kAtOnce = kWords > 16 ? 1 : 2;  // more would cost the main loop its occupancy
    using Words = Vec<unsigned, kWords>;
    const int splits = gridDim.y, group_bits = __popc(size_ - 1);
    const int rounds = (splits + size_ - 1) >> group_bits;
    auto* slots = static_cast<unsigned (*)[kWords][kBlock]>(partials) + blockIdx.x * rounds;
#pragma unroll 1
    for (bool whole = splits == 1;; whole = true) {
      value = reduce(value, combine);
      if (whole) return leads();
      if (leads()) {
        const int reader = threadIdx.x + (blockIdx.y & (size_ - 1)) * low_bit_;
        const auto words = bit_cast<Words>(value);
#pragma unroll
        for (int i = 0; i < kWords; ++i) slots[blockIdx.y >> group_bits][i][reader] = words[i];
      }
      if (!last_block_done(tickets + blockIdx.x, splits)) return false;
      value = identity;
      in_batches<kAtOnce>(
          rank, size_, real ? splits : 0,
          [&](int, int round) {
            Words words;
#pragma unroll
            for (int i = 0; i < kWords; ++i) words[i] = slots[round][i][threadIdx.x];
            return words;
          },
          [&](const Words& words, int, int) { value = combine(value, bit_cast<V>(words)); });
    }
  }

 private:
  Index inner_, origin_, length_;
  int size_, low_bit_, end_bit_;  // a group's threads differ in these bits of their thread number
};

// Several passes over a group's line, of which only the first reads global memory if kHeld.
// Shared    A slot for each pack of the block. Only the thread that wrote one reads it.
template <bool kHeld, class Group, class Load>
struct Passes {
  const Group& group;
  Load load;

  template <class Use>
  PYCNN_INLINE void first(Use use) const {
    group.for_each(load, [&](const auto& item, const auto& place) {
      if constexpr (kHeld) held(place) = item;
      use(item, place);
    });
  }

  template <class Use>
  PYCNN_INLINE void again(Use use) const {
    if constexpr (kHeld)
      group.template for_each<1>([&](const auto& place) { return held(place); }, use);
    else
      group.for_each(load, use);
  }

  template <class Index>
  PYCNN_INLINE auto& held(const PackPlace<Index>& place) const {
    extern __shared__ uint4 slots[];
    return reinterpret_cast<decltype(load(place))*>(slots)[place.slot];
  }
};

template <bool kHeld, class Group, class Load>
PYCNN_INLINE Passes<kHeld, Group, Load> passes_over(const Group& group, Load load) {
  return {group, load};
}

// In a row, a pack's lanes belong to one line and reduce to one value; otherwise each is a line.
template <bool kRow, class V, int N, class Combine = Sum>
PYCNN_INLINE auto reduce_lanes(const Vec<V, N>& lanes, Combine combine = {}) {
  if constexpr (kRow) {
    V all = lanes[0];
#pragma unroll
    for (int i = 1; i < N; ++i) all = combine(all, lanes[i]);
    return Vec<V, 1>(all);
  } else {
    return lanes;
  }
}

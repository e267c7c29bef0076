// Work along the middle axis of an (outer, length, inner) array of packs.
// Teams     Each of the outer * inner lines belongs to a team of threads in one block. A row's
//           (inner == 1) are adjacent threads; otherwise adjacent threads take adjacent lines.
//           Either way a warp reads runs of memory.
// Splits    gridDim.y blocks may share the same lines; `gather` joins what they found.
// Order     Every reduction combines in a fixed order, so its bits repeat.
#pragma once

#include "flat.cuh"

template <class Index>
struct Lines {
  Index count, length, inner;
  int team;  // a power of two
};

// One pack of a line.
template <class Index>
struct Stop {
  Index position;  // along the line
  Index at;        // in the array
  int slot;        // in shared memory, where a block may hold all its packs
};

// The loads that a thread has in flight at once.
constexpr int kBatch = 4;

// For i = first, first + stride and so on below end, the visit-th such: use(load(i, visit), i,
// visit).
template <int kAtOnce, class Index, class Load, class Use>
PYCNN_INLINE void in_batches(Index first, Index stride, Index end, Load load, Use use) {
#pragma unroll 1
  for (int visit = 0; first < end; first += kAtOnce * stride, visit += kAtOnce) {
    decltype(load(first, 0)) loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < end) loaded[i] = load(first + i * stride, visit + i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < end) use(loaded[i], first + i * stride, visit + i);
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
PYCNN_INLINE auto& notice_board() {
  __shared__ unsigned words[kWords][kThreads];
  return words;
}

template <class Index, int kMostThreads = kBlock>
struct Team {
  Index line;
  int member;
  bool real;  // else the block has run out of lines, but this team must still join the barriers

  // `row` says that inner is 1, which spares a division if it is known at compile time.
  PYCNN_INLINE Team(const Lines<Index>& lines, bool row)
      : inner_(row ? 1 : lines.inner), size_(lines.team) {
    const int thread = threadIdx.x, team_bits = __popc(size_ - 1), teams = blockDim.x >> team_bits;
    low_bit_ = row ? 1 : teams;
    end_bit_ = low_bit_ * size_;
    member = thread >> __popc(low_bit_ - 1) & (size_ - 1);
    line = Index(blockIdx.x) * teams + (row ? thread >> team_bits : thread & (teams - 1));
    real = line < lines.count;
    origin_ = real ? line / inner_ * lines.length * inner_ + line % inner_ : 0;
    length_ = real ? lines.length : 0;
  }

  PYCNN_INLINE bool leads() const { return real && member == 0; }

  // Calls use(load(stop), stop) for each of this thread's packs, in order.
  template <int kAtOnce = kBatch, class Load, class Use>
  PYCNN_INLINE void for_each(Load load, Use use) const {
    const auto stop = [&](Index position, int visit) {
      return Stop<Index>{position, origin_ + position * inner_,
                         int(visit * blockDim.x + threadIdx.x)};
    };
    in_batches<kAtOnce, Index>(
        blockIdx.y * size_ + member, gridDim.y * size_, length_,
        [&](Index position, int visit) { return load(stop(position, visit)); },
        [&](const auto& loaded, Index position, int visit) { use(loaded, stop(position, visit)); });
  }

  // Combines the members' values, and gives each the result. The whole block must call it.
  template <class V, class Combine = Sum>
  PYCNN_INLINE V reduce(V value, Combine combine = {}) const {
    constexpr int kWords = sizeof(V) / 4;
    auto& posted = notice_board<kWords, kMostThreads>();
#pragma unroll 1
    for (int bit = low_bit_; bit < end_bit_; bit *= 2) {
      auto other = bit_cast<Vec<unsigned, kWords>>(value);
      if (bit < kWarp) {
        other = shuffle_xor(other, bit);
      } else {
#pragma unroll
        for (int i = 0; i < kWords; ++i) posted[i][threadIdx.x] = other[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kWords; ++i) other[i] = posted[i][threadIdx.x ^ bit];
        __syncthreads();  // the next round posts again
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
    const int splits = gridDim.y, team_bits = __popc(size_ - 1);
    const int rounds = (splits + size_ - 1) >> team_bits;
    auto* posted = static_cast<unsigned (*)[kWords][kBlock]>(partials) + blockIdx.x * rounds;
#pragma unroll 1
    for (bool whole = splits == 1;; whole = true) {
      value = reduce(value, combine);
      if (whole) return leads();
      if (leads()) {
        const int reader = threadIdx.x + (blockIdx.y & (size_ - 1)) * low_bit_;
        const auto words = bit_cast<Words>(value);
#pragma unroll
        for (int i = 0; i < kWords; ++i) posted[blockIdx.y >> team_bits][i][reader] = words[i];
      }
      if (!last_block_done(tickets + blockIdx.x, splits)) return false;
      value = identity;
      in_batches<kAtOnce>(
          member, size_, real ? splits : 0,
          [&](int, int round) {
            Words words;
#pragma unroll
            for (int i = 0; i < kWords; ++i) words[i] = posted[round][i][threadIdx.x];
            return words;
          },
          [&](const Words& words, int, int) { value = combine(value, bit_cast<V>(words)); });
    }
  }

 private:
  Index inner_, origin_, length_;
  int size_, low_bit_, end_bit_;  // members differ in these bits of their thread number
};

// Several passes over a team's line, of which only the first reads global memory if kHeld.
// Shared    A slot for each pack of the block. Only the thread that wrote one reads it.
template <bool kHeld, class Team, class Load>
struct Passes {
  const Team& team;
  Load load;

  template <class Use>
  PYCNN_INLINE void first(Use use) const {
    team.for_each(load, [&](const auto& item, const auto& stop) {
      if constexpr (kHeld) held(stop) = item;
      use(item, stop);
    });
  }

  template <class Use>
  PYCNN_INLINE void again(Use use) const {
    if constexpr (kHeld)
      team.template for_each<1>([&](const auto& stop) { return held(stop); }, use);
    else
      team.for_each(load, use);
  }

  template <class Index>
  PYCNN_INLINE auto& held(const Stop<Index>& stop) const {
    extern __shared__ uint4 slots[];
    return reinterpret_cast<decltype(load(stop))*>(slots)[stop.slot];
  }
};

template <bool kHeld, class Team, class Load>
PYCNN_INLINE Passes<kHeld, Team, Load> passes_over(const Team& team, Load load) {
  return {team, load};
}

// In a row, a pack's lanes belong to one line and fold into one value; otherwise each is a line.
template <bool kRow, class V, int N, class Combine = Sum>
PYCNN_INLINE auto fold(const Vec<V, N>& lanes, Combine combine = {}) {
  if constexpr (kRow) {
    V all = lanes[0];
#pragma unroll
    for (int i = 1; i < N; ++i) all = combine(all, lanes[i]);
    return Vec<V, 1>(all);
  } else {
    return lanes;
  }
}

// A tile of one operand in shared memory, and the copy that fills it.
#pragma once

#include "matrices.cuh"

constexpr bool kHasAsyncCopy = __CUDA_ARCH__ >= 800;

// kExtent rows or columns of the product by kDepth terms of its sum, laid out as in global memory:
// its lines run along the depth, or else across it. Within each 128 bytes, units of kUnit bytes
// trade places by the line's number, so that the same unit of successive lines is in other banks.
template <class Stored, int kExtent, int kDepth, bool kLinesAlongDepth, int kUnit = 16>
struct SharedTile {
  using T = Stored;
  static constexpr bool kAlongDepth = kLinesAlongDepth;
  static constexpr int kLines = kAlongDepth ? kExtent : kDepth;
  static constexpr int kLineBytes = (kAlongDepth ? kDepth : kExtent) * sizeof(T);
  static constexpr int kBytes = kLines * kLineBytes;

  PYCNN_INLINE static int swizzled(int line, int spot) {
    const unsigned plain = line * kLineBytes + spot * sizeof(T);
    return plain ^ plain / greater(kLineBytes, 128) % (lesser(kLineBytes, 128) / kUnit) * kUnit;
  }

  PYCNN_INLINE static int offset(int across, int depth) {
    return kAlongDepth ? swizzled(across, depth) : swizzled(depth, across);
  }

  // The offset of the sum of two positions that share no bits. The swizzle is linear, so this is
  // own ^ constant; the bits that it leaves alone are added instead, as the access does for free.
  PYCNN_INLINE static int joined(int own, int constant) {
    return (own ^ (constant & 0x70)) + (constant & ~0x70);
  }
};

// Copies tiles of a view, 16 bytes a thread at a time. Whole 16-byte runs go by cp.async. Shorter
// or pooled ones pass through registers, so that shared memory is still written without conflicts.
template <class View, class Tile, int kThreads>
struct Loader {
  using T = typename Tile::T;
  using Piece = Chunk<T, View>;
  static constexpr bool kAsync =
      kHasAsyncCopy && Piece::kRuns == 1 && !decltype(View::tensor)::kPooled;
  static constexpr int kPerLine = Tile::kLineBytes / 16, kLinesAtOnce = kThreads / kPerLine;
  static constexpr int kRounds = ceil_div(Tile::kLines, kLinesAtOnce);

  const View& view;
  int line = threadIdx.x / kPerLine % kLinesAtOnce;
  int spot = threadIdx.x % kPerLine * kPackWidth<T>;
  Piece held[kRounds];

  PYCNN_INLINE explicit Loader(const View& view) : view(view) {}

  PYCNN_INLINE bool takes_part() const {
    return kLinesAtOnce <= Tile::kLines || line < Tile::kLines;
  }

  PYCNN_INLINE T* target(char* tile, int round) const {
    const int own = Tile::swizzled(line, spot), lower = Tile::swizzled(round * kLinesAtOnce, 0);
    return reinterpret_cast<T*>(tile + Tile::joined(own, lower));
  }

  // Starts to copy the tile at (across, depth). An asynchronous copy that is not `wanted` writes
  // zeros, which keeps branches out of the main loop.
  template <class Index>
  PYCNN_INLINE void start(char* tile, Index across, Index depth, bool wanted) {
    if (!takes_part() || !(kAsync || wanted)) return;
    const Index first_line = (Tile::kAlongDepth ? across : depth) + line;
    const int at = int(Tile::kAlongDepth ? depth : across) + spot;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Index from = first_line + round * kLinesAtOnce;
      if constexpr (!kAsync) {
        held[round].fetch(view, from, at);
      } else if (Piece::holds_ones(at)) {
        Piece::ones().store(target(tile, round));
      } else {
        const auto place = view.line(from) + view.spot(at);
        cp_async<View::kRereads>(target(tile, round), view.tensor.data + place.offset,
                                 wanted & view.tensor.holds(place));
      }
    }
  }

  PYCNN_INLINE void finish(char* tile, bool wanted) const {
    if constexpr (!kAsync) {
      if (!takes_part() || !wanted) return;
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        held[round].arrived().store(target(tile, round));
    }
  }
};

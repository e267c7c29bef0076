// A tile of one operand in shared memory, and the copy that fills it.
#pragma once

#include "matrices.cuh"

constexpr bool kHasAsyncCopy = __CUDA_ARCH__ >= 800;

// kExtent rows or columns of the product by kTileK terms of its sum, laid out as in global memory:
// in a K-major tile, a line runs along K. Within each 128 bytes, units of kUnit bytes are swizzled
// by the line's number, so that the same unit of successive lines is in other banks.
template <class Stored, int kExtent, int kTileK, bool kIsKMajor, int kUnit = 16>
struct SharedTile {
  using T = Stored;
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kLines = kKMajor ? kExtent : kTileK;
  static constexpr int kLineBytes = (kKMajor ? kTileK : kExtent) * sizeof(T);
  static constexpr int kBytes = kLines * kLineBytes;

  PYCNN_INLINE static int swizzled(int line, int spot) {
    const unsigned plain = line * kLineBytes + spot * sizeof(T);
    return plain ^
           plain / const_max(kLineBytes, 128) % (const_min(kLineBytes, 128) / kUnit) * kUnit;
  }

  PYCNN_INLINE static int offset(int across, int k) {
    return kKMajor ? swizzled(across, k) : swizzled(k, across);
  }

  // The address of the sum of two positions that share no bits. The swizzle is linear, so its
  // offset is own ^ constant; the bits that the swizzle leaves alone are added, as an access does
  // for free.
  template <class Byte>
  PYCNN_INLINE static Byte* joined(Byte* tile, int own, int constant) {
    return tile + (own ^ (constant & 0x70)) + (constant & ~0x70);
  }
};

// Copies tiles of a view, 16 bytes a thread at a time. Whole 16-byte vectors go by cp.async.
// Shorter or pooled ones pass through registers, so that shared memory is still written without
// conflicts.
template <class View, class Tile, int kThreads, class Index>
class Loader {
  using T = typename Tile::T;
  using Piece = Chunk<T, View>;
  static constexpr bool kAsync = kHasAsyncCopy && Piece::kVectors == 1 && !Piece::Tensor::kPooled;
  static constexpr int kPerLine = Tile::kLineBytes / 16, kLinesAtOnce = kThreads / kPerLine;
  static constexpr int kRounds = ceil_div(Tile::kLines, kLinesAtOnce);

 public:
  // For the tiles of the rows or columns from `across` on.
  PYCNN_INLINE Loader(const View& view, Index across) : view(view), spots(view, spot) {
    if constexpr (Tile::kKMajor)
      find_lines(across);
    else
      spots = {view, int(across) + spot};
  }

  // Starts to copy the tile at `k`. An asynchronous copy that is not `wanted` writes zeros,
  // which keeps branches out of the main loop.
  PYCNN_INLINE void start(char* tile, Index k, bool wanted) {
    if (!takes_part() || !(kAsync || wanted)) return;
    if constexpr (Tile::kKMajor)
      spots = {view, int(k) + spot};
    else
      find_lines(k);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if constexpr (kAsync) {
        const auto place = lines[round] + spots.vectors[0];
        if (spots.holds_ones(0))
          Piece::ones().store(target(tile, round));
        else
          cp_async<View::kRereads>(target(tile, round), view.tensor.data + place.offset,
                                   wanted & view.tensor.holds(place));
      } else {
        held[round].fetch(view.tensor, lines[round], spots);
      }
    }
  }

  PYCNN_INLINE void finish(char* tile, bool wanted) const {
    if (!kAsync && takes_part() && wanted) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) held[i].arrived().store(target(tile, i));
    }
  }

 private:
  const View& view;
  // The thread's first chunk of a tile; its others lie kLinesAtOnce lines apart.
  int line = threadIdx.x / kPerLine % kLinesAtOnce, spot = threadIdx.x % kPerLine * kPackWidth<T>;
  int own = opaque(Tile::swizzled(line, spot));
  typename Piece::At lines[kRounds];
  typename Piece::Spots spots;
  Piece held[kRounds];

  PYCNN_INLINE bool takes_part() const {
    return kLinesAtOnce <= Tile::kLines || line < Tile::kLines;
  }

  PYCNN_INLINE void find_lines(Index first) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      lines[round] = view.line(first + line + round * kLinesAtOnce).settled();
  }

  PYCNN_INLINE T* target(char* tile, int round) const {
    return reinterpret_cast<T*>(Tile::joined(tile, own, Tile::swizzled(round * kLinesAtOnce, 0)));
  }
};

#include "multiply.h"

#include <array>

namespace VARIANT {
namespace {

// Three quarters of the vector registers hold sums. Each row also takes a general register.
constexpr int kSumRegisters = kVectorBytes == 64 ? 24 : 12;
constexpr int kMaxRows = 9;
constexpr int most_rows(int vectors) { return std::min(kMaxRows, kSumRegisters / vectors); }

// A slice of b this deep stays in the second-level cache while every row passes over it.
constexpr Index kDepthSlice = 512;

// Memory delivers a line in about the time of this many multiply-adds, and queues only so many.
constexpr Index kProductsPerLine = 24, kMaxLinesAtOnce = 64;

// The whole product for kRows rows from `first` on. The loops unroll, so the sums stay in
// registers.
template <class Factor, int kVectors, int kRows, bool kPicks>
PYCNN_INLINE void multiply_tile(const Product<Factor>& p, Index first) {
  const Factor* a[kRows];
  UNROLLED for (int i = 0; i < kRows; ++i) a[i] = p.a + p.rows[first + i];
  Native products[kRows * kVectors];
  UNROLLED for (Native& sum : products) sum = Native{};

  const Factor* b = p.b;
  const Index b_stride = p.b_stride;
  const Bits picks = kPicks ? *p.picks : Bits{};
  for (const Index step : std::span(p.steps, p.step_count)) {
    Native right[kVectors];
    UNROLLED for (int j = 0; j < kVectors; ++j) right[j] =
        load_factors(b + j * kDepth * kLanes).lanes;
    UNROLLED for (int i = 0; i < kRows; ++i) {
      const Vec left = kPicks ? picked_factors(a[i] + step, picks) : broadcast_factors(a[i] + step);
      UNROLLED for (int j = 0; j < kVectors; ++j)
          multiply_add<Factor>(products[i * kVectors + j], left, right[j]);
    }
    b += b_stride;
  }
  Vec sums[kRows * kVectors];
  UNROLLED for (int n = 0; n < kRows * kVectors; ++n) sums[n] = as_reals<Factor>(products[n]);

  Real* const c = p.c + first * p.c_stride;
  const Index c_stride = p.c_stride;
  const auto place = [&](int n) { return c + n / kVectors * c_stride + n % kVectors * kLanes; };
  const Lanes last(p.columns - (kVectors - 1) * kLanes);
  const auto lanes = [&](int n) { return (n + 1) % kVectors ? Lanes(kLanes) : last; };
  if (p.accumulate) {
    UNROLLED for (int n = 0; n < kRows * kVectors; ++n) sums[n] += lanes(n).load(place(n));
  }
  if (std::is_same_v<Factor, Stored> && p.destination) {
    const Destination to = *p.destination;
    Native biases[kVectors];
    UNROLLED for (int j = 0; j < kVectors; ++j) biases[j] =
        to.bias ? lanes(j).load(to.bias + j * kLanes).lanes : Native{};
    UNROLLED for (int i = 0; i < kRows; ++i) {
      const Index row = to.origin + to.places[first + i];
      UNROLLED for (int j = 0; j < kVectors; ++j) {
        const Index at = row + j * kLanes;
        lanes(j).store(to.y + at,
                       to.clamp.forward(lanes(j), at, sums[i * kVectors + j] + biases[j]));
      }
    }
    return;
  }
  UNROLLED for (int n = 0; n < kRows * kVectors; ++n) lanes(n).store(place(n), sums[n]);
}

template <class Factor, int kVectors, int kRows, bool kPicks>
void multiply_tiles(const Product<Factor>& p, Index first, Index count, Lookahead& ahead) {
  // However short the sums, each vector of results needs about a line.
  const Index products = kRows * kVectors * std::max(p.step_count, kProductsPerLine);
  const Index lines = std::min(kMaxLinesAtOnce, products / kProductsPerLine);
  for (; count > 0; --count, first += kRows) {
    if (ahead.pending()) ahead.fetch(lines);
    multiply_tile<Factor, kVectors, kRows, kPicks>(p, first);
  }
}

template <class Factor>
using Tiles = void (*)(const Product<Factor>&, Index, Index, Lookahead&);

// By vectors - 1, then rows - 1.
template <class Factor, bool kPicks, int... n>
constexpr auto tiles_of(std::integer_sequence<int, n...>) {
  return std::array<Tiles<Factor>, sizeof...(n)>{
      multiply_tiles<Factor, n / kMaxRows + 1,
                     std::min(n % kMaxRows + 1, most_rows(n / kMaxRows + 1)), kPicks>...};
}

template <class Factor>
constexpr auto kTiles =
    tiles_of<Factor, false>(std::make_integer_sequence<int, kPanelVectors * kMaxRows>{});
constexpr auto kPickingTiles = tiles_of<Stored, true>(std::make_integer_sequence<int, kMaxRows>{});

}  // namespace

void Lookahead::fetch(Index lines) {
  for (; pending(); ++next_) {
    Request& r = requests_[next_];
    for (; r.runs > 0; r.done = 0, r.run += r.stride, --r.runs) {
      const Index end = std::min(r.length, r.done + lines * kLineBytes);
      for (; r.done < end; r.done += kLineBytes, --lines) prefetch(r.run + r.done);
      if (r.done < r.length) return;
    }
  }
}

template <class Factor>
void multiply(const Product<Factor>& product, Lookahead& ahead) {
  const unsigned vectors = ceil_div(product.columns, kLanes), rows = product.row_count;
  const Tiles<Factor>* tiles = &kTiles<Factor>[(vectors - 1) * kMaxRows];
  if constexpr (std::is_same_v<Factor, Stored>) {
    if (product.picks) tiles = kPickingTiles.data();
  }
  // Tiles of nearly equal height, as one of a row or two would wait on its own sums.
  const unsigned count = (rows - 1) / most_rows(vectors) + 1, height = rows / count,
                 taller = rows % count;

  Product<Factor> slice = product;
  Index done = 0;
  do {
    slice.step_count = std::min(kDepthSlice, product.step_count - done);
    slice.destination =
        done + slice.step_count < product.step_count ? nullptr : product.destination;
    if (taller) tiles[height](slice, 0, taller, ahead);
    tiles[height - 1](slice, taller * (height + 1), count - taller, ahead);
    slice.steps += slice.step_count;
    slice.b += slice.step_count * slice.b_stride;
    slice.accumulate = true;
    done += slice.step_count;
  } while (done < product.step_count);
}

template void multiply(const Product<Stored>&, Lookahead&);
#ifdef STORED
template void multiply(const Product<Quantised>&, Lookahead&);
#endif

}  // namespace VARIANT

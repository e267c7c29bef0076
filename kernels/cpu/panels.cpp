// Moving matrices into and out of panels.
#include "panels.h"

#include <bit>

namespace VARIANT {
namespace {

constexpr int kHalf = kLanes / 2;

// Takes lanes from two vectors by turns, from lane kFirst on.
template <int kFirst>
constexpr int alternating(int lane) {
  return kFirst + lane / 2 + lane % 2 * kLanes;
}

// Interleaving the top half of the rows with the bottom half, log2(kLanes) times, transposes them.
PYCNN_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  unroll<std::countr_zero(unsigned(kLanes))>([&](auto) {
    Vec mixed[kLanes];
    unroll<kHalf>([&](auto i) {
      mixed[2 * i] = shuffle<alternating<0>>(rows[i], rows[i + kHalf]);
      mixed[2 * i + 1] = shuffle<alternating<kHalf>>(rows[i], rows[i + kHalf]);
    });
    unroll<kLanes>([&](auto i) { rows[i] = mixed[i]; });
  });
}

// Calls put(lanes, j, i, part of row j of the transpose), for get(lanes, i, j) of a matrix.
template <class Get, class Put>
PYCNN_FLATTEN PYCNN_NOINLINE void transpose_matrix(Index rows, Index columns, Get get, Put put) {
  const auto move_square = [&](Lanes down, Index i, Lanes along, Index j) {
    Vec square[kLanes];
    unroll<kLanes>([&](auto n) { square[n] = n < down.count ? get(along, i + n, j) : Vec(0); });
    transpose_square(square);
    unroll<kLanes>([&](auto n) {
      if (n < along.count) put(down, j + n, i, square[n]);
    });
  };
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      if (i + kLanes <= rows && j + kLanes <= columns)
        move_square(Lanes(kLanes), i, Lanes(kLanes), j);
      else
        move_square(Lanes(rows - i), i, Lanes(columns - j), j);
    }
  }
}

// Where the weights of a set of panels lie. Packed, they are [panel][r][s][channel][width].
struct Packing {
  Panels panels;
  Index rows, columns;  // of taps
  Index group_stride, filter_stride, row_stride, column_stride, channel_stride;
  bool overlaps;  // an odd last channel shares its lane with the channel before it

  Index size() const { return panels.count() * rows * columns * panels.channels * panels.width; }

  // Calls visit(packed offset, weight offset, channels, filters) for this thread's blocks.
  // Packed, the channels are a multiple of `depth`.
  template <class Visit>
  void for_each_block(Share share, Index depth, Visit visit) const {
    constexpr Index kSliceK = 64;
    const Index taps = rows * columns, slices = ceil_div(panels.channels, kSliceK);
    for (const Index block : share.of(panels.count() * taps * slices)) {
      const Index matrix = block / slices, tap = matrix % taps, channel = block % slices * kSliceK;
      const Panel panel = panels[matrix / taps];
      visit((matrix * round_up(panels.channels, depth) + channel) * panels.width,
            panels.true_group(panel) * group_stride +
                (panels.group_lanes ? 0 : panel.first * filter_stride) +
                tap / columns * row_stride + tap % columns * column_stride +
                channel * channel_stride,
            std::min(kSliceK, panels.channels - channel), panel.columns);
    }
  }
};

// As the factors of products.
void pack(Share share, const Stored* weights, Stored* packed, Packing p) {
  p.for_each_block(share, kDepth, [&](Index to, Index from, Index channels, Index filters) {
    if (const Index lanes = p.panels.group_lanes;
        lanes && p.group_stride != lanes * p.filter_stride) {
      std::fill_n(packed + to, round_up(channels, kDepth) * kLanes, Stored{});
      for (Index j = 0; j < filters; ++j) {
        const Stored* const filter =
            weights + from + j / lanes * p.group_stride + j % lanes * p.filter_stride;
        for (Index c = 0; c < channels; ++c)
          packed[to + (c / kDepth * kLanes + j) * kDepth + c % kDepth] =
              filter[c * p.channel_stride];
      }
      return;
    }
    pack_matrix(weights + from, {p.channel_stride, p.filter_stride}, channels, filters, packed + to,
                p.panels.width);
    // Both lanes take half of that channel's weight: with a zero, an infinity would give a NaN.
    for (Index j = 0; p.overlaps && j < filters; ++j) {
      Stored *const last = packed + to + (channels - 1) * p.panels.width + j * kDepth,
                    *const shared = last - kDepth * p.panels.width + 1;
      last[1] = last[0];
      last[0] = *shared = Stored(Real(*shared) / 2);
    }
  });
}

// For the kernels that multiply Reals.
void pack_reals(Share share, const Stored* weights, Real* packed, Packing p) {
  const Index width = p.panels.width;
  p.for_each_block(share, 1, [&](Index to, Index from, Index channels, Index filters) {
    // Unused lanes are multiplied too, and stale denormals there would be slow.
    if (filters % kLanes) std::fill_n(packed + to, channels * width, Real(0));
    copy_matrix(weights + from, {p.channel_stride, p.filter_stride}, packed + to, {width, 1},
                channels, filters);
  });
}

// The inverse, of the sum of several packed gradients. The sum is left in the first.
void unpack(Share share, Real* packed, Index partials, Real* weights, Packing p) {
  const Index width = p.panels.width, size = p.size();
  p.for_each_block(share, 1, [&](Index from, Index to, Index channels, Index filters) {
    for (Index partial = 1; partial < partials; ++partial) {
      for (Index i = from; i < from + channels * width; i += kLanes)
        store(packed + i, load(packed + i) + load(packed + partial * size + i));
    }
    copy_matrix(packed + from, {width, 1}, weights + to, {p.channel_stride, p.filter_stride},
                channels, filters);
  });
}

// Interleaves kCount rows that lie `stride` apart, or else does the reverse.
template <int kCount, bool kInterleaves>
PYCNN_FLATTEN void transpose_narrow(const Stored* from, Stored* to, Index stride, Index length) {
  // The lane, among kCount vectors, from which each lane of their results comes.
  static constexpr auto kSource = [](int i) {
    return kInterleaves ? i % kCount * kLanes + i / kCount : i % kLanes * kCount + i / kLanes;
  };
  for_lanes(length, [&](Lanes lanes, Index i) {
    const auto part = [&](bool mixed, int n) {
      return mixed ? std::pair(Lanes(std::max(0, lanes.count * kCount - n * kLanes)),
                               i * kCount + n * kLanes)
                   : std::pair(lanes, i + n * stride);
    };
    Vec vectors[kCount];
    unroll<kCount>([&](auto n) {
      const auto [some, at] = part(!kInterleaves, n);
      vectors[n] = some.load(from + at);
    });
    unroll<kCount>([&]<int m>(std::integral_constant<int, m>) {
      Vec result = vectors[0];
      unroll<kCount>([&]<int n>(std::integral_constant<int, n>) {
        constexpr auto kPick = [](int lane) {
          const int source = kSource(m * kLanes + lane);
          return source / kLanes == n ? kLanes + source % kLanes : lane;
        };
        result = shuffle<kPick>(result, vectors[n]);
      });
      const auto [some, at] = part(kInterleaves, m);
      some.store(to + at, result);
    });
  });
}

// Copies a batch of matrices; this is how images change between channels-first and channels-last.
//   Requires  adjacent elements down the columns of `from`, and along the rows of `to`.
void transpose(Share share, const Stored* from, Index from_step, Strides from_strides, Stored* to,
               Index to_step, Strides to_strides, Index batch, Index rows, Index columns) {
  // Squares would be mostly empty if two to four rows are interleaved, as RGB is.
  constexpr Index kMaxNarrow = 4;
  const bool interleaves = columns <= kMaxNarrow && to_strides.row == columns,
             narrow = interleaves || (rows <= kMaxNarrow && from_strides.column == rows);
  const Index side = narrow ? 1024 : 64;
  const Index down = ceil_div(rows, side), across = ceil_div(columns, side);
  for (const Index block : share.of(batch * down * across)) {
    const Index n = block / (down * across), i = block / across % down * side,
                j = block % across * side;
    const Index tall = std::min(side, rows - i), wide = std::min(side, columns - j);
    const Stored* const x = from + n * from_step + i * from_strides.row + j * from_strides.column;
    Stored* const y = to + n * to_step + i * to_strides.row + j * to_strides.column;
    if (!narrow) {
      copy_matrix(x, from_strides, y, to_strides, tall, wide);
      continue;
    }
    dispatch<kMaxNarrow>((interleaves ? columns : rows) - 1, [&](auto last) {
      interleaves ? transpose_narrow<last + 1, true>(x, y, from_strides.column, tall)
                  : transpose_narrow<last + 1, false>(x, y, to_strides.row, wide);
    });
  }
}

EXPORT_KERNELS(KERNEL(pack), KERNEL(pack_reals), KERNEL(unpack), KERNEL(transpose));

}  // namespace

template <class From, class To>
void copy_matrix(const From* from, Strides from_strides, To* to, Strides to_strides, Index rows,
                 Index columns) {
  if (from_strides.column == 1 && to_strides.column == 1) {
    for (Index i = 0; i < rows; ++i) {
      for_lanes(columns, [&](Lanes lanes, Index j) {
        lanes.store(to + i * to_strides.row + j, lanes.load(from + i * from_strides.row + j));
      });
    }
    return;
  }
  const bool by_rows = from_strides.column == 1;
  const Index from_stride = by_rows ? from_strides.row : from_strides.column,
              to_stride = by_rows ? to_strides.column : to_strides.row;
  transpose_matrix(
      by_rows ? rows : columns, by_rows ? columns : rows,
      [=](Lanes lanes, Index i, Index j) { return lanes.load(from + i * from_stride + j); },
      [=](Lanes lanes, Index j, Index i, Vec value) {
        lanes.store(to + j * to_stride + i, value);
      });
}

template void copy_matrix(const Real*, Strides, Real*, Strides, Index, Index);

void pack_matrix(const Stored* from, Strides strides, Index rows, Index columns, Stored* to,
                 Index width) {
  if (strides.column == 1) {
    for (Index i = 0; i < rows; i += kDepth) {
      const Stored* const row = from + i * strides.row;
      interleave(row, i + 1 < rows ? row + strides.row : nullptr, columns, to + i * width);
    }
    return;
  }
  transpose_matrix(
      columns, ceil_div(rows, kDepth),
      [=](Lanes lanes, Index j, Index step) {
        return load_factors(from + j * strides.column + step * kDepth,
                            kNarrow ? rows - step * kDepth : lanes.count);
      },
      [=](Lanes, Index step, Index j, Vec value) {
        store_factors(to + (step * width + j) * kDepth, value);
      });
}

}  // namespace VARIANT

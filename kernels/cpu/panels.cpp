// Moving matrices into and out of panels.
#include "panels.h"

#include <bit>

namespace VARIANT {
namespace {

// Interleaving the top half of the rows with the bottom half, log2(kLanes) times, transposes them.
PYCNN_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  static constexpr int kHalf = kLanes / 2;
  unroll<std::countr_zero(unsigned(kLanes))>([&](auto) {
    Vec mixed[kLanes];
    unroll<kHalf>([&](auto i) {
      mixed[2 * i] =
          shuffle<[](int n) { return n / 2 + n % 2 * kLanes; }>(rows[i], rows[i + kHalf]);
      mixed[2 * i + 1] =
          shuffle<[](int n) { return kHalf + n / 2 + n % 2 * kLanes; }>(rows[i], rows[i + kHalf]);
    });
    unroll<kLanes>([&](auto i) { rows[i] = mixed[i]; });
  });
}

// to[j, i] = from[i, j], both with contiguous rows.
PYCNN_FLATTEN void transpose_matrix(const Real* from, Index from_stride, Real* to, Index to_stride,
                                    Index rows, Index columns) {
  const auto move_square = [&](Lanes down, Index i, Lanes along, Index j) {
    Vec square[kLanes];
    unroll<kLanes>([&](auto n) {
      square[n] = n < down.count ? along.load(from + (i + n) * from_stride + j) : Vec(0);
    });
    transpose_square(square);
    unroll<kLanes>([&](auto n) {
      if (n < along.count) down.store(to + (j + n) * to_stride + i, square[n]);
    });
  };
  for_lanes(rows, [&](Lanes down, Index i) {
    for_lanes(columns, [&](Lanes along, Index j) {
      if (down.count == kLanes && along.count == kLanes)
        move_square(Lanes(kLanes), i, Lanes(kLanes), j);
      else
        move_square(down, i, along, j);
    });
  });
}

// Where the weights of a set of panels lie. Packed, they are [panel][r][s][channel][width].
struct Packing {
  Panels panels;
  Index rows, columns;  // of taps
  Index group_stride, filter_stride, row_stride, column_stride, channel_stride;

  Index size() const { return panels.count() * rows * columns * panels.channels * panels.width; }

  // Calls visit(packed offset, weight offset, channels, filters) for this thread's blocks.
  template <class Visit>
  void for_each_block(Share share, Visit visit) const {
    constexpr Index kSliceK = 64;
    const Index taps = rows * columns, slices = ceil_div(panels.channels, kSliceK);
    for (const Index block : share.of(panels.count() * taps * slices)) {
      const Index matrix = block / slices, tap = matrix % taps, channel = block % slices * kSliceK;
      const Panel panel = panels[matrix / taps];
      visit((matrix * panels.channels + channel) * panels.width,
            panel.group * group_stride + panel.first * filter_stride + tap / columns * row_stride +
                tap % columns * column_stride + channel * channel_stride,
            std::min(kSliceK, panels.channels - channel), panel.columns);
    }
  }
};

void pack(Share share, const Real* weights, Real* packed, Packing p) {
  const Index width = p.panels.width;
  p.for_each_block(share, [&](Index to, Index from, Index channels, Index filters) {
    // Unused lanes are multiplied too, and stale denormals there would be slow.
    if (filters % kLanes) std::fill_n(packed + to, channels * width, Real(0));
    copy_matrix(weights + from, {p.channel_stride, p.filter_stride}, packed + to, {width, 1},
                channels, filters);
  });
}

// The inverse, of the sum of several packed gradients. The sum is left in the first.
void unpack(Share share, Real* packed, Index partials, Real* weights, Packing p) {
  const Index width = p.panels.width, size = p.size();
  p.for_each_block(share, [&](Index from, Index to, Index channels, Index filters) {
    for (Index partial = 1; partial < partials; ++partial) {
      for (Index i = from; i < from + channels * width; i += kLanes)
        store(packed + i, load(packed + i) + load(packed + partial * size + i));
    }
    copy_matrix(packed + from, {width, 1}, weights + to, {p.channel_stride, p.filter_stride},
                channels, filters);
  });
}

// Copies a batch of matrices; this is how images change between channels-first and channels-last.
void transpose(Share share, const Real* from, Index from_step, Strides from_strides, Real* to,
               Index to_step, Strides to_strides, Index batch, Index rows, Index columns) {
  constexpr Index kSide = 64;
  const Index down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
  for (const Index block : share.of(batch * down * across)) {
    const Index n = block / (down * across), i = block / across % down * kSide,
                j = block % across * kSide;
    copy_matrix(from + n * from_step + i * from_strides.row + j * from_strides.column, from_strides,
                to + n * to_step + i * to_strides.row + j * to_strides.column, to_strides,
                std::min(kSide, rows - i), std::min(kSide, columns - j));
  }
}

EXPORT_KERNELS(KERNEL(pack), KERNEL(unpack), KERNEL(transpose));

}  // namespace

void copy_matrix(const Real* from, Strides from_strides, Real* to, Strides to_strides, Index rows,
                 Index columns) {
  if (from_strides.column == 1 && to_strides.column == 1) {
    for (Index i = 0; i < rows; ++i) {
      for_lanes(columns, [&](Lanes lanes, Index j) {
        lanes.store(to + i * to_strides.row + j, lanes.load(from + i * from_strides.row + j));
      });
    }
  } else if (from_strides.column == 1) {
    transpose_matrix(from, from_strides.row, to, to_strides.column, rows, columns);
  } else {
    transpose_matrix(from, from_strides.column, to, to_strides.row, columns, rows);
  }
}

}  // namespace VARIANT

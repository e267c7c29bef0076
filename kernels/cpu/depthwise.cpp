// Depthwise convolution. Channels fill the lanes, and a patch of at most 3x3 taps slides along a
// row in registers; a larger window is several patches. There is too little arithmetic to pay for
// a padded copy, so x is read where it lies.
#include "bands.h"
#include "epilogue.h"
#include "multiply.h"

namespace VARIANT {
namespace {

constexpr int kSide = 3;

// The outputs that a patch slides over at a time, and the channels of one call of the epilogue.
constexpr Index kRunPixels = 32, kTileWidth = 4 * kLanes;

// Adjacent outputs of one row.
struct Run {
  Index image, row, first, count;
};

// Some taps of a window, placed for the first output of a run.
struct Patch {
  const Stored* row;    // of x, under the first tap
  Index column;         // under the first tap, perhaps in the padding
  Index down, gap;      // between taps: in elements from row to row, and in columns
  Index stride, count;  // of the outputs
  Index width, channels;
  Index first_tap, taps_across;
  Index ahead;  // if not 0, this patch fetches the next row of outputs' inputs, which lie so far on

  Index weight(int r, int s) const {
    return (first_tap + r * taps_across + s) * round_up(channels, kLanes);
  }
};

// A patch's size, and how many of its columns it keeps from one output to the next.
template <int kRows, int kColumns, int kKept>
struct Form {
  using Vectors = Native[kRows][kColumns];  // GCC would keep an array of Vec in memory

  template <class Visit>
  PYCNN_INLINE static void for_each_tap(Visit visit) {
    unroll<kRows * kColumns>([&](auto n) { visit(n / kColumns, n % kColumns); });
  }

  // Calls visit(output, the inputs under the patch).
  template <class Visit>
  PYCNN_INLINE static void slide(const Patch& p, Lanes lanes, Index channel, Visit visit) {
    constexpr int kFirstNewRow = std::min(kKept, kRows - 1);  // as strides are mostly square
    Vectors inputs;
    const auto fetch = [&](int s, Index column) PYCNN_ALWAYS_INLINE {
      const Stored* const top = p.row + column * p.channels + channel;
      if (size_t(column) < size_t(p.width)) [[likely]] {
        UNROLLED for (int r = 0; r < kRows; ++r) inputs[r][s] = lanes.load(top + r * p.down).lanes;
      } else {
        UNROLLED for (int r = 0; r < kRows; ++r) inputs[r][s] = Native{};
      }
      UNROLLED for (int r = kFirstNewRow; r < kRows; ++r) if (p.ahead)
          prefetch(top + r * p.down + p.ahead);
    };
    unroll<kKept>([&](auto s) { fetch(s, p.column + s); });
    for (Index i = 0, column = p.column; i < p.count; ++i, column += p.stride) {
      unroll<kColumns - kKept>(
          [&](auto n) { fetch(kKept + n, column + (kKept + n) * (kKept ? 1 : p.gap)); });
      visit(i, inputs);
      for_each_tap([&](int r, int s) {
        if (s < kKept) inputs[r][s] = inputs[r][s + kColumns - kKept];
      });
    }
  }
};

// Calls visit(form, patch) for the patches of a run's windows, leaving out the rows of padding.
template <class Visit>
PYCNN_INLINE void for_each_patch(const Images& x, const Window& window, const Taps& rows,
                                 const Taps& cols, const Run& run, Visit visit) {
  const auto input_row = [&](Index r) { return window.rows.input(run.row, rows[r]); };
  Index top = 0, bottom = rows.count;
  while (top < bottom && !window.rows.inside(input_row(top))) ++top;
  while (top < bottom && !window.rows.inside(input_row(bottom - 1))) --bottom;
  const Index line = x.width * x.channels, gap = cols.step * window.cols.dilation;

  for (Index r = top; r < bottom; r += kSide) {
    for (Index s = 0; s < cols.count; s += kSide) {
      const Patch patch{.row = x.data + (run.image * x.height + input_row(r)) * line,
                        .column = window.cols.input(run.first, cols[s]),
                        .down = rows.step * window.rows.dilation * line,
                        .gap = gap,
                        .stride = window.cols.stride,
                        .count = run.count,
                        .width = x.width,
                        .channels = x.channels,
                        .first_tap = r * cols.count + s,
                        .taps_across = cols.count,
                        .ahead = r + kSide >= bottom && s == 0 ? window.rows.stride * line : 0};
      const int across = std::min<Index>(kSide, cols.count - s);
      const int overlap = gap == 1 ? std::max(across - window.cols.stride, 0) : 0;
      dispatch<kSide>(std::min<Index>(kSide, bottom - r) - 1, [&](auto last_row) {
        dispatch<kSide>(across - 1, [&](auto last_column) {
          dispatch<last_column + 1>(overlap, [&](auto kept) {
            visit(Form<last_row + 1, last_column + 1, kept>{}, patch);
          });
        });
      });
    }
  }
}

// The sums of a run's outputs, for `columns` channels from `channel` on.
struct Sums {
  Real* tile;
  Index channel, columns;
  const Stored* next_row;  // of y, to be fetched meanwhile
  Index pixel_stride;
  bool begun = false;
};

template <class Form>
PYCNN_FLATTEN PYCNN_NOINLINE void convolve(const Patch patch, const Real* weights,
                                           const Sums sums) {
  for_lanes(sums.columns, [&](Lanes lanes, Index j) {
    const Index channel = sums.channel + j;
    typename Form::Vectors filter;
    Form::for_each_tap(
        [&](int r, int s) { filter[r][s] = load(weights + patch.weight(r, s) + channel).lanes; });
    Form::slide(patch, lanes, channel, [&](Index i, const auto& inputs) {
      Real* const place = sums.tile + i * kTileWidth + j;
      if (!sums.begun) prefetch(sums.next_row + i * sums.pixel_stride + channel);
      Vec sum = sums.begun ? load(place) : Vec(0);
      Form::for_each_tap([&](int r, int s) { sum += filter[r][s] * inputs[r][s]; });
      store(place, sum);
    });
  });
}

// y = epilogue(x convolved with each phase's weights), which are [tap][channel] in whole vectors.
// The epilogue may not pool.
void depthwise(Share share, Images x, Window window, std::span<const PackedPhase<Real>> phases,
               Epilogue epilogue, Layout layout) {
  Scratch scratch;
  Real* const tile = scratch.take<Real>(kRunPixels * kTileWidth);
  const Index* places = multiples(scratch, kRunPixels, layout.column);
  epilogue.begin(share);

  const auto convolve_run = [&](const PackedPhase<Real>& phase, const Run& run) {
    const Index origin = phase.origin + layout.place(run.image, run.row, run.first);
    for (Index c = 0; c < x.channels; c += kTileWidth) {
      Sums sums{tile, c, std::min(kTileWidth, x.channels - c), epilogue.y + origin + layout.row,
                layout.column};
      for_each_patch(x, window, phase.rows, phase.cols, run,
                     [&]<class Form>(Form, const Patch& patch) {
                       convolve<Form>(patch, phase.weights, sums);
                       sums.begun = true;
                     });
      if (!sums.begun) std::fill_n(tile, run.count * kTileWidth, Real(0));
      epilogue.finish({tile, kTileWidth, places, run.count, origin, c, sums.columns});
    }
  };

  for (const Index line : share.of(x.count * window.rows.out)) {
    const Index image = line / window.rows.out, row = line % window.rows.out;
    for (const PackedPhase<Real>& phase : phases) {
      for (Index first = 0; row < phase.height && first < phase.width; first += kRunPixels)
        convolve_run(phase, {image, row, first, std::min(kRunPixels, phase.width - first)});
    }
  }
}

// Adds a patch's part to the gradient of the weights.
template <class Form>
PYCNN_FLATTEN PYCNN_NOINLINE void correlate(const Patch patch, const Stored* dy, Index dy_line,
                                            Real* dw) {
  for_lanes(patch.channels, [&](Lanes lanes, Index channel) {
    typename Form::Vectors sums = {};
    Form::slide(patch, lanes, channel, [&](Index i, const auto& inputs) {
      const Stored* const at = dy + i * patch.channels + channel;
      if (patch.ahead) prefetch(at + dy_line);
      const Vec gradient = lanes.load(at);
      Form::for_each_tap([&](int r, int s) { sums[r][s] += gradient.lanes * inputs[r][s]; });
    });
    Form::for_each_tap([&](int r, int s) {
      Real* const total = dw + patch.weight(r, s) + channel;
      store(total, load(total) + sums[r][s]);
    });
  });
}

// Each thread leaves its own [tap][channel], in whole vectors, in `partials`.
void depthwise_wgrad(Share share, Images x, Window window, const Stored* dy, Real* partials) {
  constexpr Index kLinesTogether = 32;  // summing in two levels keeps the rounding error small
  const Index size = window.taps() * round_up(x.channels, kLanes);
  const Index height = window.rows.out, width = window.cols.out, lines = x.count * height;
  Scratch scratch;
  Real *const recent = scratch.take<Real>(size), *const total = partials + share.thread * size;
  std::fill_n(recent, size, Real(0));
  std::fill_n(total, size, Real(0));

  for (const Index line : share.of(lines)) {
    for (Index first = 0; first < width; first += kRunPixels) {
      const Run run{line / height, line % height, first, std::min(kRunPixels, width - first)};
      const Stored* const gradient = dy + (line * width + first) * x.channels;
      for_each_patch(x, window, {window.rows.taps}, {window.cols.taps}, run,
                     [&]<class Form>(Form, const Patch& patch) {
                       correlate<Form>(patch, gradient, width * x.channels, recent);
                     });
    }
    if ((share.end(lines) - 1 - line) % kLinesTogether == 0) {
      for (Index i = 0; i < size; ++i) total[i] += std::exchange(recent[i], Real(0));
    }
  }
}

EXPORT_KERNELS(KERNEL(depthwise), KERNEL(depthwise_wgrad));

}  // namespace
}  // namespace VARIANT

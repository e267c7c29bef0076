// How the depthwise kernels walk an image. Channels fill the lanes. A row of the filter passes over
// a run of adjacent outputs, so each input is loaded once for all the taps that read it. There is
// too little arithmetic to pay for a padded copy, so x is read where it lies.
#pragma once

#include "bands.h"
#include "epilogue.h"

namespace VARIANT {

constexpr Index kMaxRun = 8, kBlockRuns = 8, kFactors = kDepth * kLanes;

using Phase = PackedPhase<Stored>;

// The channels of one load. 16-bit ones are split into the even and the odd, which takes no
// shuffle. GCC would keep an array of Vec in memory.
using Channels = Native[kDepth];

PYCNN_INLINE void split(Vec factors, Channels& to) {
  to[0] = factor<0>(factors).lanes;
  to[kDepth - 1] = factor<kDepth - 1>(factors).lanes;
}

// Vector number kPart of those channels, in their own order.
template <int kPart>
PYCNN_INLINE Vec in_order(const Channels& values) {
  constexpr auto kPick = [](int i) { return i % kDepth * kLanes + (kPart * kLanes + i) / kDepth; };
  return shuffle<kPick>(values[0], values[kDepth - 1]);
}

// Adjacent outputs of one row, and where their windows lie.
struct Run {
  Index phase;
  Index place, count;  // of the outputs
  Index corner;        // the element of x under the first tap, perhaps in the padding
  Index column;        // of that element
  Index top, bottom;   // the rows of taps that are not over padding
};

// Of two lengths, the one that leaves fewer places empty in a row's last run.
inline Index run_length(Index width) {
  return round_up(width, kMaxRun - 1) <= round_up(width, kMaxRun) ? kMaxRun - 1 : kMaxRun;
}

// The distances that one phase steps through x.
struct Steps {
  Index width, gap, stride;  // in columns: of x, between taps, and between outputs
  Index pixel, down;         // in elements: between columns, and between taps' rows
  Index new_rows;            // of taps, which the row of outputs before did not read
  Index rows_ahead, ahead;  // to what the next block will read: in rows of outputs, and in elements

  Steps(const Images& x, const Window& window, const Phase& phase)
      : width(x.width),
        gap(phase.cols.step * window.cols.dilation),
        stride(window.cols.stride),
        pixel(x.channels),
        down(phase.rows.step * window.rows.dilation * width * pixel),
        new_rows(window.rows.stride),
        rows_ahead(ceil_div(kBlockRuns * (kMaxRun - 1), std::max<Index>(phase.width, 1))),
        ahead(rows_ahead * window.rows.stride * width * pixel) {}
};

// kTaps adjacent taps over kOutputs outputs. With one tap, the stride is known only at run time.
template <int kTapCount, int kStride, int kOutputCount>
struct Slide {
  static constexpr int kTaps = kTapCount, kOutputs = kOutputCount;
  using Single = Slide<kTaps, kStride, 1>;

  // Calls visit(j, address, whether it is inside x) for each column that the taps pass over. The
  // first is at `from`, in that column of x.
  template <class Visit>
  PYCNN_INLINE static void for_each_column(const Steps& steps, const Stored* from, Index column,
                                           Visit visit) {
    const Index step = kTaps == 1 ? steps.stride : 1;
    unroll<(kOutputs - 1) * kStride + kTaps>([&](auto j) PYCNN_ALWAYS_INLINE {
      visit(j, from, size_t(column + j * step) < size_t(steps.width));
      from += step * steps.pixel;
      asm("" : "+r"(from));  // or GCC keeps every column's offset on the stack
    });
  }

  // What to fetch during row r's pass over the channels from `channel` on, if anything. The passes
  // take the run's later inputs in the order of their addresses, which memory serves much sooner.
  PYCNN_INLINE static const Stored* wanted(const Stored* x, const Steps& steps, const Run& run,
                                           Index r, Index channel) {
    if (r + steps.new_rows < run.bottom) return nullptr;  // an earlier row of outputs fetched it
    return x + (run.corner + r * steps.down + steps.ahead + channel * kOutputs * kStride);
  }

  // The output whose tap reads column j, or -1.
  static constexpr int reader(int j, int tap) {
    return j >= tap && (j - tap) % kStride == 0 && (j - tap) / kStride < kOutputs
               ? (j - tap) / kStride
               : -1;
  }

  // Loads `count` channels of column j, and calls visit(output, tap, half, input) for their
  // readers.
  template <int j, class Visit>
  PYCNN_INLINE static void use(const Stored* from, Index count, const Stored* wanted, Visit visit) {
    Channels input;
    split(load_factors(from, count), input);
    if (constexpr int kNew = j - (kTaps - kStride); kNew >= 0 && wanted)
      prefetch(wanted + kNew * kFactors);
    unroll<kTaps * kDepth>([&](auto n) PYCNN_ALWAYS_INLINE {
      if constexpr (constexpr int i = reader(j, n % kTaps); i >= 0)
        visit(i, n % kTaps, n / kTaps, input[n / kTaps]);
    });
  }
};

// Calls visit with the widest Slide into which a row of the phase's taps divides.
template <class Visit>
void with_slide(const Steps& steps, const Phase& phase, Visit visit) {
  static constexpr int kWidths[] = {7, 5, 3, 2, 1};
  const auto fits = [&](int taps) {
    return taps == 1 || (phase.cols.count % taps == 0 && steps.gap == 1 && steps.stride <= 2);
  };
  dispatch<std::size(kWidths)>(std::ranges::find_if(kWidths, fits) - kWidths, [&](auto choice) {
    constexpr int kTaps = sizeof(Real) > 4 ? 1 : kWidths[choice];  // float64 is for checking
    dispatch<kTaps == 1 ? 1 : 2>(kTaps == 1 ? 0 : steps.stride - 1, [&](auto skipped) {
      dispatch<2>(kMaxRun - run_length(phase.width), [&](auto shorter) {
        visit(Slide<kTaps, decltype(skipped)::value + 1, kMaxRun - shorter>{});
      });
    });
  });
}

// Calls visit(runs) for each block of this thread's rows of outputs.
template <class Visit>
PYCNN_INLINE void for_each_block(Share share, const Images& x, const Window& window,
                                 std::span<const Phase> phases, const Layout& layout, Visit visit) {
  Run block[kBlockRuns];
  Index count = 0;
  for (const Index line : share.of(x.count * window.rows.out)) {
    const Index image = line / window.rows.out, row = line % window.rows.out;
    for (const Phase& phase : phases) {
      const auto input_row = [&](Index r) { return window.rows.input(row, phase.rows[r]); };
      Index top = 0, bottom = phase.rows.count;
      while (top < bottom && !window.rows.inside(input_row(top))) ++top;
      while (top < bottom && !window.rows.inside(input_row(bottom - 1))) --bottom;
      const Index length = run_length(phase.width);
      for (Index first = 0; row < phase.height && first < phase.width; first += length) {
        const Index column = window.cols.input(first, phase.cols[0]);
        block[count] = {
            .phase = &phase - phases.data(),
            .place = phase.origin + layout.place(image, row, first),
            .count = std::min(length, phase.width - first),
            .corner = ((image * x.height + input_row(0)) * x.width + column) * x.channels,
            .column = column,
            .top = top,
            .bottom = bottom};
        if (++count == kBlockRuns) visit(std::span<const Run>(block, std::exchange(count, 0)));
      }
    }
  }
  if (count) visit(std::span<const Run>(block, count));
}

}  // namespace VARIANT

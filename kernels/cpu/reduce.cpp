// Reductions along one axis. Each of a line's `pieces` gives its own result, so that a few long
// lines can be shared among threads and finished by a second launch.
#include "lines.h"

namespace VARIANT {
namespace {

template <bool kSquares>
PYCNN_FLATTEN void reduce_sum(Share share, const Stored* x, Real* y, Extent extent, Index pieces,
                              Index divisor) {
  for_each_line(share, extent, pieces, [&](auto line, Index result) {
    const Vec sum = line.sum([=](Lanes lanes, Index i) {
      const Vec value = lanes.load(x + i);
      return kSquares ? value * value : value;
    });
    line.across.store(y + result, sum / Vec(divisor));
  });
}

PYCNN_FLATTEN void reduce_max(Share share, const Real* x, Real* y, Extent extent, Index pieces) {
  for_each_line(share, extent, pieces,
                [&](auto line, Index result) { line.across.store(y + result, line.max(x)); });
}

PYCNN_FLATTEN void reduce_argmax(Share share, const Real* x, Index* y, Extent extent) {
  constexpr Index kShortLine = 24;
  for_each_line(share, extent, 1, [&](auto line, Index result) {
    const Vec best = line.max(x);
    for (int lane = 0; lane < line.across.count; ++lane) {
      const Real* values = x + line.start + lane;
      const auto is_best = [&](Index i) {
        return (values[i * line.stride] == best.lanes[lane]) | std::isnan(values[i * line.stride]);
      };
      Index i = 0;
      if (line.length <= kShortLine) {  // counting costs less than one mispredicted branch
        bool found = false;
        for (Index n = 0; n < line.length; ++n) i += !(found |= is_best(n));
      } else {
        while (!is_best(i)) ++i;
      }
      y[result + lane] = i;
    }
  });
}

EXPORT_KERNELS(KERNEL_AS("reduce_sum", reduce_sum<false>),
               KERNEL_AS("reduce_sum_squares", reduce_sum<true>), KERNEL(reduce_max),
               KERNEL(reduce_argmax));

}  // namespace
}  // namespace VARIANT

// Softmax, its gradient, and cross-entropy.
#include "fault.h"
#include "lines.h"
#include "panels.h"

#include "../common/loss.h"

namespace VARIANT {
namespace {

// meanwhile(element) is called with each exponential, the step that hides most waiting.
template <class Line, class Meanwhile = decltype([](Index) {})>
PYCNN_INLINE void softmax_line(Line line, const Real* x, Real* y, bool logarithm,
                               Meanwhile meanwhile = {}) {
  const Vec peak = line.peak(x);  // a NaN reaches the total anyway
  const auto shifted = [=](Lanes lanes, Index i) { return lanes.load(x + i) - peak; };
  if (logarithm) {
    const Vec below = line.sum([=](Lanes lanes, Index i) {
      meanwhile(i);
      return select(shifted(lanes, i) == Vec(0), Vec(0), exp(shifted(lanes, i)));
    });
    const Vec peaks =
        line.sum([=](Lanes lanes, Index i) { return op::eq(shifted(lanes, i), Vec(0)); });
    const Vec offset = log_of_sum(below, peaks);
    line.for_each([&](Lanes lanes, Index i) { lanes.store(y + i, shifted(lanes, i) - offset); });
    return;
  }
  const Vec scale = Vec(1) / line.sum([=](Lanes lanes, Index i) {
    meanwhile(i);
    const Vec power = exp(shifted(lanes, i));
    lanes.store(y + i, power);
    return power;
  });
  line.for_each([&](Lanes lanes, Index i) { lanes.store(y + i, lanes.load(y + i) * scale); });
}

PYCNN_FLATTEN void softmax(Share share, const Real* x, Real* y, Extent extent, bool logarithm) {
  for_each_line(share, extent, 1, [&](auto line, Index) { softmax_line(line, x, y, logarithm); });
}

// A short row is one long chain of dependent steps. Transposed, each lane has a row to itself.
PYCNN_FLATTEN void softmax_short(Share share, const Real* x, Real* y, Extent extent,
                                 bool logarithm) {
  const Index length = extent.length;
  Scratch scratch;
  Real* const columns = scratch.take<Real>(length * kLanes);
  std::fill_n(columns, length * kLanes, Real(0));
  for (const Index group : share.of(ceil_div(extent.outer, kLanes))) {
    const Index first = group * kLanes, rows = std::min<Index>(kLanes, extent.outer - first);
    copy_matrix(x + first * length, {length, 1}, columns, {1, kLanes}, rows, length);
    softmax_line(Line<false>{0, length, kLanes, Lanes(kLanes)}, columns, columns, logarithm,
                 [&](Index i) {
                   prefetch(x + (first + 2 * kLanes) * length + i);
                   prefetch(y + (first + kLanes) * length + i);
                 });
    copy_matrix(columns, {1, kLanes}, y + first * length, {length, 1}, rows, length);
  }
}

PYCNN_FLATTEN void softmax_backward(Share share, const Real* dy, const Real* y, Real* dx,
                                    Extent extent, bool logarithm) {
  for_each_line(share, extent, 1, [&](auto line, Index) {
    const Vec sum = line.sum([=](Lanes lanes, Index i) {
      return softmax_grad_term(logarithm, lanes.load(dy + i), lanes.load(y + i));
    });
    line.for_each([&](Lanes lanes, Index i) {
      lanes.store(dx + i, softmax_grad(logarithm, lanes.load(dy + i), lanes.load(y + i), sum));
    });
  });
}

struct Targets {
  const Index* labels;
  const Real* weights;  // null: all 1
  Fault* fault;
  Index rows, classes, ignored;
  double smoothing;

  bool counts(Index row) const {
    return labels[row] != ignored && fault->in_range(labels[row], classes);
  }

  double total_weight() const {
    double total = 0;
    for (Index row = 0; row < rows; ++row)
      total += !counts(row) ? 0 : weights ? weights[labels[row]] : 1;
    return total;
  }

  // The target shares of the classes from `first` on.
  PYCNN_INLINE Vec shares(Index row, Lanes lanes, Index first) const {
    const Vec hit = op::eq(lane_numbers(), Vec(labels[row] - first));
    return target_share(hit, weights ? lanes.load(weights + first) : Vec(1), Vec(smoothing),
                        Vec(classes));
  }
};

// Writes each row's loss and dx; for a mean, both are already divided by the total weight.
PYCNN_FLATTEN void cross_entropy(Share share, const Real* x, Targets targets, Real* losses,
                                 Real* dx, bool logits, bool mean) {
  const Vec divisor(mean ? targets.total_weight() : 1);
  for (const Index row : share.of(targets.rows)) {
    const Line<true> line{row * targets.classes, targets.classes, 1, Lanes(1)};
    Vec loss(0);
    if (targets.counts(row)) {
      if (logits) softmax_line(line, x, dx, true);
      const Real* log_probability = logits ? dx : x;
      const auto target = [=](Lanes lanes, Index i) {
        return targets.shares(row, lanes, i - line.start);
      };
      const Vec total = line.sum(target);
      loss = line.sum([=](Lanes lanes, Index i) {
        const Vec share = target(lanes, i), log_p = lanes.load(log_probability + i);
        lanes.store(dx + i, cross_entropy_grad(logits, share, total, log_p) / divisor);
        return cross_entropy_term(share, log_p);
      });
    } else if (logits) {  // zeros, but NaN where the softmax is, as in PyTorch
      softmax_line(line, x, dx, true);
      line.for_each([&](Lanes lanes, Index i) {
        lanes.store(dx + i, cross_entropy_grad(true, Vec(0), Vec(0), lanes.load(dx + i)));
      });
    } else {
      std::fill_n(dx + line.start, line.length, Real(0));
    }
    line.across.store(losses + row, loss / divisor);
  }
}

EXPORT_KERNELS(KERNEL(softmax), KERNEL(softmax_short), KERNEL(softmax_backward),
               KERNEL(cross_entropy));

}  // namespace
}  // namespace VARIANT

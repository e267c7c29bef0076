// One optimiser step over a list of parameters.
#include "maths.h"

#include "../common/optimiser.h"

namespace VARIANT {
namespace {

struct Parameter {
  Index size;
  const Real* grad;
  Real* values;
  Index* steps;
  Real *m, *v;
  BFloat16* copy;  // of the values, if they have one
};

template <Rule rule>
PYCNN_FLATTEN void update(Share share, const Settings* settings, const float* guard,
                          const Index* fault, std::span<const Parameter> parameters) {
  const bool skipped = skips_step(guard, fault);
  for (const Parameter p : parameters) {
    const Stepper<rule, Real> stepper(*settings, *p.steps);
    const Index vectors = ceil_div(p.size, kLanes), first = share.begin(vectors) * kLanes;
    const Index count = std::min(share.end(vectors) * kLanes, p.size) - first;
    for_lanes(skipped && p.copy ? count : 0, [&](Lanes lanes, Index done) {
      lanes.store(p.copy + first + done, lanes.load(p.values + first + done));
    });
    for_lanes(skipped ? 0 : count, [&](Lanes lanes, Index done) {
      const Index i = first + done;
      Vec m = stepper.kKeepsM ? lanes.load(p.m + i) : Vec(0),
          v = stepper.kKeepsV ? lanes.load(p.v + i) : Vec(0);
      const Vec values = stepper.step(lanes.load(p.values + i), lanes.load(p.grad + i), m, v);
      lanes.store(p.values + i, values);
      if (p.copy) lanes.store(p.copy + i, values);
      if (stepper.kKeepsM) lanes.store(p.m + i, m);
      if (stepper.kKeepsV) lanes.store(p.v + i, v);
    });
  }
}

// A launch of its own, because every thread of `update` reads the counts.
void count_steps(Share, const float* guard, const Index* fault, std::span<Index* const> counts) {
  for (Index* steps : counts) *steps += !skips_step(guard, fault);
}

#define RULE(name) KERNEL_AS("update_" #name, update<Rule::name>)

EXPORT_KERNELS(RULE(sgd), RULE(momentum), RULE(nesterov), RULE(adam), RULE(adamw),
               KERNEL(count_steps));

}  // namespace
}  // namespace VARIANT

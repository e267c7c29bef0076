#include "activation.h"

namespace VARIANT {

void ActivationQueue::flush(const Activation& activation, Stored* y, int count) {
  const auto for_each = [&](auto visit) {
    for (int i = 0; i < count; ++i)
      lanes[i] == kLanes ? visit(Lanes(kLanes), i) : visit(Lanes(lanes[i]), i);
  };
  const auto row = [](Vec* vectors) { return Rows{reinterpret_cast<Real*>(vectors), 0}; };
  Vec tensors[3][kVectors], second[kVectors];
  Rows slots[kSlots];
  slots[0] = slots[kFirstInput] = row(values);
  slots[1] = row(second), slots[kFirstTemporary - 1] = row(z);
  for (int t = 0; t < 3 && activation.x[t]; ++t) {
    const Stored* const x = activation.x[t];
    slots[kFirstInput + 1 + t] = row(tensors[t]);
    for_each([&](Lanes some, int i) { tensors[t][i] = some.load(x + places[i]); });
  }
  evaluate(activation.code, slots, 1, count * kLanes, temporaries);
  for_each([&](Lanes some, int i) { some.store(y + places[i], values[i]); });
  if (Stored* const to = activation.second)
    for_each([&](Lanes some, int i) { some.store(to + places[i], second[i]); });
}

void Activation::interpret(Stored* y, Index first, Index count, Real* values) const {
  Scratch scratch;
  Real* const temporaries = take_temporaries(scratch);
  Real* const wide = scratch.take<Real>(kNarrow ? kFirstTemporary * kBlock : 0);
  const auto convert = [](auto* to, const auto* from, Index size) {
    for_lanes(size, [=](Lanes lanes, Index i) { lanes.store(to + i, lanes.load(from + i)); });
  };
  Stored* const results[] = {y, second};
  Rows slots[kSlots];
  for (Index done = 0; done < count; done += kBlock) {
    const Index at = first + done, size = std::min(kBlock, count - done);
    const auto place = [&](int slot, const Stored* tensor) {
      Real* const own = reinterpret_cast<Real*>(const_cast<Stored*>(tensor + at));
      return (slots[slot] = {kNarrow ? wide + slot * kBlock : own, 0}).first;
    };
    slots[kFirstInput] = {values + done, 0};
    for (int t = 0; t < 3 && x[t]; ++t) {
      if (Real* const read = place(kFirstInput + 1 + t, x[t]); kNarrow)
        convert(read, x[t] + at, size);
    }
    for (int r = 0; r < 2 && results[r]; ++r) place(r, results[r]);
    evaluate(code, slots, 1, size, temporaries);
    for (int r = 0; kNarrow && r < 2 && results[r]; ++r)
      convert(results[r] + at, slots[r].first, size);
  }
}

PYCNN_FLATTEN void Activation::apply_in_place(Stored* y, Index first, Index count) const {
  store<false>(y, [&](auto put) {
    for_lanes(count, [&](Lanes lanes, Index i) {
      put(lanes, first + i, lanes.load(y + first + i), Vec(0));
    });
  });
}

}  // namespace VARIANT

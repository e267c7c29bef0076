#include "activation.h"

namespace VARIANT {

void ActivationQueue::flush() {
  const Index count = std::exchange(count_, 0);
  Vec tensors[3][kVectors], results[2][kVectors];
  Rows slots[kSlots];
  const auto row = [](Vec* vectors) { return Rows{reinterpret_cast<Real*>(vectors), 0, -1}; };
  slots[0] = row(results[0]), slots[1] = row(results[1]);
  slots[kFirstInput] = row(values_), slots[kFirstTemporary - 1] = row(z_);
  for (int t = 0; t < 3 && activation_.x[t]; ++t) {
    const Stored* const x = activation_.x[t];
    slots[kFirstInput + 1 + t] = row(tensors[t]);
    for (Index i = 0; i < count; ++i)
      tensors[t][i] = Lanes(places_[i].lanes).load(x + places_[i].at);
  }
  evaluate(activation_.code, slots, 1, count * kLanes);
  Stored* const targets[] = {y_, activation_.second};
  for (int r = 0; r < 2 && targets[r]; ++r) {
    for (Index i = 0; i < count; ++i)
      Lanes(places_[i].lanes).store(targets[r] + places_[i].at, results[r][i]);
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

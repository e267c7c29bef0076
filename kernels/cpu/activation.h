// An expression of a kernel's results, applied as they are stored.
#pragma once

#include "expression.h"

namespace VARIANT {

// The commonest expressions take less time than interpreting would add, so they are compiled.
enum class Form { plain, relu, relu6, relu_grad, relu6_grad, interpreted };

struct Activation {
  Form form;
  // Laid out as y, or null. A compiled form adds x[0] first. Its gradient tests x[1], or else z.
  const Stored* x[3];
  Stored* second;
  const Instruction* code;

  bool is_plain() const { return form == Form::plain && !x[0]; }

  // Calls loop(put), where put(lanes, element of y, value, z) takes one vector of results.
  // Without kGradient, the forms of gradients are left out.
  template <bool kGradient, class Loop>
  PYCNN_INLINE void store(Stored* y, Loop loop) const;

  // Interprets adjacent elements of y, which needs no queue.
  void interpret(Stored* y, Index first, Index count, Real* values) const;

  void apply_in_place(Stored* y, Index first, Index count) const;
};

// Vectors gathered from wherever they lie, until there are enough to interpret.
struct ActivationQueue {
  static constexpr int kVectors = 512 / kLanes;
  Scratch scratch;
  Real* const temporaries = take_temporaries(scratch);
  Vec values[kVectors], z[kVectors];
  Index places[kVectors];
  int lanes[kVectors];

  PYCNN_NOINLINE void flush(const Activation& activation, Stored* y, int count);
};

template <bool kGradient, class Loop>
PYCNN_INLINE void Activation::store(Stored* y, Loop loop) const {
  if (form == Form::interpreted) {
    ActivationQueue queue;
    int count = 0;
    loop([&](Lanes lanes, Index at, Vec value, Vec z) {
      queue.places[count] = at, queue.lanes[count] = lanes.count, queue.values[count] = value;
      prefetch(y + at);  // it arrives while the queue is interpreted
      if (second) prefetch(second + at);
      if (x[0]) prefetch(x[0] + at);
      if (kGradient) queue.z[count] = z;
      if (++count == queue.kVectors) queue.flush(*this, y, std::exchange(count, 0));
    });
    return queue.flush(*this, y, count);
  }
  const Stored *const added = x[0], *const tested = x[1];
  dispatch<int(kGradient ? Form::interpreted : Form::relu_grad)>(int(form), [&](auto number) {
    loop([=](Lanes lanes, Index at, Vec value, Vec z) {
      constexpr Form kForm = Form(number());
      if (added) value += lanes.load(added + at);
      if (kForm >= Form::relu_grad && tested) z = lanes.load(tested + at);
      lanes.store(y + at, kForm == Form::relu         ? relu(value)
                          : kForm == Form::relu6      ? relu6(value)
                          : kForm == Form::relu_grad  ? relu_grad(value, z)
                          : kForm == Form::relu6_grad ? relu6_grad(value, z)
                                                      : value);
    });
  });
}

}  // namespace VARIANT

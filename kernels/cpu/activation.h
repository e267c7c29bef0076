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
  bool is_gradient() const { return form == Form::relu_grad || form == Form::relu6_grad; }

  // Calls loop(put), where put(lanes, element of y, value, z) takes one vector of results.
  // Without kGradient, the forms of gradients are left out.
  template <bool kGradient, class Loop>
  PYCNN_INLINE void store(Stored* y, Loop loop) const;

  // The same for a form that is known to be interpreted.
  template <bool kGradient, class Loop>
  PYCNN_INLINE void interpret(Stored* y, Loop loop) const;

  // Interprets adjacent elements of y, which needs no queue.
  void interpret(Stored* y, Index first, Index count, Real* values) const;

  void apply_in_place(Stored* y, Index first, Index count) const;
};

// The compiled forms differ only in their bounds. A missing bound is a NaN, which nothing reaches.
struct Clamp {
  static constexpr Real kNone = std::numeric_limits<Real>::quiet_NaN();
  Vec low, high;
  const Stored *added, *tested;

  PYCNN_INLINE explicit Clamp(const Activation& a)
      : low(a.form == Form::plain ? kNone : 0),
        high(a.form == Form::relu6 || a.form == Form::relu6_grad ? 6 : kNone),
        added(a.x[0]),
        tested(a.x[1]) {}

  PYCNN_INLINE Vec forward(Lanes lanes, Index at, Vec value) const {
    if (added) value += lanes.load(added + at);
    return fast_min(high, fast_max(low, value));
  }

  PYCNN_INLINE Vec backward(Lanes lanes, Index at, Vec gradient, Vec z) const {
    if (added) gradient += lanes.load(added + at);
    if (tested) z = lanes.load(tested + at);
    return select((z <= low) | (z >= high), Vec(0), gradient);
  }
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
PYCNN_INLINE void Activation::interpret(Stored* y, Loop loop) const {
  ActivationQueue queue;
  int count = 0;
  loop([&](Lanes lanes, Index at, Vec value, Vec z) PYCNN_ALWAYS_INLINE {
    queue.places[count] = at, queue.lanes[count] = lanes.count, queue.values[count] = value;
    prefetch(y + at);  // it arrives while the queue is interpreted
    if (second) prefetch(second + at);
    if (x[0]) prefetch(x[0] + at);
    if (kGradient) queue.z[count] = z;
    if (++count == queue.kVectors) queue.flush(*this, y, std::exchange(count, 0));
  });
  queue.flush(*this, y, count);
}

template <bool kGradient, class Loop>
PYCNN_INLINE void Activation::store(Stored* y, Loop loop) const {
  if (form == Form::interpreted) return interpret<kGradient>(y, loop);
  const Clamp clamp(*this);
  if (kGradient && is_gradient()) {
    loop([=](Lanes lanes, Index at, Vec value, Vec z)
             PYCNN_ALWAYS_INLINE { lanes.store(y + at, clamp.backward(lanes, at, value, z)); });
  } else {
    loop([=](Lanes lanes, Index at, Vec value, Vec)
             PYCNN_ALWAYS_INLINE { lanes.store(y + at, clamp.forward(lanes, at, value)); });
  }
}

}  // namespace VARIANT

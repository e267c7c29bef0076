// An expression of a kernel's results, applied as they are stored.
#pragma once

#include "expression.h"

namespace VARIANT {

// The commonest expressions take less time than interpreting would add, so they are compiled.
enum class Form { plain, relu, relu6, leaky_relu, hardswish, silu, gelu, interpreted };

struct Activation {
  Form form;
  bool is_gradient;  // of a compiled form
  double slope;      // of leaky_relu
  // Laid out as y, or null. A compiled form adds x[0] first. Its gradient tests x[1], or else z.
  const Stored* x[3];
  Stored* second;  // a Curve keeps its argument here
  const Instruction* code;

  bool is_plain() const { return form == Form::plain && !x[0]; }
  bool only_clamps() const { return form <= Form::relu6 && !is_gradient; }

  // Calls visit with a compiled form's Compiled<Clamp> or Compiled<Curve>.
  template <class Visit>
  PYCNN_INLINE void compiled(Visit visit) const;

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

// The forms that differ only in their bounds. A missing bound is a NaN, which nothing reaches.
struct Clamp {
  static constexpr Real kNone = std::numeric_limits<Real>::quiet_NaN();
  Vec low, high;

  PYCNN_INLINE explicit Clamp(const Activation& a)
      : low(a.form == Form::plain ? kNone : 0), high(a.form == Form::relu6 ? 6 : kNone) {}

  PYCNN_INLINE Vec forward(Vec x) const { return fast_min(high, fast_max(low, x)); }
  PYCNN_INLINE Vec backward(Vec dy, Vec x) const {
    return select((x <= low) | (x >= high), Vec(0), dy);
  }
};

// The other compiled forms. They take long enough for a branch at each vector to cost little.
struct Curve {
  Form form;
  Vec slope;

  PYCNN_INLINE explicit Curve(const Activation& a) : form(a.form), slope(a.slope) {}

  PYCNN_INLINE Vec forward(Vec x) const {
    if (form == Form::silu) return op::silu<Rough>(x);
    if (form == Form::gelu) return op::gelu<Rough>(x);
    return form == Form::hardswish ? op::hardswish(x) : op::leaky_relu(x, slope);
  }

  PYCNN_INLINE Vec backward(Vec dy, Vec x) const {
    if (form == Form::silu) return op::silu_grad<Rough>(dy, x);
    if (form == Form::gelu) return op::gelu_grad<Rough>(dy, x);
    return form == Form::hardswish ? op::hardswish_grad(dy, x) : op::leaky_relu_grad(dy, x, slope);
  }
};

// Either of those, with the tensors that it reads and writes at element `at`.
template <class Function>
struct Compiled {
  Function function;
  const Stored *added, *tested;
  Stored* kept;

  PYCNN_INLINE explicit Compiled(const Activation& a)
      : function(a), added(a.x[0]), tested(a.x[1]), kept(a.second) {}

  PYCNN_INLINE Vec forward(Lanes lanes, Index at, Vec value) const {
    if (added) value += lanes.load(added + at);
    if (std::is_same_v<Function, Curve> && kept) lanes.store(kept + at, value);
    return function.forward(value);
  }

  PYCNN_INLINE Vec backward(Lanes lanes, Index at, Vec gradient, Vec z) const {
    if (added) gradient += lanes.load(added + at);
    return function.backward(gradient, tested ? lanes.load(tested + at) : z);
  }
};

template <class Visit>
PYCNN_INLINE void Activation::compiled(Visit visit) const {
  form <= Form::relu6 ? visit(Compiled<Clamp>(*this)) : visit(Compiled<Curve>(*this));
}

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
  compiled([&](const auto f) PYCNN_ALWAYS_INLINE {
    if (kGradient && is_gradient) {
      loop([=](Lanes lanes, Index at, Vec value, Vec z)
               PYCNN_ALWAYS_INLINE { lanes.store(y + at, f.backward(lanes, at, value, z)); });
    } else {
      loop([=](Lanes lanes, Index at, Vec value, Vec)
               PYCNN_ALWAYS_INLINE { lanes.store(y + at, f.forward(lanes, at, value)); });
    }
  });
}

}  // namespace VARIANT

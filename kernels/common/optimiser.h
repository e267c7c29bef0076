// The optimisers' update of one element, as PyTorch defines them.
#pragma once

enum class Rule { sgd, momentum, nesterov, adam, adamw };

struct Settings {
  double rate, weight_decay;
  double beta1;  // SGD's momentum
  double beta2;  // SGD's dampening
  double eps;
};

PYCNN_INLINE double integer_power(double base, long long exponent) {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

// What is the same for every element of a parameter that has taken `steps` steps so far.
template <Rule rule, class Real>
struct Stepper {
  static constexpr bool kAdaptive = rule == Rule::adam || rule == Rule::adamw;
  static constexpr bool kKeepsM = rule != Rule::sgd, kKeepsV = kAdaptive;
  Real rate, decay, keep_m, add_m, keep_v, add_v, unbias_v, eps;

  PYCNN_INLINE Stepper(const Settings& s, long long steps) {
    rate = Real(kAdaptive ? s.rate / (1 - integer_power(s.beta1, steps + 1)) : s.rate);
    decay = Real(rule == Rule::adamw ? 1 - s.rate * s.weight_decay : s.weight_decay);
    keep_m = Real(s.beta1);
    add_m = Real(kAdaptive ? 1 - s.beta1 : steps ? 1 - s.beta2 : 1);  // undampened at first
    keep_v = Real(s.beta2);
    add_v = Real(1 - s.beta2);
    unbias_v = Real(kAdaptive ? 1 / (1 - integer_power(s.beta2, steps + 1)) : 1);
    eps = Real(s.eps);
  }

  // Returns the new parameter, and advances the running averages that the rule keeps.
  template <class V>
  PYCNN_INLINE V step(V param, V grad, V& m, V& v) const {
    if constexpr (rule == Rule::adamw)
      param = param * V(decay);
    else if (decay != 0)
      grad = grad + V(decay) * param;
    if constexpr (kKeepsM) m = V(keep_m) * m + V(add_m) * grad;
    if constexpr (kKeepsV) v = V(keep_v) * v + V(add_v) * grad * grad;
    if constexpr (rule == Rule::momentum) grad = m;
    if constexpr (rule == Rule::nesterov) grad = grad + V(keep_m) * m;
    if constexpr (kAdaptive) grad = m / (sqrt(v * V(unbias_v)) + V(eps));
    return param - V(rate) * grad;
  }
};

// Whether the whole step is left out: a scaled loss overflowed, or an index was out of range.
// Either pointer may be null.
PYCNN_INLINE bool skips_step(const float* guard, const long long* fault) {
  return (guard && *guard - *guard != 0) || (fault && *fault);  // x - x is NaN unless x is finite
}

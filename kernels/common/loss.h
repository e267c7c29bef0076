// Softmax's gradient and cross-entropy, for one class of a row or a vector of them.
#pragma once

// The logarithm of a row's sum of exp(x - peak), from the terms below the peak and the number of
// values at it. Adding the peak's own 1 first would round away the loss of a near-certain class.
template <class V>
PYCNN_INLINE V log_of_sum(V below, V peaks) {
  return log1p(below + (peaks - V(1)));
}

// dx = softmax_grad(dy, y, the row's sum of softmax_grad_term(dy, y)).
template <class V>
PYCNN_INLINE V softmax_grad_term(bool log, V dy, V y) {
  return log ? dy : dy * y;
}

template <class V>
PYCNN_INLINE V softmax_grad(bool log, V dy, V y, V sum) {
  return log ? dy - exp(y) * sum : y * (dy - sum);
}

// A class's share of a row's smoothed target. `hit` is 1 for the label's class, else 0.
template <class V>
PYCNN_INLINE V target_share(V hit, V weight, V smoothing, V classes) {
  return weight * (hit * (V(1) - smoothing) + smoothing / classes);
}

// A class outside the target costs nothing, even if it is masked with -inf.
template <class V>
PYCNN_INLINE V cross_entropy_term(V target, V log_probability) {
  return select(target == V(0), V(0), -target * log_probability);
}

// d loss / d x, where `total` is the row's sum of target shares.
template <class V>
PYCNN_INLINE V cross_entropy_grad(bool logits, V target, V total, V log_probability) {
  return logits ? total * exp(log_probability) - target : -target;
}

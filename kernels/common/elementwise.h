// The ops of an elementwise expression. Gradients take the incoming gradient first.
#pragma once

namespace op {

template <class V>
PYCNN_INLINE V copy(V x) {
  return x;
}
template <class V>
PYCNN_INLINE V neg(V x) {
  return -x;
}
template <class V>
PYCNN_INLINE V abs(V x) {
  return select(x <= V(0), V(0) - x, x);
}
template <class V>
PYCNN_INLINE V sign(V x) {
  return select(x > V(0), V(1), select(x < V(0), V(-1), V(0)));
}
template <class V>
PYCNN_INLINE V add(V a, V b) {
  return a + b;
}
template <class V>
PYCNN_INLINE V sub(V a, V b) {
  return a - b;
}
template <class V>
PYCNN_INLINE V mul(V a, V b) {
  return a * b;
}
template <class V>
PYCNN_INLINE V div(V a, V b) {
  return a / b;
}
template <class V>
PYCNN_INLINE V muladd(V a, V b, V c) {
  return a * b + c;
}
template <class V>
PYCNN_INLINE V eq(V a, V b) {
  return select(a == b, V(1), V(0));
}
template <class V>
PYCNN_INLINE V ne(V a, V b) {
  return select(a != b, V(1), V(0));
}
template <class V>
PYCNN_INLINE V lt(V a, V b) {
  return select(a < b, V(1), V(0));
}
template <class V>
PYCNN_INLINE V le(V a, V b) {
  return select(a <= b, V(1), V(0));
}
template <class V>
PYCNN_INLINE V where(V test, V a, V b) {
  return select(test != V(0), a, b);
}

// Comparisons here are arranged so that a NaN passes through, and a blocked gradient is selected
// away rather than multiplied by zero, which would turn an infinity into a NaN.
template <class V>
PYCNN_INLINE V maximum(V a, V b) {
  return select((a > b) | (a != a), a, b);
}
template <class V>
PYCNN_INLINE V minimum(V a, V b) {
  return select((a < b) | (a != a), a, b);
}

template <class V>
PYCNN_INLINE V relu(V x) {
  return select(x < V(0), V(0), x);
}
template <class V>
PYCNN_INLINE V relu_grad(V dy, V y) {
  return select(y <= V(0), V(0), dy);
}

template <class V>
PYCNN_INLINE V relu6(V x) {
  return select(x > V(6), V(6), relu(x));
}
template <class V>
PYCNN_INLINE V relu6_grad(V dy, V y) {
  return select((y <= V(0)) | (y >= V(6)), V(0), dy);
}

template <class V>
PYCNN_INLINE V hardsigmoid(V x) {
  return relu6(x + V(3)) * V(1.0 / 6);
}
template <class V>
PYCNN_INLINE V hardsigmoid_grad(V dy, V x) {
  return select(abs(x) < V(3), dy * V(1.0 / 6), V(0));
}

template <class V>
PYCNN_INLINE V hardswish(V x) {
  return x * hardsigmoid(x);
}
template <class V>
PYCNN_INLINE V hardswish_grad(V dy, V x) {
  return select(x <= V(-3), V(0), select(x >= V(3), dy, dy * (x * V(1.0 / 3) + V(0.5))));
}

template <class V>
PYCNN_INLINE V leaky_relu(V x, V slope) {
  return select(x > V(0), x, x * slope);
}
template <class V>
PYCNN_INLINE V leaky_relu_grad(V dy, V x, V slope) {
  return select(x > V(0), dy, dy * slope);
}

template <class V>
PYCNN_INLINE V sigmoid(V x) {
  return V(1) / (V(1) + exp(-x));
}
template <class V>
PYCNN_INLINE V sigmoid_grad(V dy, V y) {
  return dy * y * (V(1) - y);
}

template <class V>
PYCNN_INLINE V silu(V x) {
  return x * sigmoid(x);
}
template <class V>
PYCNN_INLINE V silu_grad(V dy, V x) {
  const V s = sigmoid(x);
  return dy * s * (V(1) + x * (V(1) - s));
}

template <class V>
PYCNN_INLINE V tanh_grad(V dy, V y) {
  return dy * (V(1) - y * y);
}

template <class V>
PYCNN_INLINE V normal_cdf(V x) {
  return V(0.5) + V(0.5) * erf(x * V(0.7071067811865476));
}
template <class V>
PYCNN_INLINE V normal_density(V x) {
  return V(0.3989422804014327) * exp(V(-0.5) * x * x);
}
template <class V>
PYCNN_INLINE V gelu(V x) {
  return x * normal_cdf(x);
}
template <class V>
PYCNN_INLINE V gelu_grad(V dy, V x) {
  return dy * (normal_cdf(x) + x * normal_density(x));
}

// GELU's tanh approximation, through (1 + tanh(u)) / 2 = sigmoid(2u).
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = kGeluLinear * 0.044715;
template <class V>
PYCNN_INLINE V gelu_tanh_cdf(V x) {
  return sigmoid(x * (V(kGeluLinear) + V(kGeluCubic) * x * x));
}
template <class V>
PYCNN_INLINE V gelu_tanh(V x) {
  return x * gelu_tanh_cdf(x);
}
template <class V>
PYCNN_INLINE V gelu_tanh_grad(V dy, V x) {
  const V cdf = gelu_tanh_cdf(x), inner = V(kGeluLinear) + V(3 * kGeluCubic) * x * x;
  return dy * (cdf + x * sigmoid_grad(inner, cdf));
}

// Binary cross-entropy of logit x, in a form whose exponential cannot overflow.
template <class V>
PYCNN_INLINE V bce(V x, V target) {
  return (V(1) - target) * x + relu(-x) + log1p(exp(-abs(x)));
}
template <class V>
PYCNN_INLINE V bce_grad(V dy, V x, V target) {
  return dy * (sigmoid(x) - target);
}

}  // namespace op

// The remaining ops, such as exp and floor, are the back end's own. With this directive, an op's
// bare name finds either kind.
using namespace op;

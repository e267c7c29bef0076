// Batch norm and local response norm, for one channel or a vector of them.
#pragma once

// Statistics that stay exact when the deviation is tiny beside the mean, unlike a sum of squares.
template <class V>
struct Moments {
  V count, mean;
  V m2;  // the sum of squared distances from the mean

  // From sums of (x - pivot) and its square, where the pivot is one of the few values summed.
  PYCNN_INLINE static Moments around(V pivot, V count, V sum, V squares) {
    const V shift = sum / count;
    return {count, pivot + shift, squares - shift * sum};
  }

  // Either side may be empty.
  PYCNN_INLINE Moments merged(const Moments& other) const {
    const V total = count + other.count, gap = other.mean - mean;
    const V share = select(total > V(0), other.count / total, V(0));
    return {total, mean + gap * share, m2 + other.m2 + gap * share * count * gap};
  }

  // With one division, where a chain of `merged` would wait for one each. Any but the first may be
  // empty, and is then all zeros.
  template <int kCount>
  PYCNN_INLINE static Moments of_all(const Moments (&parts)[kCount]) {
    V count(0), shift(0), m2(0);
    for (const Moments& part : parts)
      count = count + part.count, shift = shift + part.count * (part.mean - parts[0].mean);
    const V mean = parts[0].mean + shift / count;
    for (const Moments& part : parts)
      m2 = m2 + (part.m2 + part.count * (part.mean - mean) * (part.mean - mean));
    return {count, mean, m2};
  }

  PYCNN_INLINE V variance() const { return m2 / count; }
};

template <class V>
PYCNN_INLINE V inverse_deviation(V var, V eps) {
  return rsqrt(var + eps);
}

// `scale` is gamma times the inverse deviation. The mean is subtracted first, rather than folded
// into beta, so that a constant channel gives exactly beta.
template <class V>
PYCNN_INLINE V batch_norm(V x, V mean, V scale, V beta) {
  return (x - mean) * scale + beta;
}

template <class V>
PYCNN_INLINE void track_statistics(V& running_mean, V& running_var, V mean, V var, V count,
                                   V momentum) {
  running_mean = (V(1) - momentum) * running_mean + momentum * mean;
  running_var = (V(1) - momentum) * running_var + momentum * var * count / (count - V(1));
}

// What batch norm's gradient sums over a channel: dbeta, and dgamma times the deviation.
template <class V>
struct GradientSums {
  V dy, dy_centred;

  PYCNN_INLINE GradientSums operator+(const GradientSums& other) const {
    return {dy + other.dy, dy_centred + other.dy_centred};
  }
};

// The gradient of x, from a channel's dbeta = sum of dy and dgamma = sum of dy * normalised x.
template <class V>
struct BatchNormBackward {
  V mean, scale, offset, centred_scale;
  bool frozen;

  PYCNN_INLINE BatchNormBackward(V mean, V inverse, V gamma, V dgamma, V dbeta, V count,
                                 bool frozen)
      : mean(mean),
        scale(gamma * inverse),
        offset(dbeta * (V(1) / count)),
        centred_scale(dgamma * inverse * (V(1) / count)),
        frozen(frozen) {}

  PYCNN_INLINE V dx(V dy, V x) const {
    return scale * (frozen ? dy : dy - offset - (x - mean) * centred_scale);
  }
};

// y = x * damping(base), where base grows with the squares of channels c - before to c + after.
struct ResponseRule {
  int size;
  double scale, beta, k;

  PYCNN_INLINE constexpr int before() const { return size / 2; }
  PYCNN_INLINE constexpr int after() const { return (size - 1) / 2; }

  template <class V>
  PYCNN_INLINE V base(V squares) const {
    return V(k) + V(scale) * squares;
  }

  template <class V>
  PYCNN_INLINE V damping(V base) const {
    return exp(V(-beta) * log(base));
  }

  // dx[c] = dy[c] * damping[c] + x[c] * (sum of feedback over channels c - after to c + before).
  template <class V>
  PYCNN_INLINE V feedback(V dy, V y, V base) const {
    return V(-2 * scale * beta) * dy * y / base;
  }
};

// Pooling of NHWC images with any window, its gradients, and a max pool's indices.
// Threads   One for each pack of channels that is written. Gradients gather, so nothing is atomic.
// Requires  channels % kWidth == 0.
#include "expression.cuh"
#include "pixels.cuh"

#include "../common/pooling.h"

// Calls visit(tap, p, q) for each output whose window holds input (h, w).
template <class Visit>
PYCNN_INLINE void for_each_reader(const Window& window, int h, int w, Visit visit) {
  const Axis &rows = window.rows, &cols = window.cols;
  const int last_p = rows.last_reader(h), first_q = cols.first_reader(w),
            last_q = cols.last_reader(w);
  for (int p = rows.first_reader(h); p <= last_p; ++p) {
    for (int q = first_q; q <= last_q; ++q) {
      const int r = rows.tap(p, h), s = cols.tap(q, w);
      if (r >= 0 && s >= 0) visit(r * cols.taps + s, p, q);
    }
  }
}

template <bool kKeyed, class Lanes, class T, class V = typename Lanes::Vector>
PYCNN_INLINE Argmax<V> max_pool_at(Lanes lanes, const Window& window, int channels, const T* x,
                                   int p, int q) {
  KeyedArgmax<V, kKeyed> best(V(0), V(0), 0);
  bool first = true;  // the first real pixel always enters, so a window of -inf has a real tap
  for_each_tap(window, p, q, [&](int tap, long long pixel) {
    const V value = lanes.load(x + pixel * channels);
    if (first)
      best = {value, key_of<kKeyed>(value), tap};
    else
      best.consider(value, key_of<kKeyed>(value), tap);
    first = false;
  });
  return best.result();
}

template <class Lanes, class T, class Mask, class V = typename Lanes::Vector>
PYCNN_INLINE V max_pool_grad_at(Lanes lanes, const Window& window, int channels, const T* dy,
                                const Mask* mask, int h, int w) {
  V sum(0);
  for_each_reader(window, h, w, [&](int tap, int p, int q) {
    const long long at = (1LL * p * window.cols.out + q) * channels;
    sum = sum + routed(lanes.load(dy + at), lanes.load(mask + at), tap);
  });
  return sum;
}

template <class Lanes, class T, class V = typename Lanes::Vector>
PYCNN_INLINE V avg_pool_grad_at(Lanes lanes, const Window& window, int channels, int divisor,
                                const T* dy, int h, int w) {
  V sum(0);
  for_each_reader(window, h, w, [&](int, int p, int q) {
    const V share = lanes.load(dy + (1LL * p * window.cols.out + q) * channels);
    sum = sum + share / V(pool_divisor(window, divisor, p, q));
  });
  return sum;
}

// Calls visit(window, pixel, image) for this thread's pixel of the pool's output, or of its input.
// `image` is where the same channels start on the pool's other side.
template <Window kWindow, bool kOutput, int kWidth, class Index, class Visit>
PYCNN_INLINE void on_side(Index size, int channels, Visit visit) {
  constexpr Window window = kWindow;
  constexpr Axis rows = window.rows, cols = window.cols;
  at_own_pixel<kOutput ? rows.out : rows.size, kOutput ? cols.out : cols.size, kWidth>(
      size, channels, [&](const Pixel<Index>& own) {
        visit(window, own,
              place_in(own, kOutput ? rows.size : rows.out, kOutput ? cols.size : cols.out,
                       channels));
      });
}

template <class T, int kWidth, Window kWindow, class Index, class Mask, bool kKeyed>
__global__ __launch_bounds__(kBlock) void max_pool(Index size, int channels, const T* x, T* y,
                                                   Mask* mask) {
  wait_for_earlier_kernels();
  on_side<kWindow, true, kWidth>(size, channels, [&](auto& window, auto own, Index image) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    const auto best = max_pool_at<kKeyed>(lanes, window, channels, x + image, own.row, own.column);
    lanes.store(y + own.at, best.value);
    lanes.store(mask + own.at, best.tap);
  });
}

template <class T, int kWidth, Window kWindow, class Index, class Mask>
__global__ __launch_bounds__(kBlock) void max_pool_backward(Index size, int channels, const T* dy,
                                                            const Mask* mask, T* dx) {
  wait_for_earlier_kernels();
  on_side<kWindow, false, kWidth>(size, channels, [&](auto& window, auto own, Index image) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    lanes.store(dx + own.at, max_pool_grad_at(lanes, window, channels, dy + image, mask + image,
                                              own.row, own.column));
  });
}

template <class T, int kWidth, Window kWindow, class Index>
__global__ __launch_bounds__(kBlock) void avg_pool(Index size, int channels, const T* x, T* y,
                                                   int divisor) {
  wait_for_earlier_kernels();
  on_side<kWindow, true, kWidth>(size, channels, [&](auto& window, auto own, Index image) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    lanes.store(y + own.at,
                avg_pool_at(lanes, window, channels, divisor, x + image, own.row, own.column));
  });
}

template <class T, int kWidth, Window kWindow, class Index>
__global__ __launch_bounds__(kBlock) void avg_pool_backward(Index size, int channels, const T* dy,
                                                            T* dx, int divisor) {
  wait_for_earlier_kernels();
  on_side<kWindow, false, kWidth>(size, channels, [&](auto& window, auto own, Index image) {
    const Lanes<Accumulator<T>, kWidth> lanes;
    lanes.store(dx + own.at, avg_pool_grad_at(lanes, window, channels, divisor, dy + image, own.row,
                                              own.column));
  });
}

template <Window kWindow, class Index, class Mask>
__global__ __launch_bounds__(kBlock) void pool_indices(Index size, int channels, const Mask* mask,
                                                       long long* indices) {
  wait_for_earlier_kernels();
  on_side<kWindow, true, 1>(size, channels, [&](auto& window, auto own, Index image) {
    indices[own.at] = pool_index(window, own.row, own.column, mask[own.at]);
  });
}

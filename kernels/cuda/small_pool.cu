// Max and average pooling with the windows of small_window.cuh. Only a max pool has a mask.
#include "small_window.cuh"

// A thread writes one pack of y.
template <class T, int kWidth, Window kWindow, class Index, bool kMax, bool kKeyed = false>
__global__ __launch_bounds__(kBlock) void small_pool(Index size, int channels, const T* x, T* y,
                                                     unsigned char* mask, int divisor) {
  wait_for_earlier_kernels();
  using L = Lanes<Accumulator<T>, kWidth>;
  using V = typename L::Vector;
  constexpr Window window = kWindow;

  at_own_pixel<window.rows.out, window.cols.out, kWidth>(size, channels, [&](const auto& own) {
    Taps<T, kWidth, kWindow> taps;
    taps.load(x, own, channels);
    if constexpr (kMax) {
      const auto best = taps.template max<kKeyed>(own, [](const V& tap) { return tap; });
      L::store(y + own.at, best.value);
      L::store(mask + own.at, best.tap);
    } else {
      V sum(0);
#pragma unroll
      for (const auto& pack : taps.packs) sum = sum + pack.values();
      L::store(y + own.at, sum * (V(1) / V(pool_divisor(window, divisor, own.row, own.column))));
    }
  });
}

// A thread writes one cell of dx.
template <class T, int kWidth, Window kWindow, class Index, bool kMax>
__global__ __launch_bounds__(kBlock) void small_pool_backward(Index size, int channels, const T* dy,
                                                              T* dx, const unsigned char* mask,
                                                              int divisor) {
  wait_for_earlier_kernels();
  using C = Cell<T, kWidth, kWindow, kMax>;
  at_own_pixel<C::kDown, C::kAcross, kWidth>(size, channels, [&](const Pixel<Index>& own) {
    C cell;
    cell.load(dy, mask, own, channels, divisor);
    C::for_each_pixel(own, channels, [&](int pixel, Index at) {
      Lanes<Accumulator<T>, kWidth>::store(dx + at, cell.gradient(pixel));
    });
  });
}

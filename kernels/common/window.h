// The geometry of a window that slides over an NHWC image; pycnn/problems/window.py mirrors it.
#pragma once

// One direction of a window. Output o reads length(o) taps, from input start(o) on.
struct Axis {
  int size, out, taps;
  int stride;  // 0: adaptive, the windows share the input out evenly
  int pad, dilation;

  PYCNN_INLINE constexpr int span() const { return (taps - 1) * dilation + 1; }

  PYCNN_INLINE constexpr int start(int o) const {
    return stride ? o * stride - pad : int(1LL * o * size / out);
  }

  PYCNN_INLINE constexpr int length(int o) const {
    return stride ? taps : int(((o + 1LL) * size + out - 1) / out) - start(o);
  }

  // The input that a tap of output o reads; it may lie in the padding.
  PYCNN_INLINE constexpr int input(int o, int tap) const { return start(o) + tap * dilation; }

  PYCNN_INLINE constexpr bool inside(int i) const { return unsigned(i) < unsigned(size); }

  // Only the outputs from first_reader(i) to last_reader(i) span input i.
  PYCNN_INLINE constexpr int first_reader(int i) const {
    if (!stride) return int(1LL * i * out / size);
    return i + pad < span() ? 0 : (i + pad - span()) / stride + 1;
  }

  PYCNN_INLINE constexpr int last_reader(int i) const {
    const int last = stride ? (i + pad) / stride : int(((i + 1LL) * out - 1) / size);
    return last < out ? last : out - 1;
  }

  // The tap with which output o, one of those, reads input i; -1 if dilation steps over it.
  PYCNN_INLINE constexpr int tap(int o, int i) const {
    const int distance = i - start(o);
    if (dilation == 1) return distance;
    return distance % dilation ? -1 : distance / dilation;
  }
};

struct Window {
  Axis rows, cols;

  PYCNN_INLINE constexpr int taps() const { return rows.taps * cols.taps; }
};

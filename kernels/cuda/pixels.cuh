// Shares out an (images, kHeight, kAcross, channels) array, one pack of channels to each thread.
#pragma once

#include "flat.cuh"

template <class Index>
struct Pixel {
  Index at;  // the pack's first element
  Index image;
  int row, column, channel;
};

// A thread's pack in pixel `number`.
template <int kHeight, int kAcross, class Index>
PYCNN_INLINE Pixel<Index> pixel_of(Index number, int channel, int channels) {
  using Unsigned = Conditional<sizeof(Index) == 4, unsigned, unsigned long long>;
  const Unsigned row = Unsigned(number) / kAcross;
  return {number * channels + channel, Index(row / kHeight), int(row % kHeight),
          int(Unsigned(number) % kAcross), channel};
}

// Calls visit(pixel), unless this thread is beyond the last of `size` elements.
template <int kHeight, int kAcross, int kWidth, class Index, class Visit>
PYCNN_INLINE void at_own_pixel(Index size, int channels, Visit visit) {
  using Unsigned = Conditional<sizeof(Index) == 4, unsigned, unsigned long long>;
  const Index at = thread_in_grid<Index>() * kWidth;
  if (at >= size) return;
  const Index pixel = Unsigned(at) / unsigned(channels);
  visit(pixel_of<kHeight, kAcross>(pixel, at - pixel * channels, channels));
}

// Where a thread's channels lie at some pixel of its image, in another array of these extents.
template <class Index>
PYCNN_INLINE Index place_in(const Pixel<Index>& own, int height, int across, int channels,
                            int row = 0, int column = 0) {
  return ((own.image * height + row) * across + column) * channels + own.channel;
}

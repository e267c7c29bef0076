// What happens to a tile of results on its way to memory, while it is still in cache.
#pragma once

#include "lookahead.h"
#include "maths.h"

#include "../common/elementwise.h"
#include "../common/pooling.h"
#include "../common/random.h"

namespace VARIANT {

// Rows of `columns` results, for the channels from `channel` on. Row i goes to the pixel at element
// origin + places[i] of y, or nowhere if places[i] is negative. Under a pool, rows 4i to 4i + 3 are
// the window of that pixel.
struct Tile {
  const Real* values;
  Index stride;
  const Index* places;
  Index count, origin;
  Index channel, columns;
};

// A stage is skipped if its pointer is null. They run in the order of the members.
struct Epilogue {
  Stored* y;
  Index channels;
  const Real* bias;
  uint8_t* mask;            // pool, and store the argmax here
  const Stored* activated;  // laid out as y: apply the activation's gradient there, and `scale`
  Activation activation;
  const Key* key;  // dropout, with `threshold` and `scale`
  Index threshold;
  double scale;
  Real* moments;  // running statistics for each thread; see statistics.h

  // Each thread calls this once, on its own copy.
  void begin(Share share);
  void finish(const Tile& tile) const;

  // Asks for the memory of the results that come next; the arguments are those of a request.
  void request(Lookahead& ahead, Index origin, Index length, Index runs, Index stride) const {
    ahead.request(Lookahead::kOutput, y + origin, length, runs, stride);
    if (activated) ahead.request(Lookahead::kActivated, activated + origin, length, runs, stride);
  }

  // Calls visit with the activation as a compile-time constant.
  template <class Visit>
  void with_activation(Visit visit) const {
    dispatch<int(Activation::sigmoid) + 1>(int(activation), [&](auto code) {
      visit(std::integral_constant<Activation, Activation(code())>{});
    });
  }

  // Stores the largest of value(0) to value(3), activated, and its tap.
  template <Activation kActivation, class Value>
  PYCNN_INLINE void store_pooled(Lanes lanes, Index at, Value value) const {
    Argmax<Vec> best{rounded(value(0)), Vec(0)};
    unroll<3>([&](auto tap) { best.consider(rounded(value(tap + 1)), tap + 1); });
    lanes.store(y + at, activate(kActivation, best.value));
    lanes.store(mask + at, best.tap);
  }

  int rows_per_pixel() const { return mask ? 4 : 1; }
};

// How far apart images, rows and columns of pixels are in an output, in elements.
struct Layout {
  Index image, row, column;

  Index place(Index n, Index h, Index w) const { return n * image + h * row + w * column; }
};

}  // namespace VARIANT

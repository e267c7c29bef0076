// What happens to a tile of results on its way to memory, while it is still in cache.
#pragma once

#include "activation.h"
#include "lookahead.h"
#include "statistics.h"

#include "../common/pooling.h"
#include "../common/random.h"

namespace VARIANT {

// Rows of `columns` results, for the channels from `channel` on. Row i goes to the pixel at element
// origin + places[i] of y, or nowhere if places[i] is negative. Under a pool, rows 4i to 4i + 3 are
// the window of that pixel.
struct Tile {
  const Real* values;  // null if the kernel has already activated and stored them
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
  uint8_t* mask;                // pool, and store the argmax here
  const Instruction* pool_key;  // what the pool compares, if not the values themselves
  Activation activation;
  const Key* key;  // dropout, with `threshold` and `scale`
  Index threshold;
  double scale;
  Real* moments;  // RunningMoments for each thread
  Real* sums;     // RunningSums for each thread, for the gradient of the batch norm of x
  const Stored* x;
  Statistics statistics;

  // Each thread calls this once, on its own copy.
  void begin(Share share);
  void finish(const Tile& tile) const;

  // Asks for the memory of the results that come next; the arguments are those of a request.
  void request(Lookahead& ahead, Index origin, Index length, Index runs, Index stride) const {
    ahead.request(Lookahead::kOutput, y + origin, length, runs, stride);
    const Stored* const second = activation.second;
    int kind = Lookahead::kSaved;
    for (const Stored* tensor : {x, activation.x[0], activation.x[1], activation.x[2], second}) {
      if (tensor) ahead.request(Lookahead::Kind(kind++), tensor + origin, length, runs, stride);
    }
  }

  // Fetches the same for adjacent elements, at once.
  void fetch(Index first, Index count) const {
    const Stored *const result = y, *const second = activation.second;
    for (const Stored* tensor :
         {result, x, activation.x[0], activation.x[1], activation.x[2], second}) {
      for (Index i = 0; tensor && i < count; i += kLineElements) prefetch(tensor + first + i);
    }
  }

  int rows_per_pixel() const { return mask ? 4 : 1; }
};

// How far apart images, rows and columns of pixels are in an output, in elements.
struct Layout {
  Index image, row, column;

  Index place(Index n, Index h, Index w) const { return n * image + h * row + w * column; }
};

}  // namespace VARIANT

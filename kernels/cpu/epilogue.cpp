#include "epilogue.h"

#include "statistics.h"

namespace VARIANT {
namespace {

// Calls visit(row, element of y) for each pixel of the tile that has a place.
template <class Visit>
PYCNN_INLINE void for_each_place(const Tile& tile, Index column, Visit visit) {
  const Index first = tile.origin + tile.channel + column;
  for (Index i = 0; i < tile.count; ++i) {
    if (const Index place = tile.places[i]; place >= 0) visit(i, first + place);
  }
}

// The arguments are copies, so that the compiler knows that stores leave them alone.
template <Activation activation>
PYCNN_FLATTEN void store_tile(const Epilogue e, const Tile tile) {
  for_lanes(tile.columns, [&](Lanes lanes, Index j) {
    const Vec bias = e.bias ? lanes.load(e.bias + tile.channel + j) : Vec(0);
    const auto row = [&](Index i) { return lanes.load(tile.values + i * tile.stride + j) + bias; };
    if (e.mask) {
      for_each_place(tile, j, [&](Index i, Index at) {
        e.store_pooled<activation>(lanes, at, [&](int tap) { return row(4 * i + tap); });
      });
    } else if (e.activated) {
      for_each_place(tile, j, [&](Index i, Index at) {
        lanes.store(e.y + at,
                    activate_grad(activation, row(i), lanes.load(e.activated + at)) * Vec(e.scale));
      });
    } else {
      for_each_place(
          tile, j, [&](Index i, Index at) { lanes.store(e.y + at, activate(activation, row(i))); });
    }
  });
}

void drop_out(const Epilogue e, const Tile tile) {
  const Key key = *e.key;
  for_each_place(tile, 0, [&](Index, Index first) {
    for (Index at = first; at < first + tile.columns; ++at)
      e.y[at] = Stored(dropout(Real(e.y[at]), key, at, e.threshold, Real(e.scale)));
  });
}

PYCNN_FLATTEN void gather_moments(const Epilogue e, const Tile tile) {
  for_lanes(tile.columns, [&](Lanes lanes, Index j) {
    RunningMoments::of_thread(e.moments, e.channels, 0)
        .add(lanes, tile.channel + j, [&](auto take) {
          for_each_place(tile, j, [&](Index, Index at) { take(lanes.load(e.y + at)); });
        });
  });
}

}  // namespace

void Epilogue::begin(Share share) {
  if (!moments) return;
  const auto mine = RunningMoments::of_thread(moments, channels, share.thread);
  mine.clear();
  moments = mine.rows;
}

void Epilogue::finish(const Tile& tile) const {
  with_activation([&](auto constant) { store_tile<constant()>(*this, tile); });
  if (key) drop_out(*this, tile);
  if (moments) gather_moments(*this, tile);
}

}  // namespace VARIANT

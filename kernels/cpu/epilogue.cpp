#include "epilogue.h"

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

// What the inner loops use is copied first, so that the compiler knows that stores leave it alone.
PYCNN_FLATTEN PYCNN_NOINLINE void store_tile(const Epilogue& e, const Tile tile) {
  const Stored* const x = e.x;
  e.activation.store<true>(e.y, [&](auto put) {
    for_lanes(tile.columns, [&](Lanes lanes, Index j) {
      const Index c = tile.channel + j;
      const auto row = [&](Index i) { return lanes.load(tile.values + i * tile.stride + j); };
      if (const Statistics& norm = e.statistics; norm.beta) {
        const Vec mean = lanes.load(norm.mean + c), beta = lanes.load(norm.beta + c);
        const Vec scale = lanes.load(RunningSums::of_thread(e.sums, e.channels, 0).scales() + c);
        for_each_place(tile, j, [&](Index i, Index at) {
          put(lanes, at, row(i), batch_norm(lanes.load(x + at), mean, scale, beta));
        });
      } else {
        const Vec bias = e.bias ? lanes.load(e.bias + c) : Vec(0);
        for_each_place(tile, j, [&](Index i, Index at) { put(lanes, at, row(i) + bias, Vec(0)); });
      }
    });
  });
}

template <bool kKeyed>
PYCNN_FLATTEN PYCNN_NOINLINE void store_pooled(const Epilogue& e, const Tile tile) {
  const auto biased = [&](Lanes lanes, Index j) {
    const Vec bias = e.bias ? lanes.load(e.bias + tile.channel + j) : Vec(0);
    return [=](Index i) { return rounded(lanes.load(tile.values + i * tile.stride + j) + bias); };
  };
  const Index rows = 4 * tile.count;
  uint8_t* const mask = e.mask;
  const auto pool = [&](const Real* keys) {
    e.activation.store<false>(e.y, [&](auto put) {
      for_lanes(tile.columns, [&](Lanes lanes, Index j) {
        const auto row = biased(lanes, j);
        const auto key = [&](Index i) {
          return kKeyed ? load(keys + j * rows + i * kLanes) : row(i);
        };
        for_each_place(tile, j, [&](Index i, Index at) {
          KeyedArgmax<Vec, kKeyed> best(row(4 * i), key(4 * i), 0);
          unroll<3>([&](auto n) { best.consider(row(4 * i + n + 1), key(4 * i + n + 1), n + 1); });
          put(lanes, at, best.result().value, Vec(0));
          lanes.store(mask + at, best.result().tap);
        });
      });
    });
  };
  if constexpr (kKeyed) {
    Scratch scratch;
    const Index size = rows * round_up(tile.columns, kLanes);
    Real* const keys = scratch.take<Real>(size);
    for_lanes(tile.columns, [&](Lanes lanes, Index j) {
      const auto row = biased(lanes, j);
      for (Index i = 0; i < rows; ++i)
        store(keys + j * rows + i * kLanes, tile.places[i / 4] < 0 ? Vec(0) : row(i));
    });
    evaluate_in_place(e.pool_key, keys, size);
    pool(keys);
  } else {
    pool(nullptr);
  }
}

void drop_out(const Epilogue e, const Tile tile) {
  const Key key = *e.key;
  for_each_place(tile, 0, [&](Index, Index first) {
    for (Index at = first; at < first + tile.columns; ++at)
      e.y[at] = Stored(dropout(Real(e.y[at]), key, at, e.threshold, Real(e.scale)));
  });
}

PYCNN_FLATTEN void gather_moments(const Epilogue& e, const Tile tile) {
  for_lanes(tile.columns, [&](Lanes lanes, Index j) {
    RunningMoments::of_thread(e.moments, e.channels, 0)
        .add(lanes, tile.channel + j, [&](auto take) {
          for_each_place(tile, j, [&](Index, Index at) { take(lanes.load(e.y + at)); });
        });
  });
}

PYCNN_FLATTEN void gather_sums(const Epilogue& e, const Tile tile) {
  for_lanes(tile.columns, [&](Lanes lanes, Index j) {
    const Vec mean = lanes.load(e.statistics.mean + tile.channel + j);
    GradientSums<Vec> sums{Vec(0), Vec(0)};
    for_each_place(tile, j, [&](Index, Index at) {
      const Vec dy = lanes.load(e.y + at);
      sums = sums + GradientSums<Vec>{dy, dy * (lanes.load(e.x + at) - mean)};
    });
    RunningSums::of_thread(e.sums, e.channels, 0).add(lanes, tile.channel + j, sums);
  });
}

}  // namespace

void Epilogue::begin(Share share) {
  if (sums) {
    const auto mine = RunningSums::of_thread(sums, channels, share.thread);
    mine.clear();
    for_lanes(statistics.beta ? channels : 0, [&](Lanes lanes, Index c) {
      lanes.store(mine.scales() + c, statistics.scale(lanes, c));
    });
    sums = mine.rows;
  }
  if (!moments) return;
  const auto mine = RunningMoments::of_thread(moments, channels, share.thread);
  mine.clear();
  moments = mine.rows;
}

void Epilogue::finish(const Tile& tile) const {
  if (tile.values)
    (pool_key ? store_pooled<true> : mask ? store_pooled<false> : store_tile)(*this, tile);
  if (key) drop_out(*this, tile);
  if (moments) gather_moments(*this, tile);
  if (sums) gather_sums(*this, tile);
}

}  // namespace VARIANT

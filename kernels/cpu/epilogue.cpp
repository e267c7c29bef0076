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

// A few vectors of a tile's columns, of which the last may be short.
template <int kVectors>
struct Columns {
  Index first;
  Lanes last;

  // Calls visit(vector's number, lanes, column).
  template <class Visit>
  PYCNN_INLINE void for_each(Visit visit) const {
    UNROLLED for (int n = 0; n < kVectors; ++n)
        visit(n, n + 1 < kVectors ? Lanes(kLanes) : last, first + n * kLanes);
  }
};

// The compiled forms take one pass, along the rows, with each column's sums in registers. What the
// inner loops use is copied first, so that the compiler knows that stores leave it alone.
template <class Function, int kVectors>
PYCNN_FLATTEN PYCNN_NOINLINE void store_forward(const Epilogue& e, const Tile tile,
                                                const Columns<kVectors> columns) {
  Stored* const y = e.y;
  const Compiled<Function> f(e.activation);
  Native biases[kVectors] = {}, pivots[kVectors], sums[kVectors] = {}, squares[kVectors] = {};
  columns.for_each([&](int n, Lanes lanes, Index j) {
    if (e.bias) biases[n] = lanes.load(e.bias + tile.channel + j).lanes;
  });
  const auto store_row = [&](Index i, Index at, auto then) PYCNN_ALWAYS_INLINE {
    columns.for_each([&](int n, Lanes lanes, Index j) PYCNN_ALWAYS_INLINE {
      const Vec sum = lanes.load(tile.values + i * tile.stride + j) + biases[n];
      const Vec value = f.forward(lanes, at + j, sum);
      lanes.store(y + at + j, value);
      then(n, rounded(value).lanes);
    });
  };
  if (!e.moments || e.key)
    return for_each_place(tile, 0,
                          [&](Index i, Index at) { store_row(i, at, [](int, Native) {}); });

  Index count = 0;
  for_each_place(tile, 0, [&](Index i, Index at) {
    if (count++ == 0) return store_row(i, at, [&](int n, Native value) { pivots[n] = value; });
    store_row(i, at, [&](int n, Native value) {
      sums[n] += value - pivots[n];
      squares[n] += (value - pivots[n]) * (value - pivots[n]);
    });
  });
  if (count == 0) return;
  columns.for_each([&](int n, Lanes lanes, Index j) {
    RunningMoments::of_thread(e.moments, e.channels, 0)
        .merge(lanes, tile.channel + j,
               Moments<Vec>::around(pivots[n], Vec(count), sums[n], squares[n]));
  });
}

template <class Function, int kVectors>
PYCNN_FLATTEN PYCNN_NOINLINE void store_backward(const Epilogue& e, const Tile tile,
                                                 const Columns<kVectors> columns) {
  Stored* const y = e.y;
  const Stored* const x = e.x;
  const Compiled<Function> f(e.activation);
  const auto running = RunningSums::of_thread(e.sums, e.channels, 0);
  Native means[kVectors] = {}, scales[kVectors] = {}, betas[kVectors] = {};
  Native sums[kVectors] = {}, products[kVectors] = {};
  columns.for_each([&](int n, Lanes lanes, Index j) {
    if (x) means[n] = lanes.load(e.statistics.mean + tile.channel + j).lanes;
    if (!e.statistics.beta) return;
    scales[n] = lanes.load(running.scales() + tile.channel + j).lanes;
    betas[n] = lanes.load(e.statistics.beta + tile.channel + j).lanes;
  });
  for_each_place(tile, 0, [&](Index i, Index at) {
    columns.for_each([&](int n, Lanes lanes, Index j) PYCNN_ALWAYS_INLINE {
      const Vec input = x ? lanes.load(x + at + j) : Vec(0);
      const Vec dy = f.backward(lanes, at + j, lanes.load(tile.values + i * tile.stride + j),
                                batch_norm<Vec>(input, means[n], scales[n], betas[n]));
      lanes.store(y + at + j, dy);
      sums[n] += rounded(dy).lanes;
      products[n] += rounded(dy).lanes * (input.lanes - means[n]);
    });
  });
  if (!e.sums) return;
  columns.for_each([&](int n, Lanes lanes, Index j) {
    running.add(lanes, tile.channel + j, {sums[n], products[n]});
  });
}

void store_compiled(const Epilogue& e, const Tile& tile) {
  constexpr Index kTogether = kVectorBytes == 64 ? 4 : 2;
  for (Index first = 0; first < tile.columns; first += kTogether * kLanes) {
    const Index left = tile.columns - first;
    dispatch<kTogether>(std::min(kTogether, ceil_div(left, kLanes)) - 1, [&](auto last) {
      const Columns<last + 1> columns{first, Lanes(left - last * kLanes)};
      e.activation.compiled([&]<class Function>(const Compiled<Function>&) {
        if (e.sums || e.activation.is_gradient)
          store_backward<Function>(e, tile, columns);
        else
          store_forward<Function>(e, tile, columns);
      });
    });
  }
}

PYCNN_FLATTEN PYCNN_NOINLINE void store_interpreted(const Epilogue& e, const Tile tile) {
  const Stored* const x = e.x;
  const Real *const bias = e.bias, *const scales =
                                       e.sums
                                           ? RunningSums::of_thread(e.sums, e.channels, 0).scales()
                                           : nullptr;
  const Statistics norm = e.statistics;
  e.activation.interpret<true>(e.y, [&](auto put) PYCNN_ALWAYS_INLINE {
    for_each_place(tile, 0, [&](Index i, Index at) PYCNN_ALWAYS_INLINE {
      for_lanes(tile.columns, [&](Lanes lanes, Index j) PYCNN_ALWAYS_INLINE {
        const auto own = [&](const Real* row) { return lanes.load(row + tile.channel + j); };
        const Vec value = lanes.load(tile.values + i * tile.stride + j);
        put(lanes, at + j, bias ? value + own(bias) : value,
            norm.beta
                ? batch_norm(lanes.load(x + at + j), own(norm.mean), own(scales), own(norm.beta))
                : Vec(0));
      });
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
  const bool compiled = tile.values && !mask && activation.form != Form::interpreted;
  if (compiled)
    store_compiled(*this, tile);
  else if (tile.values)
    (pool_key ? store_pooled<true> : mask ? store_pooled<false> : store_interpreted)(*this, tile);
  if (key) drop_out(*this, tile);
  if (moments && (!compiled || key)) gather_moments(*this, tile);
  if (sums && !compiled) gather_sums(*this, tile);
}

}  // namespace VARIANT

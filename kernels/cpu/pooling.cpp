// Pooling and its gradients.
#include "activation.h"
#include "bands.h"
#include "statistics.h"

#include "../common/pooling.h"

namespace VARIANT {
namespace {

struct PoolShape {
  Index images, channels;
  Window window;

  Index x_size() const { return channels * window.rows.size * window.cols.size; }
  Index y_size() const { return channels * window.rows.out * window.cols.out; }
};

// Calls visit(window), with the usual windows' sizes as constants, which unrolls the loops over
// taps and removes the divisions.
template <class Visit>
PYCNN_INLINE void specialised(const Window& window, Visit visit) {
  const auto matches = [&](int taps) {
    const auto is = [&](const Axis& axis) {
      return axis.taps == taps && axis.stride == 2 && axis.dilation == 1;
    };
    return is(window.rows) && is(window.cols);
  };
  const auto fixed = [&](int taps) {
    const auto fix = [&](const Axis& axis) {
      return Axis{axis.size, axis.out, taps, 2, axis.pad, 1};
    };
    return Window{fix(window.rows), fix(window.cols)};
  };
  if (matches(2))
    visit(fixed(2));
  else if (matches(3))
    visit(fixed(3));
  else
    visit(window);
}

// Calls visit(lanes, image, row, column, channel, element) over this thread's rows of outputs.
// A forward pass also names its input, to have the next row's windows fetched.
template <class Visit>
PYCNN_INLINE void for_each_pixel(Share share, const PoolShape& shape, Visit visit,
                                 const Stored* x = nullptr) {
  const Axis& down = shape.window.rows;
  const int rows = down.out, columns = shape.window.cols.out;
  const Index x_row = shape.window.cols.size * shape.channels;
  const Index lines_per_pixel = ceil_div(down.stride * x_row, columns * kLineElements);
  Lookahead ahead;
  for (const Index line : share.of(shape.images * rows)) {
    const Index image = line / rows;
    const int row = line % rows;
    if (x)
      ahead.request(Lookahead::kInput,
                    x + (image * down.size + down.start(row) + down.span()) * x_row,
                    down.stride * x_row);
    for (int column = 0; column < columns; ++column) {
      if (x) ahead.fetch(lines_per_pixel);
      const Index pixel = (line * columns + column) * shape.channels;
      for_lanes(shape.channels,
                [&](Lanes lanes, Index c) { visit(lanes, image, row, column, c, pixel + c); });
    }
  }
}

struct Tap {
  Index offset;
  Real number;
};

// One row of outputs, whose values are value_of(lanes, channel)(x). `keys` is laid out as `image`.
// A window's real pixels are listed first, so that the loop over channels tests no edges.
template <bool kKeyed, class Mask, class Value>
PYCNN_FLATTEN void max_pool_row(const PoolShape shape, int p, const Stored* image, const Real* keys,
                                Stored* y, Mask* mask, Tap* taps, const Value value_of) {
  const Axis &rows = shape.window.rows, &cols = shape.window.cols;
  const Index channels = shape.channels, next_row = rows.stride * cols.size * channels;
  const auto pool = [&](auto count, int q, Index shift) PYCNN_ALWAYS_INLINE {
    for_lanes(channels, [&](Lanes lanes, Index c) PYCNN_ALWAYS_INLINE {
      const auto transform = value_of(lanes, c);
      const auto value = [&](int tap) {
        const Stored* const at = image + shift + c + taps[tap].offset;
        prefetch(at + next_row);
        return transform(lanes.load(at));
      };
      const auto key = [&](int tap, Vec own) {
        return kKeyed ? lanes.load(keys + shift + c + taps[tap].offset) : own;
      };
      const Vec first = value(0);
      KeyedArgmax<Vec, kKeyed> best(first, key(0, first), taps[0].number);
      for (int tap = 1; tap < count; ++tap) {
        const Vec next = value(tap);
        best.consider(next, key(tap, next), taps[tap].number);
      }
      lanes.store(y + q * channels + c, best.result().value);
      lanes.store(mask + q * channels + c, best.result().tap);
    });
  };
  const auto is_whole = [&](int q) {
    return cols.stride && cols.start(q) >= 0 && cols.start(q) + cols.span() <= cols.size;
  };
  for (int q = 0; q < cols.out;) {
    int count = 0, end = q + 1;
    for_each_tap(shape.window, p, q,
                 [&](int tap, Index pixel) { taps[count++] = {pixel * channels, Real(tap)}; });
    // Away from the sides, the next windows have the same list but for a shift.
    if (is_whole(q))
      end = std::min(cols.out, (cols.size + cols.pad - cols.span()) / cols.stride + 1);
    const auto run = [&](auto known) PYCNN_ALWAYS_INLINE {
      for (Index shift = 0; q < end; ++q, shift += cols.stride * channels) pool(known, q, shift);
    };
    count == 4   ? run(std::integral_constant<int, 4>{})
    : count == 9 ? run(std::integral_constant<int, 9>{})
                 : run(count);
  }
}

// y = activation(pool(x)), or of the batch norm of x if there are statistics.
template <class Mask>
void max_pool(Share share, const Stored* x, Stored* y, Mask* mask, const PoolShape shape,
              const Statistics statistics, const Instruction* key, const Activation activation) {
  const Axis& rows = shape.window.rows;
  const Index channels = shape.channels, x_row = shape.window.cols.size * channels,
              y_row = shape.window.cols.out * channels;
  Scratch scratch;
  Real* const keys = scratch.take<Real>(key ? std::min(rows.span(), rows.size) * x_row : 0);
  Tap* const taps = scratch.take<Tap>(shape.window.taps());
  const auto pool = [&](auto value_of) {
    for (const Index line : share.of(shape.images * rows.out)) {
      const Stored* const image = x + line / rows.out * shape.x_size();
      const int p = line % rows.out;
      if (key) {
        const Index begin = std::max(rows.start(p), 0) * x_row;
        const Index end = std::min(rows.start(p) + rows.span(), rows.size) * x_row;
        for (Index at = begin; at < end; at += channels) {
          for_lanes(channels, [&](Lanes lanes, Index c) {
            lanes.store(keys + (at - begin) + c, value_of(lanes, c)(lanes.load(image + at + c)));
          });
        }
        evaluate_in_place(key, keys, end - begin);
        max_pool_row<true>(shape, p, image, keys - begin, y + line * y_row, mask + line * y_row,
                           taps, value_of);
      } else {
        max_pool_row<false>(shape, p, image, nullptr, y + line * y_row, mask + line * y_row, taps,
                            value_of);
      }
      if (!activation.is_plain()) activation.apply_in_place(y, line * y_row, y_row);
    }
  };
  if (!statistics.mean) return pool([](Lanes, Index) { return [](Vec value) { return value; }; });
  Real* const scales = scratch.take<Real>(channels);
  for_lanes(channels,
            [&](Lanes lanes, Index c) { lanes.store(scales + c, statistics.scale(lanes, c)); });
  pool([=](Lanes lanes, Index c) {
    return [mean = lanes.load(statistics.mean + c), scale = lanes.load(scales + c),
            beta = lanes.load(statistics.beta + c)](Vec value) {
      return rounded(batch_norm(value, mean, scale, beta));
    };
  });
}

// Calls add_to_window(image of dx, p, q, element of dy) for each output, to add to the pixels of
// its window. That takes far fewer divisions than gathering does. Windows may overlap, so threads
// take whole images.
template <class AddToWindow>
PYCNN_INLINE void for_each_output(Share share, const PoolShape& shape, const Window& window,
                                  Stored* dx, AddToWindow add_to_window) {
  const Axis& rows = window.rows;
  const Index line = window.cols.size * shape.channels;
  // After the outputs of row p, the rows before these have been begun and have been finished.
  const auto begun = [&](int p) {
    return p + 1 < rows.out ? std::min(rows.size, rows.start(p) + rows.span()) : rows.size;
  };
  const auto finished = [&](int p) {
    return p < 0 ? 0 : p + 1 < rows.out ? std::clamp(rows.start(p + 1), 0, begun(p)) : rows.size;
  };
  // 16-bit rows are summed apart until they are finished, so that they are rounded once.
  Index open_rows = 0;
  for (int p = 0; kNarrow && p < rows.out; ++p)
    open_rows = std::max<Index>(open_rows, begun(p) - finished(p - 1));
  Scratch scratch;
  Real* const open = scratch.take<Real>(open_rows * line);

  for (const Index n : share.of(shape.images)) {
    Stored* const result = dx + n * shape.x_size();
    Index at = n * shape.y_size();
    Index cleared = 0;  // rows are zeroed just ahead of the windows, while that is cheap
    for (int p = 0; p < rows.out; ++p) {
      const Index first = finished(p - 1) * line, done = finished(p) * line - first;
      Real* const image = kNarrow ? open - first : reinterpret_cast<Real*>(result);
      std::fill(image + cleared, image + begun(p) * line, Real(0));
      cleared = begun(p) * line;
      for (int q = 0; q < window.cols.out; ++q, at += shape.channels)
        add_to_window(image, p, q, at);
      if (!kNarrow || !done) continue;
      for_lanes(done, [&](Lanes lanes, Index i) {
        lanes.store(result + first + i, lanes.load(open + i));
      });
      std::copy(open + done, image + cleared, open);
    }
  }
}

// Each pixel of dx lists the windows that cover it, and takes from those whose argmax it is.
//   Requires  windows that slide, without dilation.
PYCNN_FLATTEN void max_pool_grad_gather(Share share, const Stored* dy, const uint8_t* mask,
                                        Stored* dx, const PoolShape shape) {
  const Axis rows = shape.window.rows, cols = shape.window.cols;
  const Index channels = shape.channels;
  Scratch scratch;
  Tap* const taps = scratch.take<Tap>(shape.window.taps());
  auto* const readers = scratch.take<std::pair<int, int>>(cols.size);
  for (int w = 0; w < cols.size; ++w) readers[w] = {cols.first_reader(w), cols.last_reader(w)};
  for (const Index line : share.of(shape.images * rows.size)) {
    const int h = line % rows.size, top = rows.first_reader(h), bottom = rows.last_reader(h);
    const Index image = line / rows.size * shape.y_size(), below = cols.out * channels;
    Stored* to = dx + line * cols.size * channels;
    for (int w = 0; w < cols.size; ++w, to += channels) {
      Tap* end = taps;
      for (int p = top; p <= bottom; ++p) {
        for (int q = readers[w].first; q <= readers[w].second; ++q)
          *end++ = {image + p * below + q * channels,
                    Real(rows.tap(p, h) * cols.taps + cols.tap(q, w))};
      }
      for_lanes(channels, [&](Lanes lanes, Index c) {
        Vec sum(0);
        for (const Tap* tap = taps; tap < end; ++tap) {
          const Index at = tap->offset + c;
          sum += select(lanes.load(mask + at) == Vec(tap->number), lanes.load(dy + at), Vec(0));
        }
        lanes.store(to + c, sum);
      });
    }
  }
}

// Each gradient has one place to go. With few channels or many taps, sending it there is quicker.
template <class Mask>
PYCNN_FLATTEN void max_pool_grad(Share share, const Stored* dy, const Mask* mask, Stored* dx,
                                 const PoolShape shape) {
  const Window window = shape.window;
  const Index channels = shape.channels, corner = pool_index(window, 0, 0, 0);
  Scratch scratch;
  Index* const offsets = scratch.take<Index>(window.taps());
  for (int tap = 0; tap < window.taps(); ++tap)
    offsets[tap] = (pool_index(window, 0, 0, tap) - corner) * channels;
  for_each_output(share, shape, window, dx, [&](Real* image, int p, int q, Index at) {
    const Index first = pool_index(window, p, q, 0) * channels;
    for (Index c = 0; c < channels; ++c)
      image[first + offsets[mask[at + c]] + c] += Real(dy[at + c]);
  });
}

// The gradient of the 2x2 stride-2 pool, where each pixel has just one window to look at.
void unpool(Share share, Images dy, Stored* dx) {
  for (const Index line : share.of(dy.count * dy.height))
    dy.copy_row(line / dy.height, line % dy.height, 0, dy.width, dx + line * dy.width * dy.channels,
                dy.channels);
}

template <class Mask>
void pool_indices(Share share, const Mask* mask, Index* indices, const PoolShape shape) {
  const Window& window = shape.window;
  for_each_pixel(share, shape, [&](Lanes lanes, Index, int p, int q, Index, Index at) {
    for (Index i = at; i < at + lanes.count; ++i) indices[i] = pool_index(window, p, q, mask[i]);
  });
}

PYCNN_FLATTEN void avg_pool(Share share, const Stored* x, Stored* y, const PoolShape shape,
                            int divisor) {
  specialised(shape.window, [&](const Window window) {
    for_each_pixel(
        share, shape,
        [&](Lanes lanes, Index n, int p, int q, Index c, Index at) {
          lanes.store(y + at, avg_pool_at(lanes, window, shape.channels, divisor,
                                          x + n * shape.x_size() + c, p, q));
        },
        x);
  });
}

PYCNN_FLATTEN void avg_pool_grad(Share share, const Stored* dy, Stored* dx, const PoolShape shape,
                                 int divisor) {
  specialised(shape.window, [&](const Window window) {
    for_each_output(share, shape, window, dx, [&](Real* image, int p, int q, Index at) {
      const Vec count(pool_divisor(window, divisor, p, q));
      for_lanes(shape.channels, [&](Lanes lanes, Index c) {
        const Vec part = lanes.load(dy + at + c) / count;
        for_each_tap(window, p, q, [&](int, Index pixel) {
          Real* const to = image + pixel * shape.channels + c;
          lanes.store(to, lanes.load(to) + part);
        });
      });
    });
  });
}

#define WITH_EACH_MASK(name) \
  KERNEL_AS(#name "_uint8", name<uint8_t>), KERNEL_AS(#name "_int32", name<int32_t>)

EXPORT_KERNELS(WITH_EACH_MASK(max_pool), WITH_EACH_MASK(max_pool_grad),
               WITH_EACH_MASK(pool_indices), KERNEL(max_pool_grad_gather), KERNEL(unpool),
               KERNEL(avg_pool), KERNEL(avg_pool_grad));

}  // namespace
}  // namespace VARIANT

// The Map problem. An expression sees only blocks with contiguous rows of Reals: whatever is
// strided, broadcast along a row or of another type passes through a small buffer.
#include "expression.h"
#include "stored.h"

namespace VARIANT {
namespace {

struct MapOperand {
  const void* address;  // null for a constant
  Index type;
  std::conditional_t<std::is_integral_v<Real>, Index, double> constant;

  void* data() const { return const_cast<void*>(address); }  // only the results are written
};

// Several buffers of this size share the first-level cache with the temporaries.
constexpr Index kStagedBlock = 512, kBlocksAhead = 4;

// Where a block lies in a view.
struct Block {
  Index offset, rows, row_stride, columns, column_stride;
  Index ahead;  // to where a later block lies

  // Calls visit(element of the view, element of a dense buffer).
  template <class Visit>
  PYCNN_INLINE void for_each(Visit visit) const {
    const auto loop = [&](auto step) {
      for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < columns; ++j)
          visit(offset + i * row_stride + j * step, i * columns + j);
      }
    };
    // With a constant step, the compiler vectorises the loop.
    column_stride <= 1 ? dispatch<2>(column_stride, loop) : loop(column_stride);
  }
};

// Of the types, only this one converts much faster by whole vectors than by the compiler's loop.
template <class T>
constexpr bool kByVectors = std::is_same_v<T, BFloat16> && kSingle && kLanes == 16;

// Memory is idle while a block is evaluated, unless it has been asked for a later one.
template <class T, class Visit>
PYCNN_INLINE void for_each_vector(const Block block, T* data, Real* buffer, Visit visit) {
  data += block.offset;
  for (Index i = 0; i < block.rows; ++i, data += block.row_stride, buffer += block.columns) {
    for_lanes(block.columns, [&](Lanes lanes, Index j) {
      prefetch(data + j + block.ahead);
      visit(lanes, data + j, buffer + j);
    });
  }
}

template <class T>
PYCNN_FLATTEN void read_block(void* view, const Block& block, Real* buffer) {
  const T* const data = static_cast<const T*>(view);
  if constexpr (kByVectors<T>) {
    if (block.column_stride == 1)
      return for_each_vector(block, data, buffer, [](Lanes lanes, const T* from, Real* to) {
        lanes.store(to, lanes.load(from));
      });
  }
  Block(block).for_each([=](Index from, Index to) { buffer[to] = Real(data[from]); });
}

template <class T>
PYCNN_FLATTEN void write_block(void* view, const Block& block, Real* buffer) {
  T* const data = static_cast<T*>(view);
  if constexpr (kByVectors<T>) {
    if (block.column_stride == 1)
      return for_each_vector(block, data, buffer, [](Lanes lanes, T* to, const Real* from) {
        lanes.store(to, lanes.load(from));
      });
  }
  Block(block).for_each([=](Index to, Index from) { data[to] = T(buffer[from]); });
}

bool holds_reals(const MapOperand& view) {
  bool same = false;
  as_stored(view.type, view.data(),
            [&]<class Stored>(Stored*) { same = std::is_same_v<Stored, Real>; });
  return same;
}

// The results come first among the views. `shape` has at least two dimensions, and `strides` has
// one for each view in each of them.
void map(Share share, const Instruction* code, bool has_temporaries, Index results,
         std::span<const MapOperand> views, std::span<const Index> shape,
         std::span<const Index> strides, const Index* fault) {
  if (fault && *fault) return;
  const Index count = views.size(), outer = shape.size() - 2;
  const Index height = shape[outer], width = shape[outer + 1];
  const Index *const down = &strides[outer * count], *const along = down + count;
  Scratch scratch;
  Real* const temporaries = has_temporaries ? take_temporaries(scratch) : nullptr;
  Rows slots[kSlots];
  const auto slot = [&](Index v) -> Rows& {
    return slots[v < results ? v : v - results + kFirstInput];
  };
  Vec constants[kFirstTemporary];
  Real* staged[kFirstTemporary] = {};
  decltype(&read_block<Real>) moves[kFirstTemporary];
  bool all_staged = true;
  Index limit = has_temporaries ? kBlock : 8 * kBlock;  // without buffers, a block can be larger
  for (Index v = 0; v < count; ++v) {
    constants[v] = Vec(views[v].constant);
    slot(v) = {reinterpret_cast<Real*>(constants + v), 0, 0};
    if (!views[v].data()) continue;
    if (along[v] == 1 && holds_reals(views[v])) {
      all_staged = false;
      continue;
    }
    staged[v] = scratch.take<Real>((limit = kStagedBlock) + kLanes);
    as_stored(views[v].type, nullptr,
              [&]<class T>(T*) { moves[v] = v < results ? write_block<T> : read_block<T>; });
  }
  const Index columns = std::min(limit, width), rows = limit / columns;
  const Index blocks_along = ceil_div(width, columns), blocks_down = ceil_div(height, rows);
  Index total = blocks_down * blocks_along;
  for (const Index size : shape.first(outer)) total *= size;

  Index origins[kFirstTemporary], plane = -1;
  Index number = share.begin(total);
  Index j = number % blocks_along * columns, i = number / blocks_along % blocks_down * rows;
  for (const Index end = share.end(total); number < end; ++number) {
    if (plane < 0 || i + j == 0) {
      Index rest = plane = number / blocks_along / blocks_down;
      std::fill_n(origins, count, 0);
      for (Index dim = outer - 1; dim >= 0; rest /= shape[dim--])
        for (Index v = 0; v < count; ++v)
          origins[v] += rest % shape[dim] * strides[dim * count + v];
    }
    const Index tall = std::min(rows, height - i), wide = std::min(columns, width - j);
    const auto block = [&](Index v) {
      return Block{origins[v] + i * down[v] + j * along[v],
                   tall,
                   down[v],
                   wide,
                   along[v],
                   kBlocksAhead * (blocks_along > 1 ? columns : rows * down[v])};
    };
    for (Index v = 0; v < count; ++v) {
      if (!views[v].data()) continue;
      slot(v) = staged[v] ? Rows{staged[v], wide}
                          : Rows{static_cast<Real*>(views[v].data()) + block(v).offset, down[v]};
      if (v >= results && staged[v]) moves[v](views[v].data(), block(v), staged[v]);
    }
    // Rows that lie end to end are one long row.
    evaluate(code, slots, all_staged ? 1 : tall, all_staged ? tall * wide : wide, temporaries);
    for (Index v = 0; v < results; ++v) {
      if (staged[v]) moves[v](views[v].data(), block(v), staged[v]);
    }
    if ((j += columns) >= width) j = 0, i = i + rows < height ? i + rows : 0;
  }
}

EXPORT_KERNELS(KERNEL(map));

}  // namespace
}  // namespace VARIANT

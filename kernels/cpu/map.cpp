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

// Where a block lies in a view.
struct Block {
  Index offset, rows, row_stride, columns, column_stride;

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

template <class Visit>
PYCNN_INLINE void for_each_vector(const Block& block, Visit visit) {
  for (Index i = 0; i < block.rows; ++i) {
    for_lanes(block.columns, [&](Lanes lanes, Index j) {
      visit(lanes, block.offset + i * block.row_stride + j, i * block.columns + j);
    });
  }
}

void read_block(const MapOperand& view, const Block block, Real* buffer) {
  as_stored(view.type, view.data(), [&]<class T>(T* data) {
    if constexpr (kByVectors<T>) {
      if (block.column_stride == 1)
        return for_each_vector(block, [&](Lanes lanes, Index from, Index to) {
          lanes.store(buffer + to, lanes.load(data + from));
        });
    }
    block.for_each([&](Index from, Index to) { buffer[to] = Real(data[from]); });
  });
}

void write_block(const MapOperand& view, const Block block, const Real* buffer) {
  as_stored(view.type, view.data(), [&]<class T>(T* data) {
    if constexpr (kByVectors<T>) {
      if (block.column_stride == 1)
        return for_each_vector(block, [&](Lanes lanes, Index to, Index from) {
          lanes.store(data + to, lanes.load(buffer + from));
        });
    }
    block.for_each([&](Index to, Index from) { data[to] = T(buffer[from]); });
  });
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
  Index limit = has_temporaries ? kBlock : 8 * kBlock;  // without buffers, a block can be larger
  for (Index v = 0; v < count; ++v) {
    constants[v] = Vec(views[v].constant);
    slot(v) = {reinterpret_cast<Real*>(constants + v), 0, 0};
    if (views[v].data() && (along[v] != 1 || !holds_reals(views[v])))
      staged[v] = scratch.take<Real>(limit = kBlock);
  }
  const Index columns = std::min(limit, width), rows = limit / columns;
  const Index blocks_along = ceil_div(width, columns), blocks_down = ceil_div(height, rows);
  Index total = blocks_down * blocks_along;
  for (const Index size : shape.first(outer)) total *= size;

  for (const Index number : share.of(total)) {
    const Index j = number % blocks_along * columns, i = number / blocks_along % blocks_down * rows;
    Block blocks[kFirstTemporary];
    for (Index v = 0; v < count; ++v) {
      if (!views[v].data()) continue;
      Block& block = blocks[v] = {i * down[v] + j * along[v], std::min(rows, height - i), down[v],
                                  std::min(columns, width - j), along[v]};
      Index rest = number / blocks_along / blocks_down;
      for (Index dim = outer - 1; dim >= 0; rest /= shape[dim--])
        block.offset += rest % shape[dim] * strides[dim * count + v];
      slot(v) = staged[v] ? Rows{staged[v], block.columns, -1}
                          : Rows{static_cast<Real*>(views[v].data()) + block.offset, down[v], -1};
      if (v >= results && staged[v]) read_block(views[v], block, staged[v]);
    }
    evaluate(code, slots, blocks[0].rows, blocks[0].columns, temporaries);
    for (Index v = 0; v < results; ++v) {
      if (staged[v]) write_block(views[v], blocks[v], staged[v]);
    }
  }
}

EXPORT_KERNELS(KERNEL(map));

}  // namespace
}  // namespace VARIANT

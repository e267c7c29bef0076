// Elementwise ops on strided views. An op sees only blocks with contiguous rows of Reals: whatever
// is strided, broadcast along a row or of another type passes through a small buffer.
#include "maths.h"
#include "stored.h"

#include "../common/elementwise.h"

namespace VARIANT {
namespace {

constexpr Index kBlock = 1024;
constexpr int kMaxViews = 4;

struct MapOperand {
  const void* address;  // null for a constant
  Index type;
  double constant;
  Index whole_constant;  // the same, as a double cannot hold every integer

  void* data() const { return const_cast<void*>(address); }  // only the result is written
};

// The result's stride comes first, then the arguments'.
struct Dimension {
  Index size, strides[kMaxViews];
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

struct Rows {
  Real* first;
  Index stride;
};

void read_block(const MapOperand& view, const Block block, Real* buffer) {
  as_stored(view.type, view.data(), [&](auto* data) {
    block.for_each([&](Index from, Index to) { buffer[to] = Real(data[from]); });
  });
}

void write_block(const MapOperand& view, const Block block, const Real* buffer) {
  as_stored(view.type, view.data(), [&]<class Stored>(Stored* data) {
    block.for_each([&](Index to, Index from) { data[to] = Stored(buffer[from]); });
  });
}

bool holds_reals(const MapOperand& view) {
  bool same = false;
  as_stored(view.type, view.data(),
            [&]<class Stored>(Stored*) { same = std::is_same_v<Stored, Real>; });
  return same;
}

// The result comes first among the operands.
using BlockOp = void (*)(const Rows* operands, Index rows, Index columns);

// `shape` has at least two dimensions.
void map_blocks(Share share, BlockOp apply, std::span<const MapOperand> views,
                std::span<const Dimension> shape) {
  const Dimension down = shape.end()[-2], along = shape.back();
  alignas(64) Real buffers[kMaxViews][kBlock];
  bool staged[kMaxViews] = {};
  Index limit = 8 * kBlock;  // a block that needs no buffer can be larger
  for (size_t v = 0; v < views.size(); ++v) {
    staged[v] = !views[v].data() || along.strides[v] != 1 || !holds_reals(views[v]);
    if (staged[v]) limit = kBlock;
    const Real constant =
        std::is_integral_v<Real> ? Real(views[v].whole_constant) : Real(views[v].constant);
    if (!views[v].data()) std::fill_n(buffers[v], std::min(kBlock, along.size), constant);
  }
  const Index columns = std::min(limit, along.size), rows = limit / columns;
  const Index blocks_along = ceil_div(along.size, columns), blocks_down = ceil_div(down.size, rows);
  const auto outer = shape.first(shape.size() - 2);
  Index count = blocks_down * blocks_along;
  for (const Dimension& dimension : outer) count *= dimension.size;

  for (const Index number : share.of(count)) {
    const Index j = number % blocks_along * columns, i = number / blocks_along % blocks_down * rows;
    Block blocks[kMaxViews];
    Rows operands[kMaxViews];
    for (size_t v = 0; v < views.size(); ++v) {
      Block& block =
          blocks[v] = {i * down.strides[v] + j * along.strides[v], std::min(rows, down.size - i),
                       down.strides[v], std::min(columns, along.size - j), along.strides[v]};
      Index rest = number / blocks_along / blocks_down;
      for (auto dimension = outer.rbegin(); dimension != outer.rend(); rest /= dimension++->size)
        block.offset += rest % dimension->size * dimension->strides[v];
      operands[v] =
          staged[v] ? Rows{buffers[v], views[v].data() ? block.columns : 0}
                    : Rows{static_cast<Real*>(views[v].data()) + block.offset, block.row_stride};
      if (v > 0 && staged[v] && views[v].data()) read_block(views[v], block, buffers[v]);
    }
    apply(operands, blocks[0].rows, blocks[0].columns);
    if (staged[0]) write_block(views[0], blocks[0], buffers[0]);
  }
}

template <class... Vecs>
constexpr int arity(Vec (*)(Vecs...)) {
  return sizeof...(Vecs);
}

template <auto op>
PYCNN_FLATTEN void apply_to_block(const Rows* operands, Index rows, Index columns) {
  [&]<int... v>(std::integer_sequence<int, v...>) {
    const Rows y = operands[0], x[] = {operands[v + 1]...};
    for (Index i = 0; i < rows; ++i) {
      for_lanes(columns, [&](Lanes lanes, Index j) {
        lanes.store(y.first + i * y.stride + j,
                    op(lanes.load(x[v].first + i * x[v].stride + j)...));
      });
    }
  }(std::make_integer_sequence<int, arity(op)>{});
}

template <auto op>
void map(Share share, std::span<const MapOperand> views, std::span<const Dimension> shape,
         const Index* fault) {
  if (!fault || !*fault) map_blocks(share, apply_to_block<op>, views, shape);
}

#define OP(name) KERNEL_AS("map_" #name, map<op::name<Vec>>)
#define MATHS(name) KERNEL_AS("map_" #name, map<name>)

EXPORT_KERNELS(OP(copy), OP(neg), OP(abs), OP(sign), OP(add), OP(sub), OP(mul), OP(div), OP(muladd),
               OP(eq), OP(ne), OP(lt), OP(le), OP(where), OP(maximum), OP(minimum), OP(relu),
               OP(relu_grad), OP(relu6), OP(relu6_grad), OP(leaky_relu), OP(leaky_relu_grad),
               OP(sigmoid), OP(sigmoid_grad), OP(tanh_grad), OP(gelu), OP(gelu_grad), OP(gelu_tanh),
               OP(gelu_tanh_grad), OP(bce), OP(bce_grad), MATHS(exp), MATHS(log), MATHS(sqrt),
               MATHS(tanh), MATHS(pow));

}  // namespace
}  // namespace VARIANT

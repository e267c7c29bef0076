// Elementwise ops on strided views. An op sees only runs of contiguous Reals: whatever is strided,
// broadcast or of another type passes through a small buffer.
#include "maths.h"
#include "stored.h"

#include "../common/elementwise.h"

namespace VARIANT {
namespace {

constexpr Index kRun = 1024;
constexpr int kMostViews = 4;

struct View {
  void* data;  // null for a constant
  Index type;
  double constant;
  Index whole_constant;  // the same, as a double cannot hold every integer
};

// The result's stride comes first, then the arguments'.
struct Dimension {
  Index size, strides[kMostViews];
};

// Returns a run of the view as Reals: in place if it can, else in `buffer`.
const Real* read_run(const View& view, Index offset, Index stride, Index count, Real* buffer) {
  const Real* run = buffer;
  as_stored(view.type, view.data, [&]<class Stored>(Stored* data) {
    if (std::is_same_v<Stored, Real> && stride == 1)
      run = reinterpret_cast<const Real*>(data) + offset;
    else if (stride == 0)
      std::fill_n(buffer, count, Real(data[offset]));
    else if (stride == 1)
      std::transform(data + offset, data + offset + count, buffer,
                     [](Stored x) { return Real(x); });
    else
      for (Index i = 0; i < count; ++i) buffer[i] = Real(data[offset + i * stride]);
  });
  return run;
}

void write_run(const View& view, Index offset, Index stride, Index count, const Real* run) {
  as_stored(view.type, view.data, [&]<class Stored>(Stored* data) {
    for (Index i = 0; i < count; ++i) data[offset + i * stride] = Stored(run[i]);
  });
}

bool holds_reals(const View& view) {
  bool same = false;
  as_stored(view.type, view.data,
            [&]<class Stored>(Stored*) { same = std::is_same_v<Stored, Real>; });
  return same;
}

using RunOp = void (*)(Real* y, const Real* const* args, Index count);

void map_runs(Share share, RunOp apply, std::span<const View> views,
              std::span<const Dimension> shape) {
  const Dimension inner = shape.back();
  const auto outer = shape.first(shape.size() - 1);
  const Index runs_per_row = ceil_div(inner.size, kRun);
  Index runs = runs_per_row;
  for (const Dimension& dimension : outer) runs *= dimension.size;

  alignas(64) Real buffers[kMostViews][kRun];
  const Real* args[kMostViews];
  for (size_t v = 1; v < views.size(); ++v) {
    const Real constant =
        std::is_integral_v<Real> ? Real(views[v].whole_constant) : Real(views[v].constant);
    if (!views[v].data) std::fill_n(buffers[v], std::min(kRun, inner.size), constant);
    args[v] = buffers[v];
  }
  const bool in_place = inner.strides[0] == 1 && holds_reals(views[0]);

  for (const Index run : share.of(runs)) {
    const Index first = run % runs_per_row * kRun, count = std::min(kRun, inner.size - first);
    Index offsets[kMostViews], row = run / runs_per_row;
    for (int v = 0; v < kMostViews; ++v) offsets[v] = first * inner.strides[v];
    for (auto dimension = outer.rbegin(); dimension != outer.rend(); ++dimension) {
      for (int v = 0; v < kMostViews; ++v)
        offsets[v] += row % dimension->size * dimension->strides[v];
      row /= dimension->size;
    }
    for (size_t v = 1; v < views.size(); ++v) {
      if (views[v].data)
        args[v] = read_run(views[v], offsets[v], inner.strides[v], count, buffers[v]);
    }
    apply(in_place ? static_cast<Real*>(views[0].data) + offsets[0] : buffers[0], args + 1, count);
    if (!in_place) write_run(views[0], offsets[0], inner.strides[0], count, buffers[0]);
  }
}

template <class... Vecs>
constexpr int arity(Vec (*)(Vecs...)) {
  return sizeof...(Vecs);
}

template <auto op>
PYCNN_FLATTEN void apply_to_run(Real* y, const Real* const* args, Index count) {
  [&]<int... v>(std::integer_sequence<int, v...>) {
    const Real* const from[] = {args[v]...};
    for_lanes(count,
              [&](Lanes lanes, Index i) { lanes.store(y + i, op(lanes.load(from[v] + i)...)); });
  }(std::make_integer_sequence<int, arity(op)>{});
}

template <auto op>
void map(Share share, std::span<const View> views, std::span<const Dimension> shape) {
  map_runs(share, apply_to_run<op>, views, shape);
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

#include "expression.h"

#include "stored.h"

namespace VARIANT {
namespace {

PYCNN_INLINE Vec round_float16(Vec x) {
  return lanewise([](Real lane) { return float(Float16(lane)); }, x);
}

PYCNN_INLINE Vec round_bfloat16(Vec x) {
  if constexpr (!kSingle) return lanewise([](Real lane) { return float(BFloat16(lane)); }, x);
  using Unsigned = uint32_t __attribute__((vector_size(kVectorBytes)));
  const Unsigned wide = Unsigned(x.lanes);
  return select(x == x, Native((wide + 0x7fff + (wide >> 16 & 1)) & 0xffff0000), x);
}

template <class... Vecs>
constexpr int arity(Vec (*)(Vecs...)) {
  return sizeof...(Vecs);
}

template <auto op>
PYCNN_FLATTEN void apply(const Instruction& step, const Rows* slots, Index rows, Index columns) {
  [&]<int... v>(std::integer_sequence<int, v...>) {
    const Rows y = slots[step.result], x[] = {slots[step.args[v]]...};
    const auto one = [&](Lanes lanes, Index i, Index j) {
      lanes.store(y.first + i * y.stride + j,
                  op(lanes.load(x[v].first + i * x[v].stride + (j & x[v].mask))...));
    };
    const Index whole = columns / kLanes * kLanes;
    for (Index i = 0; whole && i < rows; ++i) {
      for (Index j = 0; j < whole; j += kLanes) one(Lanes(kLanes), i, j);
    }
    for (Index i = 0; whole < columns && i < rows; ++i) one(Lanes(columns - whole), i, whole);
  }(std::make_integer_sequence<int, arity(op)>{});
}

constexpr int kEnd = -1, kNumber = -2;

// In the order of ARITY in pycnn/problems/expression.py.
// clang-format off
#define OP(name) apply<op::name<Vec>>
constexpr decltype(&OP(copy)) kOps[] = {
    OP(copy), OP(neg), OP(abs), OP(sign), apply<floor>, apply<rint>, apply<round_float16>,
    apply<round_bfloat16>, apply<exp>, apply<expm1>, apply<log>, apply<log1p>, apply<sqrt>,
    apply<sin>, apply<cos>, apply<erf>, OP(relu), OP(relu6), apply<tanh>, OP(sigmoid), OP(silu),
    OP(gelu), OP(gelu_tanh), OP(hardsigmoid), OP(hardswish),
    OP(add), OP(sub), OP(mul), OP(div), apply<fmod>, apply<pow>, OP(maximum), OP(minimum), OP(eq),
    OP(ne), OP(lt), OP(le), OP(leaky_relu), OP(bce), OP(relu_grad), OP(relu6_grad), OP(tanh_grad),
    OP(sigmoid_grad), OP(silu_grad), OP(gelu_grad), OP(gelu_tanh_grad), OP(hardsigmoid_grad),
    OP(hardswish_grad),
    OP(muladd), OP(where), OP(leaky_relu_grad), OP(bce_grad)};
// clang-format on

}  // namespace

void evaluate(const Instruction* code, Rows (&slots)[kSlots], Index rows, Index columns,
              Real* temporaries) {
  for (; code->op != kEnd; ++code) {
    Rows& result = slots[code->result];
    if (code->result >= kFirstTemporary)
      result = {temporaries + (code->result - kFirstTemporary) * kTemporarySize, columns};
    if (code->op == kNumber) {
      store(result.first, Vec(code->number));
      result.stride = result.mask = 0;
    } else {
      kOps[code->op](*code, slots, rows, columns);
    }
  }
}

void evaluate_in_place(const Instruction* code, Real* values, Index count) {
  Rows slots[kSlots];
  Scratch scratch;
  Real* const temporaries = take_temporaries(scratch);
  for (Index first = 0; first < count; first += kBlock) {
    slots[0] = slots[kFirstInput] = {values + first, 0};
    evaluate(code, slots, 1, std::min(kBlock, count - first), temporaries);
  }
}

}  // namespace VARIANT

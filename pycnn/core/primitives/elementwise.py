"""Elementwise primitives: one row of the table for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pycnn.core.context import context
from pycnn.core.mapping import compute, result_type
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.dtypes import DType, bool_, int32
from pycnn.problems.expression import ARITY, COMPARISONS, parse

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

# Where a gradient finds a value that it needs: among the arguments, or in the result.
A, B, C, Y = 0, 1, 2, -1

_BY_KERNEL: dict[str, Op] = {}


class Partial(NamedTuple):
    """The gradient of one argument: `function(dy, *needed values)`."""

    function: Callable[..., Tensor]
    needs: tuple[int, ...]


def d(function: Callable[..., Tensor], *needs: int) -> Partial:
    return Partial(function, needs)


def formula(text: str) -> Callable[..., Tensor]:
    """An expression as one Map; or, while gradients are being recorded, op by op."""

    def apply(op: str, *args: Any) -> Any:
        if all(isinstance(arg, int | float) for arg in args):
            raise TypeError(f"In {text!r}, {op} has no tensor among its arguments.")
        result = _BY_KERNEL[op](*args)
        return result.to(result_type(*args)) if op in COMPARISONS else result

    def function(*args: Any) -> Any:
        if context.grad_enabled:
            return parse(text).evaluate(apply, args, float)[0]
        return compute(text, *args)

    return function


class Op(Primitive):
    """An elementwise op, whose `kernel` is an expression.

    `form` is the name of an ONNX op, or a function that writes it. An expression of several ops
    needs none.
    """

    def __init__(self, name: str, form: Any, *partials: Partial | None, kernel: str = "") -> None:
        self.name, self.form, self.partials, self.kernel = name, form, partials, kernel or name
        _BY_KERNEL.setdefault(self.kernel, self)

    def forward(self, *args: Any, out: Tensor | None = None) -> Outputs:
        return (compute(self.kernel, *args, out=out),)

    def needs(self, wanted: Wanted) -> list[int]:
        places: list[int] = []
        for at, partial in enumerate(self.partials):
            if partial and wanted[at]:
                places += partial.needs
        return places

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        if not (places := self.needs(wanted)):
            return ()
        values = (*inputs, outputs[0])
        saved: list[Any] = [None] * len(values)
        for place in places:
            saved[place] = values[place]
        return saved

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [
            partial.function(dy, *map(saved.__getitem__, partial.needs))
            if partial and want
            else None
            for partial, want in zip(self.partials, wanted, strict=True)
        ]

    def onnx(self, graph: Graph, *args: Any) -> Any:
        if self.kernel not in ARITY and self.form is None:
            return _spelt_out(graph, self.kernel, args)
        if self.form is None:
            return super().onnx(graph)
        first = int(self is where)
        if graph.dtype == bool_:  # ONNX compares and chooses only among numbers
            common = result_type(*args[first:])
            graph.dtype = int32 if common == bool_ else common
        args = (*args[:first], *(graph.cast(arg, graph.dtype) for arg in args[first:]))
        form = self.form
        return graph.emit(form, *args) if isinstance(form, str) else form(graph, *args)


def _spelt_out(graph: Graph, text: str, args: Sequence[Any]) -> Any:
    def apply(op: str, *values: Any) -> Any:
        return graph.cast(_BY_KERNEL[op].onnx(graph, *values), graph.dtype)

    return parse(text).evaluate(apply, args, float)[0]


class Overwrite(Op):
    """`copy_` and `fill_`: of two arguments, the second."""

    def forward(self, *args: Any, out: Tensor | None = None) -> Outputs:
        return (compute("copy", args[1], out=out),)

    def onnx(self, graph: Graph, *args: Any) -> Any:
        return graph.emit("Expand", graph.cast(args[1], graph.dtype), graph.emit("Shape", args[0]))


class Cast(Primitive):
    name = "cast"

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def forward(self, *inputs: Tensor) -> Outputs:
        return (compute("copy", *inputs, dtype=self.dtype),)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [dy]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.cast(inputs[0], self.dtype)


def _of_base(dy: Tensor, a: Tensor, b: Any) -> Tensor:
    if isinstance(b, int | float):
        return dy * b * pow(a, b - 1) if b else _zeros(dy)
    return where(b == 0, 0.0, dy * b * pow(a, b - 1))


def _of_exponent(dy: Tensor, a: Any, b: Tensor, y: Tensor) -> Tensor:
    if isinstance(a, int | float):
        log_a = math.log(a) if a > 0 else math.nan if a else -math.inf
        return dy * y * log_a if a else where(b >= 0, 0.0, dy * y * log_a)
    return where((a == 0) & (b >= 0), 0.0, dy * y * log(a))


def _of_winner(dy: Tensor, low: Any, high: Any) -> Tensor:
    """dy unless `high` is below `low`; a tie gives each side half."""
    return where(lt(high, low), 0.0, where(eq(low, high), dy * 0.5, dy))


def _zeros(dy: Tensor) -> Tensor:
    return compute("where", False, dy, 0.0)


def _gelu_curvature(x: Tensor) -> Tensor:
    return exp(x * x * -0.5) * (2 - x * x) / math.sqrt(math.tau)


def _gelu_tanh_curvature(x: Tensor) -> Tensor:
    """Of x * sigmoid(u), where u = x * (linear + cubic * x^2)."""
    linear = math.sqrt(8 / math.pi)
    cubic = linear * 0.044715
    s, du = sigmoid(x * (linear + cubic * x * x)), linear + 3 * cubic * x * x
    return s * (1 - s) * (2 * du + x * ((1 - 2 * s) * du * du + 6 * cubic * x))


def _where_form(g: Graph, test: Any, a: Any, b: Any) -> Any:
    return g.emit("Where", g.cast(test, bool_), a, b)


def _leaky_relu_form(g: Graph, x: Any, slope: Any) -> Any:
    return g.emit("LeakyRelu", x, alpha=float(slope))


SAME, NEGATED, ZEROS = d(lambda dy: dy), d(lambda dy: -dy), d(_zeros)

# The name, the ONNX form, and the gradient of each argument.
copy: Op = Op("copy", "Identity", SAME)
overwrite: Op = Overwrite("overwrite", None, ZEROS, SAME)
neg: Op = Op("neg", "Neg", NEGATED)
abs: Op = Op("abs", "Abs", d(lambda dy, a: dy * sign(a), A))
sign: Op = Op("sign", "Sign", ZEROS)
exp: Op = Op("exp", "Exp", d(lambda dy, y: dy * y, Y))
expm1: Op = Op(
    "expm1", lambda g, a: g.emit("Sub", g.emit("Exp", a), 1), d(formula("x0 * (x1 + 1)"), Y)
)
log1p: Op = Op(
    "log1p", lambda g, a: g.emit("Log", g.emit("Add", a, 1)), d(formula("x0 / (x1 + 1)"), A)
)
sin: Op = Op("sin", "Sin", d(formula("x0 * cos(x1)"), A))
cos: Op = Op("cos", "Cos", d(formula("x0 * -sin(x1)"), A))
erf: Op = Op("erf", "Erf", d(formula(f"x0 * exp(-x1 * x1) * {2 / math.sqrt(math.pi)}"), A))
floor: Op = Op("floor", "Floor", ZEROS)
round: Op = Op("round", "Round", ZEROS, kernel="rint")
log: Op = Op("log", "Log", d(lambda dy, a: dy / a, A))
sqrt: Op = Op("sqrt", "Sqrt", d(lambda dy, y: dy / (y * 2), Y))
add: Op = Op("add", "Add", SAME, SAME)
sub: Op = Op("sub", "Sub", SAME, NEGATED)
mul: Op = Op("mul", "Mul", d(lambda dy, b: dy * b, B), d(lambda dy, a: dy * a, A))
div: Op = Op("div", "Div", d(lambda dy, b: dy / b, B), d(lambda dy, a, b: -dy * (a / b / b), A, B))
fmod: Op = Op(
    "fmod",
    lambda g, a, b: g.emit("Mod", a, b, fmod=1),
    SAME,
    d(lambda dy, a, b: -dy * sign(a / b) * floor(abs(a / b)), A, B),
)
muladd: Op = Op(
    "muladd", lambda g, a, b, c: g.emit("Add", g.emit("Mul", a, b), c), *mul.partials, SAME
)
pow: Op = Op("pow", "Pow", d(_of_base, A, B), d(_of_exponent, A, B, Y))
maximum: Op = Op("maximum", "Max", d(_of_winner, B, A), d(_of_winner, A, B))
minimum: Op = Op("minimum", "Min", d(_of_winner, A, B), d(_of_winner, B, A))
clamp_min: Op = Op(
    "clamp_min",
    "Max",
    d(lambda dy, a, b: where(le(b, a), dy, 0.0), A, B),
    d(lambda dy, a, b: where(lt(a, b), dy, 0.0), A, B),
    kernel="maximum",
)
clamp_max: Op = Op(
    "clamp_max",
    "Min",
    d(lambda dy, a, b: where(le(a, b), dy, 0.0), A, B),
    d(lambda dy, a, b: where(lt(b, a), dy, 0.0), A, B),
    kernel="minimum",
)
clamp: Op = Op(
    "clamp",
    "Clip",
    d(formula("where(x2 <= x1, where(x1 <= x3, x0, 0), 0)"), A, B, C),
    None,
    None,
    kernel="minimum(maximum(x0, x1), x2)",
)
where: Op = Op(
    "where",
    _where_form,
    None,
    d(lambda dy, test: where(test, dy, 0.0), A),
    d(lambda dy, test: where(test, 0.0, dy), A),
)
eq: Op = Op("eq", "Equal", None, None)
ne: Op = Op("ne", lambda g, a, b: g.emit("Not", g.emit("Equal", a, b)), None, None)
lt: Op = Op("lt", "Less", None, None)
le: Op = Op("le", "LessOrEqual", None, None)

relu: Op = Op("relu", "Relu", d(lambda dy, y: relu_grad(dy, y), Y))
relu6: Op = Op("relu6", lambda g, x: g.emit("Clip", x, 0, 6), d(lambda dy, y: relu6_grad(dy, y), Y))
tanh: Op = Op("tanh", "Tanh", d(lambda dy, y: tanh_grad(dy, y), Y))
sigmoid: Op = Op("sigmoid", "Sigmoid", d(lambda dy, y: sigmoid_grad(dy, y), Y))
gelu: Op = Op("gelu", "Gelu", d(lambda dy, a: gelu_grad(dy, a), A))
gelu_tanh: Op = Op(
    "gelu_tanh",
    lambda g, x: g.emit("Gelu", x, approximate="tanh"),
    d(lambda dy, a: gelu_tanh_grad(dy, a), A),
)
leaky_relu: Op = Op(
    "leaky_relu", _leaky_relu_form, d(lambda dy, a, b: leaky_relu_grad(dy, a, b), A, B), None
)
# In place the input is gone, but for a slope that is not negative the result has its sign.
leaky_relu_: Op = Op(
    "leaky_relu", _leaky_relu_form, d(lambda dy, y, b: leaky_relu_grad(dy, y, b), Y, B), None
)
bce: Op = Op("bce", None, d(lambda dy, a, b: bce_grad(dy, a, b), A, B), d(lambda dy, a: -dy * a, A))

# Gradients that have kernels of their own. Each is linear in its first argument, dy.
relu_grad: Op = Op("relu_grad", None, d(lambda g, y: relu_grad(g, y), B), ZEROS)
relu6_grad: Op = Op("relu6_grad", None, d(lambda g, y: relu6_grad(g, y), B), ZEROS)
leaky_relu_grad: Op = Op(
    "leaky_relu_grad", None, d(lambda g, x, slope: leaky_relu_grad(g, x, slope), B, C), ZEROS, None
)
tanh_grad: Op = Op(
    "tanh_grad", None, d(lambda g, y: tanh_grad(g, y), B), d(lambda g, dy, y: g * dy * y * -2, A, B)
)
sigmoid_grad: Op = Op(
    "sigmoid_grad",
    None,
    d(lambda g, y: sigmoid_grad(g, y), B),
    d(lambda g, dy, y: g * dy * (1 - 2 * y), A, B),
)
gelu_grad: Op = Op(
    "gelu_grad",
    None,
    d(lambda g, x: gelu_grad(g, x), B),
    d(lambda g, dy, x: g * dy * _gelu_curvature(x), A, B),
)
gelu_tanh_grad: Op = Op(
    "gelu_tanh_grad",
    None,
    d(lambda g, x: gelu_tanh_grad(g, x), B),
    d(lambda g, dy, x: g * dy * _gelu_tanh_curvature(x), A, B),
)
bce_grad: Op = Op(
    "bce_grad",
    None,
    d(lambda g, x, target: bce_grad(g, x, target), B, C),
    d(lambda g, dy, x: sigmoid_grad(g * dy, sigmoid(x)), A, B),
    d(lambda g, dy: -g * dy, A),
)

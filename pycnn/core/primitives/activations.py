"""Activations and losses that are short expressions, so that each pass of one is a single Map.

In a gradient's formula x0 is dy, and the values that it needs follow.
"""

from typing import Any

from pycnn.core.primitives.base import Graph
from pycnn.core.primitives.elementwise import ZEROS, A, B, C, Op, Y, d, formula


def _elu_form(g: Graph, x: Any, alpha: Any) -> Any:
    return g.emit("Elu", x, alpha=float(alpha))


def _softplus_form(g: Graph, x: Any, beta: Any, threshold: Any) -> Any:
    scaled = g.emit("Mul", x, beta)
    smooth = g.emit("Div", g.emit("Softplus", scaled), beta)
    return g.emit("Where", g.emit("Greater", scaled, threshold), x, smooth)


silu = Op(
    "silu",
    lambda g, x: g.emit("Mul", x, g.emit("Sigmoid", x)),
    d(lambda dy, x: silu_grad(dy, x), A),
)
silu_grad: Op = Op(
    "silu_grad",
    None,
    d(lambda g, x: silu_grad(g, x), B),
    d(formula("s = sigmoid(x2); x0 * x1 * s * (1 - s) * (2 + x2 * (1 - 2 * s))"), A, B),
)
hardsigmoid = Op(
    "hardsigmoid",
    lambda g, x: g.emit("HardSigmoid", x, alpha=1 / 6),
    d(lambda dy, x: hardsigmoid_grad(dy, x), A),
)
hardsigmoid_grad: Op = Op(
    "hardsigmoid_grad", None, d(lambda g, x: hardsigmoid_grad(g, x), B), ZEROS
)
hardswish = Op("hardswish", "HardSwish", d(lambda dy, x: hardswish_grad(dy, x), A))
hardswish_grad: Op = Op(
    "hardswish_grad",
    None,
    d(lambda g, x: hardswish_grad(g, x), B),
    d(lambda g, dy, x: hardsigmoid_grad(g * dy * 2, x), A, B),
)
# Of (x, lowest, highest). The result is clipped just where the input is.
hardtanh = Op(
    "hardtanh",
    "Clip",
    d(formula("where(x1 <= x2, 0, where(x1 >= x3, 0, x0))"), Y, B, C),
    None,
    None,
    kernel="minimum(maximum(x0, x1), x2)",
)
# Of (x, alpha). The branch that is not taken stays finite, or its gradient would be NaN.
elu = Op(
    "elu",
    _elu_form,
    d(formula("above = x1 > 0; where(above, x0, x0 * exp(where(above, 0, x1)) * x2)"), A, B),
    None,
    kernel="where(x0 > 0, x0, expm1(x0) * x1)",
)
# Of (x, beta, threshold).
softplus = Op(
    "softplus",
    _softplus_form,
    d(formula("s = x1 * x2; where(s > x3, x0, x0 * sigmoid(s))"), A, B, C),
    None,
    None,
    kernel="s = x0 * x1; where(s > x2, x0, log1p(exp(s)) / x1)",
)
# With e = exp(x) and n = e * (e + 2), tanh(softplus(x)) is n / (n + 2). From 20 on that is 1.
mish = Op(
    "mish",
    "Mish",
    d(
        formula(
            "m = minimum(x1, 20); e = exp(m); n = e * (e + 2); r = 1 / (n + 2); "
            "x0 * r * (n + 4 * m * e * ((e + 1) * r))"
        ),
        A,
    ),
    kernel="e = exp(minimum(x0, 20)); n = e * (e + 2); x0 * (n / (n + 2))",
)
prelu = Op(
    "prelu",
    "PRelu",
    d(formula("where(x1 > 0, x0, x0 * x2)"), A, B),
    d(formula("where(x1 > 0, 0, x0 * x1)"), A),
    kernel="leaky_relu",
)

# Of (x, the sum of its vector's squares, eps). A vector that is shorter than eps is only scaled.
unit = Op(
    "normalize",
    None,
    d(formula("x0 / maximum(sqrt(x1), x2)"), B, C),
    d(
        formula("n = sqrt(x2); m = maximum(n, x3); where(n < x3, 0, x0 * x1 / m / m / m * -0.5)"),
        A,
        B,
        C,
    ),
    None,
    kernel="x0 / maximum(sqrt(x1), x2)",
)

squared_error = Op(
    "squared_error",
    None,
    d(formula("x0 * ((x1 - x2) * 2)"), A, B),
    d(formula("x0 * ((x2 - x1) * 2)"), A, B),
    kernel="gap = x0 - x1; gap * gap",
)
# Of (x, target, beta).
smooth_l1 = Op(
    "smooth_l1",
    None,
    d(formula("x0 * minimum(maximum((x1 - x2) / x3, -1), 1)"), A, B, C),
    d(formula("x0 * minimum(maximum((x2 - x1) / x3, -1), 1)"), A, B, C),
    None,
    kernel="a = abs(x0 - x1); m = minimum(a, x2); m / x2 * muladd(m, -0.5, a)",
)
# Of (probability, target). As in PyTorch, the logarithms stop at -100. It is NaN if either is
# outside 0 to 1.
binary_cross_entropy = Op(
    "binary_cross_entropy",
    None,
    d(formula("x0 * (x1 - x2) / maximum((1 - x1) * x1, 1e-12)"), A, B),
    d(formula("x0 * (log1p(-x1) - log(x1))"), A),
    kernel="p = where(x1 * (1 - x1) < 0, 2, x0); "
    "(x1 - 1) * maximum(log1p(-p), -100) - x1 * maximum(log(x0), -100)",
)
# Of (log-probability, target, scale). As in PyTorch, a target of 0 has a gradient of NaN.
kl_div = Op(
    "kl_div",
    None,
    d(formula("x0 * (-x1 * x2)"), B, C),
    d(formula("x0 * ((log(x2) + x2 / x2 - x1) * x3)"), A, B, C),
    None,
    kernel="(where(x1 == 0, 0, x1 * log(x1)) - x1 * x0) * x2",
)
kl_div_of_logs = Op(
    "kl_div",
    None,
    d(formula("x0 * (-exp(x1) * x2)"), B, C),
    d(formula("x0 * (exp(x2) * (x2 - x1 + 1) * x3)"), A, B, C),
    None,
    kernel="exp(x1) * (x1 - x0) * x2",
)

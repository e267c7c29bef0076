"""Elementwise ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pycnn.dtypes import INTEGERS, Array, DType, bfloat16, float16, float32, float64, int64
from pycnn.problems import Map, View
from pycnn.problems.expression import parse
from pycnn.reference.registry import Values, reference_for

_erf = np.vectorize(math.erf, otypes=[float])
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Array) -> Array:
    return (1 + _erf(x / math.sqrt(2))) / 2


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))


def _gelu_tanh_grad(dy: Array, x: Array) -> Array:
    tanh = _gelu_tanh(x)
    return dy * (1 + tanh + x * (1 - tanh**2) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x**2)) / 2


OPS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "sign": lambda x: 1 * (x > 0) - (x < 0),
    "floor": np.floor,
    "rint": np.rint,
    "round_float16": lambda x: x.astype(float32).astype(float16),
    "round_bfloat16": lambda x: x.astype(float32).astype(bfloat16),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "erf": _erf,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fmod": np.fmod,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "muladd": lambda a, b, c: a * b + c,
    "where": np.where,
    "relu": lambda x: np.maximum(x, 0),
    "relu_grad": lambda dy, y: np.where(y <= 0, 0, dy),
    "relu6": lambda x: np.clip(x, 0, 6),
    "relu6_grad": lambda dy, y: np.where((y <= 0) | (y >= 6), 0, dy),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardsigmoid_grad": lambda dy, x: np.where(abs(x) < 3, dy / 6, 0),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hardswish_grad": lambda dy, x: np.select([x <= -3, x >= 3], [0, dy], dy * (x / 3 + 0.5)),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "leaky_relu_grad": lambda dy, x, slope: np.where(x > 0, dy, dy * slope),
    "tanh": np.tanh,
    "tanh_grad": lambda dy, y: dy * (1 - y**2),
    "sigmoid": _sigmoid,
    "sigmoid_grad": lambda dy, y: dy * y * (1 - y),
    "silu": lambda x: x * _sigmoid(x),
    "silu_grad": lambda dy, x: dy * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_grad": lambda dy, x: dy * (_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(math.tau)),
    "gelu_tanh": lambda x: x * (1 + _gelu_tanh(x)) / 2,
    "gelu_tanh_grad": _gelu_tanh_grad,
    "bce": lambda x, target: (1 - target) * x + np.logaddexp(0, -x),
    "bce_grad": lambda dy, x, target: dy * (_sigmoid(x) - target),
}


def _viewed(buffer: Array, view: View, problem: Map) -> Array:
    strides = [stride * buffer.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(buffer[view.offset :], problem.shape, strides)


def evaluate(text: str, args: Sequence[Any], arithmetic: DType = float64) -> list[Array]:
    """An expression's results. Its numbers are first rounded to the type of the arithmetic."""
    exact = int64 if arithmetic == int64 else float64

    def apply(op: str, *values: Any) -> Array:
        return np.asarray(OPS[op](*values)).astype(exact)

    inputs = [np.asarray(arg).astype(exact) for arg in args]
    return parse(text).evaluate(apply, inputs, lambda x: apply("copy", arithmetic.type(x)))


@reference_for(Map)
def elementwise(problem: Map, **buffers: Array) -> Values:
    args = [
        _viewed(buffers[f"x{i}"], arg, problem)
        if isinstance(arg, View)
        else problem.arithmetic.type(arg)
        for i, arg in enumerate(problem.args)
    ]
    found, results = evaluate(problem.op, args, problem.arithmetic), {}
    for name, view, values in zip(problem.result_names, problem.results, found, strict=True):
        blank = np.zeros(view.size, view.dtype if view.dtype in INTEGERS else float64)
        results[name] = buffers.get(name, blank)
        if not (problem.checked and buffers["fault"][0]):
            _viewed(results[name], view, problem)[...] = values
    return results

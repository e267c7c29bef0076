"""Elementwise functions, with PyTorch's names and arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from pycnn.core.mapping import Value, number, result_type
from pycnn.core.primitives import elementwise as ops
from pycnn.dtypes import FLOATS, HALVES, INTEGERS, DType, bool_, float32, float64, int64

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

_casting = cache(ops.Cast)


def _named(function: Any, op: ops.Op) -> Any:
    function.__name__ = function.__qualname__ = op.name
    return function


def _unary(op: ops.Op) -> Callable[[Tensor], Tensor]:
    return _named(lambda input: op.apply(input)[0], op)


def _binary(op: ops.Op) -> Callable[[Value, Any], Tensor]:
    return _named(lambda input, other: op.apply(input, other)[0], op)


def reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Value, Any], Tensor]:
    return lambda input, other: function(other, input)


neg, abs, sign, exp, log = map(_unary, (ops.neg, ops.abs, ops.sign, ops.exp, ops.log))
sqrt, relu, tanh, sigmoid = map(_unary, (ops.sqrt, ops.relu, ops.tanh, ops.sigmoid))
sin, cos, erf, expm1, log1p = map(_unary, (ops.sin, ops.cos, ops.erf, ops.expm1, ops.log1p))
mul, maximum, minimum = map(_binary, (ops.mul, ops.maximum, ops.minimum))
eq, ne, lt, le = map(_binary, (ops.eq, ops.ne, ops.lt, ops.le))
gt, ge = reflected(lt), reflected(le)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else _casting(dtype)(x)


def add(input: Value, other: Value, *, alpha: float = 1) -> Tensor:
    return ops.add.apply(input, other if alpha == 1 else other * alpha)[0]


def sub(input: Value, other: Value, *, alpha: float = 1) -> Tensor:
    return ops.sub.apply(input, other if alpha == 1 else other * alpha)[0]


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return ops.muladd(tensor1 if value == 1 else tensor1 * value, tensor2, input)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return ops.muladd(tensor1 / tensor2, value, input)


def lerp(input: Tensor, end: Tensor, weight: Value) -> Tensor:
    """Measured from the nearer end, so that both ends are met exactly."""
    if isinstance(weight, int | float):
        near = (weight, input) if -0.5 < weight < 0.5 else (weight - 1, end)
        return ops.muladd(end - input, *near)
    low = abs(weight) < 0.5
    return ops.muladd(end - input, where(low, weight, weight - 1), where(low, input, end))


def pow(input: Any, exponent: Any) -> Tensor:
    """Squares, and whole powers of integers, are exact products."""
    input, exponent = (x if hasattr(x, "root") else number(x) for x in (input, exponent))
    if type(exponent) is int and exponent == 2 and input.dtype in FLOATS:
        return input * input
    if type(exponent) is float and exponent in (0.5, -0.5):  # a power differs at -inf
        return sqrt(input) if exponent > 0 else rsqrt(input)
    if (dtype := result_type(input, exponent)) in FLOATS:
        return ops.pow(input, exponent)
    if isinstance(exponent, int):
        if exponent < 0:
            raise ValueError("pow: integers have no negative powers. Convert with .float().")
        result = cast(input == input, dtype)
        for bit in f"{exponent:b}":
            result = result * result * (input if bit == "1" else True)
        return result
    # From the highest bit down. Other exponents give 0 or overflow, unless the base is 1 or -1.
    rest = cast(exponent, int64)
    result, usual = cast(rest == rest, int64), (rest >= 0) & (rest < 64)
    for size in (32, 16, 8, 4, 2, 1):
        result, rest = result * result * where(rest >= size, input, 1), rest - (rest >= size) * size
    extreme = ops.pow(input, cast(exponent, float64))
    return cast(where(usual, result, cast(where(abs(extreme) == 1, extreme, 0.0), int64)), dtype)


def square(input: Tensor) -> Tensor:
    return pow(input, 2)


def rsqrt(input: Tensor) -> Tensor:
    return reciprocal(sqrt(input))


def reciprocal(input: Tensor) -> Tensor:
    return ops.div(1.0, input)


def log2(input: Tensor) -> Tensor:
    return _to_base(input, 2)


def log10(input: Tensor) -> Tensor:
    return _to_base(input, 10)


def _to_base(x: Tensor, base: int) -> Tensor:
    """In float64, so that a whole power of the base gives a whole number."""
    return cast(log(cast(x, float64)) / math.log(base), x.dtype if x.dtype in FLOATS else float32)


def round(input: Tensor) -> Tensor:
    """Halves go to even."""
    return ops.round(input) if input.dtype in FLOATS else input.clone()


def floor(input: Tensor) -> Tensor:
    return ops.floor(input) if input.dtype in FLOATS else input.clone()


def ceil(input: Tensor) -> Tensor:
    return -ops.floor(-input) if input.dtype in FLOATS else input.clone()


def is_range(x: Tensor, low: Any, high: Any) -> bool:
    """Whether a clamp is one op. In other types, its bounds would have to be converted first."""
    return x.dtype in (float32, float64) and {type(low), type(high)} <= {int, float}


def clamp(input: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("clamp: give min, max or both.")
    if is_range(input, min, max):
        return ops.clamp(input, min, max)
    x = input if min is None else ops.clamp_min(input, min)
    return x if max is None else ops.clamp_max(x, max)


def clamp_min(input: Tensor, min: Value) -> Tensor:
    return ops.clamp_min(input, min)


def clamp_max(input: Tensor, max: Value) -> Tensor:
    return ops.clamp_max(input, max)


def where(condition: Tensor, input: Value, other: Value) -> Tensor:
    if condition.dtype != bool_:
        raise TypeError(f"where: the condition must be bool, not {condition.dtype}.")
    return ops.where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if hasattr(value, "root"):
        if value.ndim:
            raise ValueError(f"masked_fill: the value must be one number, not {value.shape}.")
        value = value.to(input)
    elif input.dtype in INTEGERS:
        value = bool(value) if input.dtype == bool_ else int(value)
    return where(mask, value, input).contiguous()


def _logical(op: ops.Op) -> Callable[[Value, Value], Tensor]:
    def combined(input: Value, other: Value) -> Tensor:
        if result_type(input, other) != bool_:
            raise TypeError("The operators &, |, ^ and ~ apply to bool tensors only.")
        return op(input, other)

    return combined


bitwise_and, bitwise_or, bitwise_xor = map(_logical, (ops.minimum, ops.maximum, ops.ne))


def bitwise_not(input: Tensor) -> Tensor:
    return bitwise_xor(input, True)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return bitwise_and(cast(input, bool_), cast(other, bool_))


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return bitwise_or(cast(input, bool_), cast(other, bool_))


def logical_not(input: Tensor) -> Tensor:
    return eq(input, 0)


def isnan(input: Tensor) -> Tensor:
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    return eq(input.detach().abs(), math.inf)


def isfinite(input: Tensor) -> Tensor:
    return lt(input.detach().abs(), math.inf)


def widened(x: Tensor) -> Tensor:
    """For a chain of ops whose intermediate values could overflow 16 bits."""
    return cast(x, float32) if x.dtype in HALVES else x

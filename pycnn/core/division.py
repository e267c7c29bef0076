"""Division that rounds, and remainders, with Python's signs as in PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pycnn import core
from pycnn.core.elementwise import cast, where, widened
from pycnn.core.mapping import Value, number, result_type
from pycnn.core.primitives import elementwise as ops
from pycnn.core.tape import tracks
from pycnn.dtypes import FLOATS, DType, bool_, float64, int64

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


def _checked(op: str, a: Any, b: Any) -> tuple[Any, Any, DType]:
    """Only the CPU refuses an integer tensor of zeros for a divisor, as in PyTorch."""
    a, b = (x if isinstance(x, core.Tensor) else number(x) for x in (a, b))
    if (dtype := result_type(a, b)) == bool_:
        raise TypeError(f"{op}: bool tensors cannot be divided so. Convert them.")
    is_tensor = isinstance(b, core.Tensor)
    if dtype not in FLOATS and (b.device.type == "cpu" and not b.all() if is_tensor else b == 0):
        raise ZeroDivisionError(f"{op}: integers cannot be divided by zero.")
    return a, b, dtype


def fmod(input: Value, other: Value) -> Tensor:
    """The remainder that has the dividend's sign."""
    return ops.fmod(*_checked("fmod", input, other)[:2])


def _is_across_zero(rest: Tensor, divisor: Any) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def remainder(input: Value, other: Value) -> Tensor:
    """The remainder that has the divisor's sign."""
    a, b, _ = _checked("remainder", input, other)
    rest = ops.fmod(a, b)
    return where(_is_across_zero(rest, b), rest + b, rest)


def trunc(input: Tensor) -> Tensor:
    return where(input < 0, input.ceil(), input.floor())


def _whole_quotient(a: Any, b: Any, rest: Tensor) -> Tensor:
    """(a - rest) / b, of integers. A double holds too few digits, so its estimate is corrected."""
    left = a - cast(rest, int64)
    estimate = cast(cast(left, float64) / b * (1 - 2.0**-50), int64)
    return estimate + cast((cast(left - estimate * b, float64) / b).round(), int64)


def div(input: Value, other: Value, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.div.apply(input, other)[0]
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"div: rounding_mode is None, 'floor' or 'trunc', not {rounding_mode!r}.")
    a, b, dtype = _checked("div", input, other)
    if dtype in FLOATS and rounding_mode == "trunc":
        return trunc(ops.div(a, b))
    flat = [x.sign() * 0 for x in (a, b) if tracks(x)]  # the gradient is 0, even where b is
    a, b = (widened(x.detach()) if isinstance(x, core.Tensor) else x for x in (a, b))
    rest = ops.fmod(a, b)
    if dtype in FLOATS:
        by_zero = rest.new_zeros(()) == b
        quotient = where(by_zero, ops.div(a, b), (a - rest) / b).round()
    else:
        quotient = _whole_quotient(a, b, rest)
    if rounding_mode == "floor":
        quotient = where(_is_across_zero(rest, b) & (rest == rest), quotient - 1, quotient)
    return cast(sum(flat, quotient), dtype)


def floor_divide(input: Value, other: Value) -> Tensor:
    return div(input, other, rounding_mode="floor")

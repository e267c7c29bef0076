"""Activations and dropout."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pycnn.core import Tensor, in_place
from pycnn.core.creation import ones
from pycnn.core.elementwise import cast
from pycnn.core.primitives import activations
from pycnn.core.primitives import elementwise as ops
from pycnn.core.primitives.orders import reinterpreting
from pycnn.core.primitives.pooling import Dropout
from pycnn.core.primitives.views import repacked
from pycnn.core.random import draw_key
from pycnn.core.storage import CACHED
from pycnn.problems.base import require_float

tanh, sigmoid = Tensor.tanh, Tensor.sigmoid
_dropping = lru_cache(CACHED)(Dropout)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return in_place.apply(ops.relu, input) if inplace else ops.relu(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    if not input.is_floating_point():
        return input.clamp_(0, 6) if inplace else input.clamp(0, 6)
    return in_place.apply(ops.relu6, input) if inplace else ops.relu6(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    require_float("leaky_relu", input.dtype)
    slope = float(negative_slope)
    if inplace:
        return in_place.apply(ops.leaky_relu_ if slope >= 0 else ops.leaky_relu, input, slope)
    return ops.leaky_relu(input, slope)


def _applied(op: ops.Op, x: Tensor, inplace: bool, *options: float) -> Tensor:
    require_float(op.name, x.dtype)
    return in_place.apply(op, x, *options) if inplace else op.apply(x, *options)[0]


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(activations.silu, input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(activations.mish, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(activations.hardswish, input, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(activations.hardsigmoid, input, inplace)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}.")
    if (min_val, max_val) == (0, 6):
        return relu6(input, inplace)
    return _applied(activations.hardtanh, input, inplace, float(min_val), float(max_val))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _applied(activations.elu, input, inplace, float(alpha))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _applied(activations.softplus, input, False, float(beta), float(threshold))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """A leaky ReLU whose slope is learnt: one for all channels, or one for each."""
    require_float("prelu", input.dtype)
    if weight.numel() == 1:
        shape: tuple[int, ...] = ()
    elif weight.shape == input.shape[1:2]:
        shape = (*weight.shape, *[1] * (input.ndim - 2))
    else:
        raise ValueError(
            f"prelu: {weight.shape} is not one slope, or one a channel of {input.shape}."
        )
    return activations.prelu(input, repacked(cast(weight, input.dtype), shape))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}.")
    require_float("gelu", input.dtype)
    return (ops.gelu if approximate == "none" else ops.gelu_tanh)(input)


def softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    return input.softmax(_class_dim(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    return input.log_softmax(_class_dim(input, dim), dtype)


def _class_dim(x: Tensor, dim: int | None) -> int:
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    op = _dropping(input.numel(), input.dtype, p)
    if not training or p == 0:
        return input
    if order := input.layout and input.layout.second_order:
        line = reinterpreting(input.shape, order, (input.numel(),), (0,))
        result = line.inverse(op(line(input), draw_key(input.device)))
    else:
        result = op(input, draw_key(input.device))
    return input.copy_(result) if inplace else result


def _of_channels(name: str, *axes: str) -> Callable[..., Tensor]:
    """Dropout of whole channels."""

    def drop(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        # PyTorch takes three dimensions for a batch of signals in dropout2d.
        if input.ndim - len(axes) not in ((2,) if len(axes) == 2 else (1, 2)):
            raise ValueError(
                f"{name}: the input must be (N, C, {', '.join(axes)}), not {input.shape}."
            )
        if p == 0 or (not training and 0 <= p <= 1):
            return input
        shape = (*input.shape[: -len(axes)], *[1] * len(axes))
        kept = dropout(ones(shape, dtype=input.dtype, device=input.device), p)
        return input.mul_(kept) if inplace else input * kept

    drop.__name__ = drop.__qualname__ = name
    return drop


dropout1d, dropout2d = _of_channels("dropout1d", "L"), _of_channels("dropout2d", "H", "W")
dropout3d = _of_channels("dropout3d", "D", "H", "W")

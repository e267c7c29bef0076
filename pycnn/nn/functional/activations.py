"""Activations and dropout."""

from functools import lru_cache

from pycnn.core import Tensor
from pycnn.core.creation import ones
from pycnn.core.elementwise import apply, apply_in_place, where
from pycnn.core.random import draw_key
from pycnn.core.storage import CACHED, run
from pycnn.core.tape import record
from pycnn.problems import Dropout

tanh, sigmoid = Tensor.tanh, Tensor.sigmoid
_dropping = lru_cache(CACHED)(Dropout)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply_in_place("relu", input, input) if inplace else apply("relu", input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return apply_in_place("relu6", input, input) if inplace else apply("relu6", input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    if inplace:
        return apply_in_place("leaky_relu", input, input, negative_slope)
    return apply("leaky_relu", input, negative_slope)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    x = input.clone() if inplace else input
    return _delivered(x * x.sigmoid(), input, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    positive = input > 0
    below = (where(positive, 0.0, input).exp() - 1) * alpha
    return _delivered(where(positive, input, below), input, inplace)


def _delivered(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    return apply_in_place("copy", input, result) if inplace else result


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}.")
    return apply("gelu" if approximate == "none" else "gelu_tanh", input)


def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return input.softmax(_class_dim(input, dim))


def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return input.log_softmax(_class_dim(input, dim))


def _class_dim(x: Tensor, dim: int | None) -> int:
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    problem = _dropping(input.numel(), input.dtype, p)
    if not training or p == 0:
        return input
    key = draw_key(input.device).storage

    def drop(x: Tensor) -> list[Tensor]:
        return [x.like(run(problem, x.device, x.storage, key)[0])]

    return _delivered(record("dropout", drop(input)[0], (input,), drop), input, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drops whole channels."""
    if input.ndim != 4:
        raise ValueError(f"dropout2d: the input must be (N, C, H, W), not {input.shape}.")
    if not training and 0 <= p <= 1:
        return input
    kept = dropout(ones(*input.shape[:2], 1, 1, dtype=input.dtype, device=input.device), p)
    return apply_in_place("mul", input, input, kept) if inplace else input * kept

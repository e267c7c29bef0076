"""Batch norm and local response norm."""

from functools import lru_cache
from math import prod

from pycnn.core import Tensor
from pycnn.core.elementwise import cast
from pycnn.core.primitives.normalisation import BatchNorm, LocalResponse
from pycnn.core.primitives.views import repacked
from pycnn.core.storage import CACHED
from pycnn.core.tape import tracks

_batch_norm, _local_response = lru_cache(CACHED)(BatchNorm), lru_cache(CACHED)(LocalResponse)


def _channels_innermost(op: str, x: Tensor) -> Tensor:
    """As a matrix or as images, whose channels are innermost in storage."""
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(f"{op}: the input must be (N, C, ...), not {shape}.")
    return x if len(shape) in (2, 4) else x.reshape(*shape[:2], prod(shape[2:]), 1)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel by the batch's statistics in training, else by the running ones."""
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) == 1 or not (running or training):
        raise ValueError("batch_norm: needs both running statistics or, in training, neither.")
    for vector in (*running, weight, bias):
        if vector is not None and vector.shape != input.shape[1:2]:
            raise ValueError(
                f"batch_norm: the layer has shape {vector.shape}, which is not the number of "
                f"channels of the input {input.shape}."
            )
    if running and (running[0]._requires_grad or running[1]._requires_grad) and tracks(*running):
        raise ValueError("batch_norm: the running statistics cannot require gradients.")
    x = _channels_innermost("batch_norm", input)
    op = _batch_norm(x.shape, x.dtype, eps, momentum if training and running else None, training)
    vectors = [weight, bias, *running]
    for at, vector in enumerate(vectors):
        if vector is not None and vector.dtype != op.real:
            vectors[at] = cast(vector, op.real)
    y = op(x, *vectors)
    for at, narrow in enumerate(running if training else (), 2):
        if (moved := vectors[at]) is not None and moved is not narrow:
            narrow.copy_(moved)
    return y if x is input else repacked(y, input.shape)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * the mean of x^2 over `size` neighbouring channels)^beta."""
    x = _channels_innermost("local_response_norm", input)
    return repacked(_local_response(x.shape, x.dtype, size, alpha, beta, k)(x), input.shape)

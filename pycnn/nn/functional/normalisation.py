"""Batch norm and local response norm."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

from pycnn.core import Tensor, layout
from pycnn.core.elementwise import cast
from pycnn.core.storage import CACHED, constant, run
from pycnn.core.tape import record, tracks
from pycnn.dtypes import DType, accumulator
from pycnn.problems import (
    BatchNorm,
    BatchNormGrad,
    LocalResponse,
    LocalResponseGrad,
    Moments,
    Shape,
)


def _over_channels(op: str, x: Tensor, normalise: Callable[[Tensor, Shape], Tensor]) -> Tensor:
    """Calls `normalise` on x, arranged as images, and on the (N, H, W, C) shape of its storage."""
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(f"{op}: the input must be (N, C, ...), not {shape}.")
    if len(shape) == 2:
        return normalise(x, (shape[0], 1, 1, shape[1]))
    if len(shape) == 4:
        return normalise(x, layout.stored_shape(shape))
    return _over_channels(op, x.reshape(*shape[:2], prod(shape[2:]), 1), normalise).reshape(shape)


@lru_cache(CACHED)
def _batch_passes(
    shape: Shape, dtype: DType, eps: float, momentum: float | None, training: bool
) -> tuple[Moments, BatchNorm, BatchNormGrad]:
    if training and prod(shape[:3]) < 2:
        raise ValueError(
            f"batch_norm: training needs more than one value per channel, but the batch has "
            f"{prod(shape[:3])}. Use a larger batch, or eval()."
        )
    return (
        Moments(shape, dtype),
        BatchNorm(shape, dtype, eps, momentum),
        BatchNormGrad(shape, dtype, eps, frozen=not training),
    )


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
    moving = momentum if training and running else None

    def normalise(x: Tensor, shape: Shape) -> Tensor:
        passes = _batch_passes(shape, x.dtype, eps, moving, training)
        return _batch_norm(x, running, weight, bias, *passes)

    return _over_channels("batch_norm", input, normalise)


def _batch_norm(
    x: Tensor,
    running: list[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Moments,
    forward: BatchNorm,
    gradient: BatchNormGrad,
) -> Tensor:
    device, real, channels, values = x.device, accumulator(x.dtype), x.shape[1], x.storage
    weight = None if weight is None else cast(weight, real)
    bias = None if bias is None else cast(bias, real)
    gamma = constant(1, channels, real, device) if weight is None else weight.storage
    beta = constant(0, channels, real, device) if bias is None else bias.storage
    wide = [cast(each.detach(), real) for each in running]
    kept = [each.storage for each in wide]
    if not gradient.frozen:
        statistics = run(moments, device, values)
    elif tracks(x, weight, bias):  # a later training pass may move them before backward
        statistics, kept = [each.clone().storage for each in wide], []
    else:
        statistics, kept = kept, []
    (y,) = run(forward, device, values, *statistics, gamma, beta, *kept)
    for narrow, moved in zip(running, wide, strict=True):
        if kept and narrow.dtype != real:
            narrow.copy_(moved)

    def backward(dy: Tensor) -> list[Tensor]:
        dx, *rest = run(gradient, device, dy.storage, values, *statistics, gamma)
        return [dy.like(dx), *(Tensor(each, (channels,), real) for each in rest)]

    saved, details = (values, gamma), (gradient, running)
    return record("batch_norm", x.like(y), (x, weight, bias), backward, saved, details)


@lru_cache(CACHED)
def _response_passes(*arguments: Any) -> tuple[LocalResponse, LocalResponseGrad]:
    return LocalResponse(*arguments), LocalResponseGrad(*arguments)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * the mean of x^2 over `size` neighbouring channels)^beta."""

    def normalise(x: Tensor, shape: Shape) -> Tensor:
        forward, gradient = _response_passes(shape, x.dtype, size, alpha, beta, k)
        values = x.storage

        def backward(dy: Tensor) -> list[Tensor]:
            return [dy.like(run(gradient, dy.device, dy.storage, values)[0])]

        result = x.like(run(forward, x.device, values)[0])
        return record("local_response_norm", result, (x,), backward, (values,), forward)

    return _over_channels("local_response_norm", input, normalise)

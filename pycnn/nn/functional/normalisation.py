"""Batch, group, instance, layer and local response norm, and unit vectors."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from pycnn.core import Tensor
from pycnn.core.context import no_grad
from pycnn.core.elementwise import cast, widened
from pycnn.core.layout import as_shape, broadcast_shape
from pycnn.core.precision import narrowed
from pycnn.core.primitives.activations import unit
from pycnn.core.primitives.group_norm import GroupNorm
from pycnn.core.primitives.normalisation import BatchNorm, LocalResponse
from pycnn.core.primitives.orders import as_maps, as_rows, images_of
from pycnn.core.reductions import Dims, reduce
from pycnn.core.storage import CACHED
from pycnn.core.tape import tracks
from pycnn.nn.functional.arguments import require_tensor
from pycnn.problems.base import require_float

_batch_norm, _local_response = lru_cache(CACHED)(BatchNorm), lru_cache(CACHED)(LocalResponse)
_group_norm = lru_cache(CACHED)(GroupNorm)


def _channels_innermost(op: str, x: Tensor) -> Tensor:
    """As a matrix or as images, whose channels are innermost in storage."""
    if len(x.shape) < 2:
        raise ValueError(f"{op}: the input must be (N, C, ...), not {x.shape}.")
    return x if len(x.shape) in (2, 4) else images_of(x)


def _require_per_channel(op: str, x: Tensor, *vectors: Tensor | None) -> None:
    for vector in vectors:
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ValueError(
                f"{op}: the layer has shape {vector.shape}, which is not the number of "
                f"channels of the input {x.shape}."
            )


def _empty_result(x: Tensor, *parameters: Tensor | None) -> Tensor:
    """Each parameter still gets a gradient, of zeros."""
    return x + sum(each.sum().to(x.dtype) for each in parameters if each is not None)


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
    _require_per_channel("batch_norm", input, *running, weight, bias)
    if running and (running[0]._requires_grad or running[1]._requires_grad) and tracks(*running):
        raise ValueError("batch_norm: the running statistics cannot require gradients.")
    x = _channels_innermost("batch_norm", input)
    if 0 in x.shape:
        return _empty_result(input, weight, bias)
    op = _batch_norm(x.shape, x.dtype, eps, momentum if training and running else None, training)
    wide = [cast(each, op.real) for each in running]
    y = op(x, weight, bias, *wide)
    for narrow, moved in zip(running, wide, strict=True):
        if training and moved is not narrow:
            narrow.copy_(moved)
    return y if x is input else as_maps(y, input.shape)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * the mean of x^2 over `size` neighbouring channels)^beta."""
    x = _channels_innermost("local_response_norm", input)
    y = _local_response(x.shape, x.dtype, size, alpha, beta, k)(x)
    return y if x is input else as_maps(y, input.shape)


def _normalised(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    """Also gives the storages of the groups' means and biased variances, unless x is empty."""
    shape = x.shape
    if 0 in shape:
        return (_empty_result(x, weight, bias),)
    images = x if len(shape) in (2, 4) else as_maps(x, (*shape[:2], 1, prod(shape[2:])))
    op = _group_norm(images.shape, x.dtype, groups, eps)
    y, mean, var = op.apply(images, weight, bias)
    return y if images is x else as_maps(y, shape), mean, var, op.real


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each example by the statistics of each group of its channels."""
    require_tensor("group_norm", input)
    if len(input.shape) < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise ValueError(f"group_norm: {input.shape} is not (N, C, ...) in {num_groups} groups.")
    _require_per_channel("group_norm", input, weight, bias)
    return _normalised(input, num_groups, weight, bias, eps)[0]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of each example by its own statistics, or by the running ones."""
    require_tensor("instance_norm", input)
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if (pixels := prod(input.shape[2:])) == 1:
        raise ValueError(f"instance_norm: each channel needs several values, unlike {input.shape}.")
    _require_per_channel("instance_norm", input, running_mean, running_var, weight, bias)
    y, *found = _normalised(input, input.shape[1], weight, bias, eps)
    for running, storage in zip((running_mean, running_var), found, strict=False):
        if running is not None:
            unbiased = pixels / (pixels - 1) if running is running_var else 1
            latest = Tensor(storage, input.shape[:2], found[-1]).mean(0) * unbiased
            with no_grad():
                running.lerp_(latest, float(momentum))
    return y


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last dimensions, which must have that shape."""
    require_tensor("layer_norm", input)
    shape, last = input.shape, as_shape((normalized_shape,))
    if not last or shape[-len(last) :] != last:
        raise ValueError(f"layer_norm: the input {shape} must end in the dimensions {last}.")
    for each in (weight, bias):
        if each is not None and each.shape != last:
            raise ValueError(f"layer_norm: a weight or bias must be {last}, not {each.shape}.")
    if len(last) > 1:
        weight, bias = (v if v is None else as_rows(v, (prod(last),)) for v in (weight, bias))
    matrix = prod(shape[: -len(last)]), prod(last)
    if matrix == shape:
        return _normalised(input, 1, weight, bias, eps)[0]
    return as_rows(_normalised(as_rows(input, matrix), 1, weight, bias, eps)[0], shape)


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Each vector along `dim`, divided by its p-norm or by `eps` if that is larger."""
    x = widened(input)
    if p == 2:
        require_float("normalize", x.dtype)
        return narrowed(unit(x, reduce("sum_squares", x, dim), float(eps)), input.dtype)
    return narrowed(x / x.norm(p, dim, True).clamp_min(eps), input.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = broadcast_shape("cosine_similarity", x1.shape, x2.shape)
    a, b = (normalize(x.expand(shape), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim)

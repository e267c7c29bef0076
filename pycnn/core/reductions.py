"""Sums, means, maxima and softmax, over some or all dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import inf, prod
from typing import NamedTuple, TypeAlias

from pycnn.core import creation, layout, shaping
from pycnn.core.elementwise import cast, compute, where
from pycnn.core.precision import is_mixed
from pycnn.core.storage import CACHED, run
from pycnn.core.tape import record
from pycnn.core.tensor import Tensor
from pycnn.dtypes import FLOATS, HALVES, INTEGERS, DType, int64
from pycnn.problems import Reduce, Shape, Softmax, SoftmaxGrad
from pycnn.problems.rows import ReduceOp

Dims: TypeAlias = int | Sequence[int] | None


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _axes(op: str, dim: Dims, rank: int) -> tuple[int, ...]:
    return _checked_axes(op, tuple(dim) if isinstance(dim, list) else dim, rank)


@lru_cache(CACHED)
def _checked_axes(op: str, dim: Dims, rank: int) -> tuple[int, ...]:
    dims = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
    axes = {layout.checked_dim(op, each, rank) for each in dims}
    if len(axes) != len(dims):
        raise ValueError(f"{op}: a dimension appears twice in {dim}.")
    return tuple(sorted(axes)) if axes and rank else tuple(range(rank))


@lru_cache(CACHED)
def _passes(
    op: ReduceOp, shape: Shape, axes: tuple[int, ...], dtype: DType
) -> tuple[list[Reduce], Shape]:
    """One problem for each run of reduced dimensions that are neighbours in storage."""
    dims = [dim for dim in layout.order(len(shape)) if shape[dim] != 1]
    runs = [
        (reduced, prod(shape[dim] for dim in members))
        for reduced, members in groupby(dims, lambda dim: dim in axes)
    ]
    if not any(reduced for reduced, _ in runs):
        runs.append((True, 1))
    sizes = [size for _, size in runs]
    passes = []
    for at, (reduced, size) in enumerate(runs):
        if reduced:
            passes.append(Reduce(prod(sizes[:at]), size, prod(sizes[at + 1 :]), dtype, op))
            sizes[at], dtype = 1, passes[-1].outputs[0].dtype
            op = "sum" if op == "sum_squares" else op
    return passes, tuple(1 if dim in axes else size for dim, size in enumerate(shape))


def reduce(op: ReduceOp, x: Tensor, dim: Dims = None) -> Tensor:
    """The reduction without any history, with its dimensions kept, in the accumulator's type."""
    if x.dtype not in FLOATS:
        x = cast(x, int64)
    passes, shape = _passes(op, x.shape, _axes(op, dim, x.ndim), x.dtype)
    storage = x.storage
    for problem in passes:
        (storage,) = run(problem, x.device, storage)
    return Tensor(storage, shape, passes[-1].outputs[0].dtype)


@lru_cache(CACHED)
def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(size for at, size in enumerate(shape) if at not in axes)


def _finish(kept: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if keepdim:
        return kept
    result = shaping.reshape(kept, _without(kept.shape, _axes("reduce", dim, len(kept.shape))))
    result.storage.origin = None
    return result


def total(op: ReduceOp, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """A sum or a mean. Under mixed precision it stays in float32."""
    kept, shape, dtype = reduce(op, x, dim), x.shape, x.dtype
    count = x.numel() // max(kept.numel(), 1) if op == "mean" else 1

    def backward(dy: Tensor) -> list[Tensor]:
        dx = creation.empty(shape, dtype=dtype, device=dy.device)
        return [compute("div", dy, max(count, 1), out=dx)]

    record(op, kept, (x,), backward, details=_axes(op, dim, len(shape)))
    if kept.dtype is not dtype and dtype in HALVES and not is_mixed():
        kept = cast(kept, dtype)
    return _finish(kept, dim, keepdim)


def sum_to_size(x: Tensor, shape: Shape) -> Tensor:
    """Undoes broadcasting."""
    if x.shape == shape:
        return x
    if layout.broadcast_shape("sum_to_size", shape, x.shape) != x.shape:
        raise ValueError(f"sum_to_size: {shape} does not broadcast to {x.shape}.")
    aligned = (1,) * (x.ndim - len(shape)) + shape
    axes = [dim for dim, size in enumerate(aligned) if size == 1]
    return shaping.reshape(total("sum", x, axes, True), shape)


def amax(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """The maximum; elements that tie for it share its gradient."""
    values, peak = x.detach(), cast(reduce("max", x, dim), x.dtype)

    def backward(dy: Tensor) -> list[Tensor]:
        hits = (values == peak) | (values != values)
        return [compute("where", hits, dy / reduce("sum", hits, dim), 0.0)]

    result = record("max", peak.detach(), (x,), backward, (x.storage, peak.storage))
    return _finish(result, dim, keepdim)


def argmax(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None:
        found = reduce("argmax", x.detach().flatten())
        return shaping.reshape(found, (1,) * x.ndim if keepdim else ())
    return _finish(reduce("argmax", x, dim), dim, keepdim)


def maximum_along(x: Tensor, dim: int, keepdim: bool) -> Extremes:
    """The maxima and their indices; the first of equal elements takes the gradient."""
    axis, shape = layout.checked_dim("max", dim, x.ndim), x.shape
    indices = reduce("argmax", x, axis)

    def backward(dy: Tensor) -> list[Tensor]:
        line = tuple(size if at == axis else 1 for at, size in enumerate(shape))
        positions = creation.arange(prod(line), device=dy.device).reshape(line)
        return [compute("where", positions == indices, dy, 0.0)]

    peak = cast(reduce("max", x, axis), x.dtype)
    record("max", peak, (x,), backward, (indices.storage,))
    return Extremes(_finish(peak, dim, keepdim), _finish(indices, dim, keepdim))


def mirrored(x: Tensor) -> Tensor:
    """Values in the opposite order, so that a minimum is a maximum."""
    return -cast(x, int64) if x.dtype in INTEGERS else -x


def variance(x: Tensor, dim: Dims, correction: int, keepdim: bool) -> Tensor:
    centred = x - total("mean", x, dim, True)
    count = prod(x.shape[axis] for axis in _axes("var", dim, x.ndim))
    return total("sum", centred * centred, dim, keepdim) / max(count - correction, 0)


def norm(x: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
    if p == inf:
        return amax(x.abs(), dim, keepdim)
    if not p > 0:
        raise ValueError(f"norm: p must be positive, not {p}.")
    powers = total("sum", x.abs() ** p, dim, keepdim)
    # The root has no finite slope at zero, where the norm's gradient is taken to be zero.
    return where(powers == 0, 0.0, powers) ** (1 / p)


@lru_cache(CACHED)
def _softmax_passes(shape: Shape, dim: int, dtype: DType, log: bool) -> tuple[Softmax, SoftmaxGrad]:
    sizes = layout.around(shape, layout.checked_dim("softmax", dim, len(shape)))
    return Softmax(*sizes, dtype, log), SoftmaxGrad(*sizes, dtype, log)


def softmax(x: Tensor, dim: int, log: bool) -> Tensor:
    forward, gradient = _softmax_passes(x.shape, dim, x.dtype, log)
    (y,) = run(forward, x.device, x.storage)

    def backward(dy: Tensor) -> list[Tensor]:
        return [dy.like(run(gradient, dy.device, dy.storage, y)[0])]

    return record("softmax", x.like(y), (x,), backward, (y,), (dim, log))

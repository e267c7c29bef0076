"""Batch norm and local response norm, of matrices (N, C) or images (N, C, H, W).

Their gradients have kernels. For a second derivative they are spelt out in tensor ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core, problems
from pycnn.core import layout, shaping
from pycnn.core.context import context
from pycnn.core.mapping import compute
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.storage import Storage, constant, copying, run
from pycnn.dtypes import DType, accumulator
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


_STORAGE = attrgetter("storage")


def _stored(shape: Shape) -> Shape:
    return (shape[0], 1, 1, shape[1]) if len(shape) == 2 else layout.stored_shape(shape)


def channel_vector(given: Tensor | None, default: float, x: Tensor) -> Storage:
    """A norm's weight or bias, in the type in which x is summed."""
    real = accumulator(x.dtype)
    if given is None:
        return constant(default, x.shape[1], real, x.device)
    return (given if given.dtype == real else compute("copy", given, dtype=real)).storage


class BatchNorm(Primitive):
    """Of (x, weight, bias, running mean, running variance), the last two in the accumulator's type.

    In training it normalises by the batch's statistics, and moves the running ones if they are
    given. Its by-products are the statistics that it used.
    """

    name = "batch_norm"

    def __init__(
        self, shape: Shape, dtype: DType, eps: float, momentum: float | None, training: bool
    ) -> None:
        stored = _stored(shape)
        if training and prod(stored[:3]) < 2:
            raise ValueError(
                f"batch_norm: training needs more than one value per channel, but the batch has "
                f"{prod(stored[:3])}. Use a larger batch, or eval()."
            )
        self.training, self.eps, self.real = training, eps, accumulator(dtype)
        self.channels, self.axes = shape[1], (0, *range(2, len(shape)))
        self.per_channel = (shape[1], *[1] * (len(shape) - 2))
        self.copy = copying(self.channels, self.real, self.real)
        self.moments = problems.Moments(stored, dtype)
        self.problem = problems.BatchNorm(stored, dtype, eps, momentum)
        self.gradient = problems.BatchNormGrad(stored, dtype, eps, frozen=not training)

    def forward(self, *inputs: Any) -> Outputs:
        x, weight, bias, *running = inputs
        values, kept = x.storage, list(map(_STORAGE, running))
        statistics, moved = (
            (run(self.moments, x.device, values), kept) if self.training else (kept, [])
        )
        affine = channel_vector(weight, 1, x), channel_vector(bias, 0, x)
        (y,) = run(self.problem, x.device, values, *statistics, *affine, *moved)
        return x.like(y), *statistics

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        if self.training:
            return *inputs[:2], *outputs[1:]
        # A later training pass may move the running statistics before backward.
        return *inputs[:2], *[run(self.copy, each.device, each)[0] for each in outputs[1:]]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        x, weight, *statistics = saved
        unused = [None] * (len(wanted) - 3)
        if not context.grad_enabled:
            gamma = channel_vector(weight, 1, x)
            dx, *sums = run(self.gradient, x.device, dy.storage, x.storage, *statistics, gamma)
            vectors = [core.Tensor(each, (self.channels,), self.real) for each in sums]
            return [dy.like(dx), *vectors, *unused]
        x, dy, axes = x.to(self.real), dy.to(self.real), self.axes
        if self.training:
            mean, var = x.mean(axes, True), x.var(axes, correction=0, keepdim=True)
        else:
            vectors = [core.Tensor(each, (self.channels,), self.real) for each in statistics]
            mean, var = (each.reshape(self.per_channel) for each in vectors)
        scale = (var + self.eps).rsqrt()
        normal, centred = (x - mean) * scale, dy
        if self.training:
            centred = dy - dy.mean(axes, True) - normal * (dy * normal).mean(axes, True)
        if weight is not None:
            scale = scale * weight.reshape(self.per_channel)
        dweight = (dy * normal).sum(axes) if wanted[1] else None
        return [centred * scale, dweight, dy.sum(axes) if wanted[2] else None, *unused]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        x, weight, bias, *statistics = inputs
        if self.training:
            axes = np.array(self.axes)
            centred = graph.emit("Sub", x, graph.emit("ReduceMean", x, axes))
            squares = graph.emit("Mul", centred, centred)
            statistics = [graph.emit("ReduceMean", v, axes, keepdims=0) for v in (x, squares)]
        real = self.real
        weight = np.ones(self.channels, real) if weight is None else graph.cast(weight, real)
        bias = np.zeros(self.channels, real) if bias is None else graph.cast(bias, real)
        return graph.emit("BatchNormalization", x, weight, bias, *statistics, epsilon=self.eps)


class LocalResponse(Primitive):
    name = "local_response_norm"

    def __init__(self, shape: Shape, dtype: DType, *options: Any) -> None:
        self.problem = problems.LocalResponse(_stored(shape), dtype, *options)
        self.gradient = problems.LocalResponseGrad(_stored(shape), dtype, *options)
        # How many neighbours a channel has below and above it.
        size, most = self.problem.size, max(shape[1] - 1, 0)
        self.reach = min(size // 2, most), min((size - 1) // 2, most)

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        return (x.like(run(self.problem, x.device, x.storage)[0]),)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return inputs

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        (x,), p = saved, self.problem
        if not context.grad_enabled:
            return [dy.like(run(self.gradient, dy.device, dy.storage, x.storage)[0])]
        x = x.to(accumulator(x.dtype))
        base = p.k + p.alpha / p.size * _neighbours(x * x, *self.reach)
        others = _neighbours(dy * x * base ** (-p.beta - 1), *reversed(self.reach))
        return [dy * base**-p.beta - 2 * p.alpha * p.beta / p.size * x * others]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        (x,), p = inputs, self.problem
        if p.size % 2 and len(x.shape) == 4:
            numbers = {"alpha": float(p.alpha), "beta": float(p.beta), "bias": float(p.k)}
            return graph.emit("LRN", x, size=p.size, **numbers)
        # ONNX's own op puts an even window the other way round.
        axis, pads = np.array([1]), np.array(self.reach)
        squares = graph.emit("Pad", graph.emit("Mul", x, x), pads, 0, axis)
        starts = [np.array([at]) for at in range(sum(self.reach) + 1)]
        terms = [graph.emit("Slice", squares, at, at + x.shape[1], axis) for at in starts]
        base = graph.emit("Mul", graph.emit("Sum", *terms), p.alpha / p.size)
        return graph.emit("Div", x, graph.emit("Pow", graph.emit("Add", base, p.k), p.beta))


def _neighbours(x: Tensor, below: int, above: int) -> Any:
    """For each channel, the sum of itself and that many channels on each side."""
    padded = shaping.padded(x, [(0, 0), (below, above), *[(0, 0)] * (x.ndim - 2)])
    return sum(padded.narrow(1, start, x.shape[1]) for start in range(below + above + 1))

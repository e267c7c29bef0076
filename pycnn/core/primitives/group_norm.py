"""Group norm, which is also instance norm and layer norm."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core, problems
from pycnn.core.context import context
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.primitives.normalisation import channel_vector
from pycnn.core.storage import run
from pycnn.dtypes import DType, accumulator
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


class GroupNorm(Primitive):
    """Of a matrix or images, and a weight and bias, each perhaps None.

    Its by-products are the mean and biased variance of each image's groups.
    """

    name = "group_norm"

    def __init__(self, shape: Shape, dtype: DType, groups: int, eps: float) -> None:
        arguments = shape[0], prod(shape[2:]), shape[1], groups, dtype, eps
        self.problem = problems.GroupNorm(*arguments)
        self.gradient = problems.GroupNormGrad(*arguments)
        self.shape, self.real = shape, accumulator(dtype)
        self.per_channel = (shape[1], *[1] * (len(shape) - 2))

    def forward(self, *inputs: Any) -> Outputs:
        x, weight, bias = inputs
        affine = channel_vector(weight, 1, x), channel_vector(bias, 0, x)
        y, mean, var = run(self.problem, x.device, x.storage, *affine)
        return x.like(y), mean, var

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return *inputs[:2], *outputs[1:]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        x, weight, *statistics = saved
        if not context.grad_enabled:
            gamma = channel_vector(weight, 1, x)
            dx, *sums = run(self.gradient, x.device, dy.storage, x.storage, *statistics, gamma)
            return [dy.like(dx), *[core.Tensor(each, self.shape[1:2], self.real) for each in sums]]
        dy, grouped = dy.to(self.real), (self.shape[0], self.problem.groups, -1)
        x = x.to(self.real).reshape(grouped)
        scale = (x.var(2, correction=0, keepdim=True) + self.problem.eps).rsqrt()
        normal = (x - x.mean(2, True)) * scale
        g = (dy if weight is None else dy * weight.reshape(self.per_channel)).reshape(grouped)
        dx = (g - g.mean(2, True) - normal * (g * normal).mean(2, True)) * scale
        others = (0, *range(2, dy.ndim))
        dweight = (dy * normal.reshape(dy.shape)).sum(others) if wanted[1] else None
        return [dx.reshape(dy.shape), dweight, dy.sum(others) if wanted[2] else None]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        (x, weight, bias), (_, channels, *_), groups = inputs, self.shape, self.problem.groups
        weight = np.ones(channels, graph.dtype) if weight is None else graph.cast(weight, x.dtype)
        bias = np.zeros(channels, graph.dtype) if bias is None else graph.cast(bias, x.dtype)
        eps = self.problem.eps
        if len(self.shape) == 2 and groups == 1:
            return graph.emit("LayerNormalization", x, weight, bias, epsilon=eps)
        if len(self.shape) == 4 and groups == channels:
            return graph.emit("InstanceNormalization", x, weight, bias, epsilon=eps)
        grouped = graph.emit("Reshape", x, np.array([0, groups, -1]))
        unit = np.ones(groups, graph.dtype), np.zeros(groups, graph.dtype)
        normal = graph.emit("InstanceNormalization", grouped, *unit, epsilon=eps)
        normal = graph.emit("Reshape", normal, graph.emit("Shape", x))
        weight, bias = (
            graph.emit("Reshape", v, np.array(self.per_channel)) for v in (weight, bias)
        )
        return graph.emit("Add", graph.emit("Mul", normal, weight), bias)

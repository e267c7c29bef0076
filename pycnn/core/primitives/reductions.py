"""Primitives that work along dimensions: sums, maxima, softmax and cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core, problems
from pycnn.core import layout
from pycnn.core.context import context
from pycnn.core.layout import Layout, Strided
from pycnn.core.mapping import compute
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.primitives.elementwise import Op, where
from pycnn.core.primitives.orders import storage_in
from pycnn.core.primitives.views import repacked
from pycnn.core.storage import allocate, run, run_checked
from pycnn.core.tape import is_unit
from pycnn.dtypes import DType, int64
from pycnn.problems import Shape
from pycnn.problems.rows import ReduceOp

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

_FORMS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "sum_squares": "ReduceSumSquare",
    "max": "ReduceMax",
}


class Reduce(Primitive):
    """Gives the accumulator's type. Tied maxima share the gradient."""

    def __init__(
        self,
        op: ReduceOp,
        shape: Shape,
        axes: Shape,
        dtype: DType,
        keepdim: bool,
        order: Shape | None = None,  # of the input's dimensions in storage, if not the plain one
    ) -> None:
        self.order = order
        self.name, self.shape, self.axes, self.dtype = op, shape, axes, dtype
        self.kept = tuple(1 if dim in axes else size for dim, size in enumerate(shape))
        rest = tuple(size for dim, size in enumerate(shape) if dim not in axes)
        # Dropping dimensions of an image may reorder the rest, which is the caller's to do.
        in_order = Layout(Strided.contiguous(rest), Strided.contiguous(self.kept)).is_dense
        self.result = rest if in_order and not (keepdim or order) else self.kept
        self.place = layout.stored_in(Strided.contiguous(self.kept), order) if order else None
        self.final = self.kept if keepdim else rest
        # One problem for each run of reduced dimensions that are neighbours in storage.
        dims = [dim for dim in order or layout.order(len(shape)) if shape[dim] != 1]
        runs = [
            (reduced, prod(shape[dim] for dim in members))
            for reduced, members in groupby(dims, lambda dim: dim in axes)
        ]
        if not any(reduced for reduced, _ in runs):
            runs.append((True, 1))
        sizes = [size for _, size in runs]
        self.passes = []
        for at, (reduced, size) in enumerate(runs):
            if reduced:
                problem = problems.Reduce(prod(sizes[:at]), size, prod(sizes[at + 1 :]), dtype, op)
                self.passes.append(problem)
                sizes[at], dtype = 1, problem.outputs[0].dtype
                op = "sum" if op == "sum_squares" else op
        self.result_type = dtype

    def forward(self, *inputs: Tensor) -> Outputs:
        storage = storage_in(inputs[0], self.order) if self.order else inputs[0].storage
        for problem in self.passes:
            (storage,) = run(problem, storage.device, storage)
        return (core.Tensor(storage, self.result, self.result_type, self.place),)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return () if self.name in ("sum", "mean") else (*inputs, *outputs)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        dy = repacked(dy, self.kept) if dy.shape else dy
        if self.name == "sum_squares":
            return [dy * 2 * saved[0]]
        if self.name == "max":
            x, peak = saved
            hits = (x == peak.reshape(self.kept)) | (x != x)
            return [where(hits, dy / hits.sum(self.axes, True), 0.0)]
        count = prod(self.shape[axis] for axis in self.axes) if self.name == "mean" else 1
        return [Broadcast(self.shape, self.dtype, max(count, 1), self.order)(dy)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        keepdims = int(self.result == self.kept)
        if self.name == "argmax":
            return graph.emit("ArgMax", *inputs, axis=self.axes[0], keepdims=keepdims)
        x = graph.cast(inputs[0], graph.dtype)
        return graph.emit(_FORMS[self.name], x, np.array(self.axes, int64), keepdims=keepdims)


class Broadcast(Primitive):
    """A dense, broadcast x / divisor: the gradient of a sum or a mean."""

    name = "broadcast"

    def __init__(self, shape: Shape, dtype: DType, divisor: int, order: Shape | None) -> None:
        self.shape, self.dtype, self.divisor = shape, dtype, divisor
        self.place = layout.stored_in(Strided.contiguous(shape), order) if order else None

    def forward(self, *inputs: Tensor) -> Outputs:
        storage = allocate(inputs[0].device, prod(self.shape) * self.dtype.itemsize)
        result = core.Tensor(storage, self.shape, self.dtype, self.place)
        return (compute("div", *inputs, self.divisor, out=result),)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [dy / self.divisor]


class Softmax(Primitive):
    name = "softmax"

    def __init__(self, shape: Shape, dim: int, dtype: DType, log: bool) -> None:
        self.dim, self.log = layout.checked_dim("softmax", dim, len(shape)), log
        arguments = *layout.around(shape, self.dim), dtype, log
        self.problem, self.gradient = problems.Softmax(*arguments), problems.SoftmaxGrad(*arguments)

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        return (x.like(run(self.problem, x.device, x.storage)[0]),)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return outputs

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        (y,) = saved
        if not context.grad_enabled:
            return [dy.like(run(self.gradient, dy.device, dy.storage, y.storage)[0])]
        if self.log:
            return [dy - y.exp() * dy.sum(self.dim, True)]
        return [y * (dy - (dy * y).sum(self.dim, True))]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.emit("LogSoftmax" if self.log else "Softmax", *inputs, axis=self.dim)


class CrossEntropy(Primitive):
    """Of (x, labels, weights), with the classes innermost in storage. Also gives d loss / d x."""

    name = "cross_entropy"
    second_order_from = 1

    def __init__(self, problem: problems.CrossEntropy, shape: Shape) -> None:
        self.problem, self.shape = problem, shape

    def forward(self, *inputs: Tensor) -> Outputs:
        storages = [each.storage for each in inputs if each is not None]
        loss, dx = run_checked(self.problem, storages[0].device, *storages)
        _, shape, real, _ = self.problem.outputs[0]
        return core.Tensor(loss, shape, real), core.Tensor(dx, self.shape, real)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return outputs[1], *inputs

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        (dx, *inputs), shape = saved, self.shape
        if inputs and self.problem.logits:
            # The gradient of the NLL loss is minus the target, which is a constant.
            dx = CrossEntropy(replace(self.problem, logits=False), shape).forward(*inputs)[1]
            dim = int(len(shape) > 1)
            dx = dx - dx.sum(dim, True) * inputs[0].to(dx.dtype).softmax(dim)
        if is_unit(dy):
            return [dx, None, None]
        if dy.shape and len(shape) > 1:
            dy = dy.reshape(shape[0], 1, *shape[2:])
        return [dx * dy if inputs else compute("mul", dx, dy, dtype=self.problem.dtype), None, None]


class Total(Primitive):
    """The sum or mean of an op that does not save its result: a loss whose gradient is one Map."""

    def __init__(self, op: Op, shape: Shape, dtype: DType, mean: bool) -> None:
        self.name, self.op = op.name, op
        self.total = Reduce("mean" if mean else "sum", shape, (*range(len(shape)),), dtype, False)
        self.share = 1 / max(prod(shape), 1) if mean else 1.0

    def forward(self, *inputs: Any) -> Outputs:
        return self.total.forward(*self.op.forward(*inputs))

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return self.op.save(wanted, inputs, outputs)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        each: Any = self.share if is_unit(dy) else dy * self.share
        return self.op.backward(each, wanted, *saved)

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        kind = _FORMS[self.total.name]
        return graph.emit(kind, self.op.onnx(graph, *inputs), keepdims=0)

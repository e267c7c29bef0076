"""Max and average pooling, and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core, problems
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.primitives.indexing import Take
from pycnn.core.primitives.views import repacked
from pycnn.core.storage import run
from pycnn.dtypes import Array, DType, int64
from pycnn.problems import Axis, PoolShape, Shape, Window

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


def window_attributes(window: Window) -> dict[str, Any]:
    """ONNX's attributes. Padding at the end stands for `ceil_mode`, whose rule differs there."""
    after = [max((a.out - 1) * a.stride + a.span - a.size - a.pad, 0) for a in window]
    return {
        "kernel_shape": window.kernel,
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation for axis in window],
        "pads": [axis.pad for axis in window] + after,
    }


def _is_regular(window: Window) -> bool:
    """Whether ONNX runtimes take this window: it must slide, and be longer than its padding."""
    ends = zip(window_attributes(window)["pads"], window.kernel * 2, strict=True)
    return all(axis.stride for axis in window) and all(pad < taps for pad, taps in ends)


def _taps(axis: Axis) -> Array:
    """The inputs of each window in turn. A short window repeats its last."""
    windows = [[at for _, at in axis.inside(o)] for o in range(axis.out)]
    return np.array([each + each[-1:] * (axis.taps - len(each)) for each in windows]).ravel()


def planes(x: Tensor) -> Tensor:
    """Images with each plane as one dimension. It is still channels-last, so nothing moves."""
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3], 1)


class _Pool(Primitive):
    def __init__(self, shape: PoolShape) -> None:
        self.shape, self.window = shape, shape.window
        self.x: Shape = (shape.n, shape.c, *shape.window.image)
        self.y: Shape = (shape.n, shape.c, *shape.window.out)

    def _sliding(self, graph: Graph, x: Any) -> tuple[Any, dict[str, Any]]:
        """The input and attributes of an ONNX max pool. Irregular windows are laid side by side."""
        if _is_regular(self.window):
            return x, window_attributes(self.window)
        for dim, axis in enumerate(self.window, 2):
            x = graph.emit("Gather", x, _taps(axis), axis=dim)
        return x, {"kernel_shape": self.window.kernel, "strides": self.window.kernel}


class MaxPool(_Pool):
    """Its by-product is the mask: which tap of each window held the maximum."""

    name = "max_pool2d"

    def __init__(self, shape: PoolShape, dtype: DType) -> None:
        super().__init__(shape)
        self.problem, self.gradient = problems.MaxPool(shape, dtype), MaxPoolGrad(shape, dtype)

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        y, mask = run(self.problem, x.device, x.storage)
        return core.Tensor(y, self.y, x.dtype), mask

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return outputs[1:]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self.gradient(dy, *saved)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        x, attributes = self._sliding(graph, *inputs)
        return graph.emit("MaxPool", x, **attributes)


class MaxPoolGrad(_Pool):
    """dx from (dy, mask)."""

    name = "max_pool2d_backward"

    def __init__(self, shape: PoolShape, dtype: DType) -> None:
        super().__init__(shape)
        self.problem = problems.MaxPoolGrad(shape, dtype)

    def forward(self, *inputs: Any) -> Outputs:
        dy, mask = inputs
        return (core.Tensor(run(self.problem, dy.device, dy.storage, mask)[0], self.x, dy.dtype),)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return inputs[1:]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        indices = PoolIndices(self.shape)(None, *saved)
        return [repacked(Take(2, False)(planes(dy), planes(indices)), self.y), None]


class PoolIndices(_Pool):
    """PyTorch's indices from (x, mask). Only the ONNX form reads x."""

    name = "max_pool2d_indices"

    def forward(self, *inputs: Any) -> Outputs:
        mask = inputs[1]
        (indices,) = run(problems.PoolIndices(self.shape), mask.device, mask)
        return (core.Tensor(indices, self.y, int64),)

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        x, attributes = self._sliding(graph, inputs[0])
        regular = _is_regular(self.window)
        rows, cols = (np.arange(axis.size) if regular else _taps(axis) for axis in self.window)
        places = (rows[:, None] * self.window.cols.size + cols).ravel()
        within_batch = graph.emit_pair("MaxPool", x, **attributes)[1]
        return graph.emit("Gather", places, graph.emit("Mod", within_batch, places.size))


class AvgPool(_Pool):
    """The pool, or else its gradient: each is the gradient of the other."""

    name = "avg_pool2d"

    def __init__(self, shape: PoolShape, dtype: DType, divisor: Any, twin: Any = None) -> None:
        super().__init__(shape)
        kind = problems.AvgPoolGrad if twin else problems.AvgPool
        self.problem, self.result = kind(shape, dtype, divisor), self.x if twin else self.y
        self.twin = twin or AvgPool(shape, dtype, divisor, self)

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        return (core.Tensor(run(self.problem, x.device, x.storage)[0], self.result, x.dtype),)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self.twin(dy)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        (x,), window, divisor = inputs, self.window, self.problem.divisor
        if not all(axis.stride for axis in window):
            rows, cols = (self._averaging(axis).astype(graph.dtype) for axis in window)
            return graph.emit("MatMul", graph.emit("MatMul", rows, x), cols.T)
        whole = all((axis.out, axis.taps, axis.pad) == (1, axis.size, 0) for axis in window)
        if whole and isinstance(divisor, str):
            return graph.emit("GlobalAveragePool", x)
        counts_padding = int(divisor != "pixels")
        y = graph.emit(
            "AveragePool", x, count_include_pad=counts_padding, **window_attributes(window)
        )
        if divisor == "pixels":
            return y
        # "padded" counts the padding, but not the part of a window that lies beyond it.
        tall, wide = (
            [min(a.taps, a.size + a.pad - a.start(o)) for o in range(a.out)] for a in window
        )
        scale = window.taps / (np.outer(tall, wide) if divisor == "padded" else np.array(divisor))
        return y if np.all(scale == 1) else graph.emit("Mul", y, np.asarray(scale, graph.dtype))

    @staticmethod
    def _averaging(axis: Axis) -> Array:
        matrix = np.zeros((axis.out, axis.size))
        for o in range(axis.out):
            matrix[o, [at for _, at in axis.inside(o)]] = 1 / axis.length(o)
        return matrix


class Dropout(Primitive):
    """Of (x, key). With the same key it is its own gradient."""

    name = "dropout"

    def __init__(self, size: int, dtype: DType, rate: float) -> None:
        self.problem = problems.Dropout(size, dtype, rate)

    def forward(self, *inputs: Tensor) -> Outputs:
        x, key = inputs
        return (x.like(run(self.problem, x.device, x.storage, key.storage)[0]),)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return inputs[1:]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self(dy, *saved), None]

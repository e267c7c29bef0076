"""The three passes of a convolution. The gradients of each are the other two."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from pycnn import core, problems
from pycnn.core import layout
from pycnn.core.context import context
from pycnn.core.layout import Strided
from pycnn.core.precision import weights_as
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.primitives.orders import storage_in
from pycnn.core.primitives.pooling import window_attributes
from pycnn.core.storage import Storage, run
from pycnn.dtypes import DType, accumulator
from pycnn.problems import ConvShape, Epilogue, Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


class Passes:
    """The primitives of one convolution, between tensors of the shapes (x, w, y).

    Filters of signals and volumes are those of images when their dimensions lie in `order`.
    """

    def __init__(
        self,
        name: str,
        shape: ConvShape,
        shapes: tuple[Shape, Shape, Shape],
        arithmetic: tuple[DType, bool],
        algorithm: str,
        order: Shape | None,
    ) -> None:
        self.name, self.shape, (self.x, self.w, self.y) = name, shape, shapes
        self.order, (self.dtype, tf32) = order, arithmetic
        self.place = layout.stored_in(Strided.contiguous(self.w), order) if order else None
        self.real = accumulator(self.dtype)
        common = shape, self.dtype, algorithm, tf32
        # Without and with a bias.
        self.conv = [
            Conv(self, problems.Conv(*common, Epilogue(bias)), self.y) for bias in (False, True)
        ]
        self.wgrad = [
            Wgrad(self, problems.ConvWgrad(*common, bias=bias), self.w) for bias in (False, True)
        ]
        self.dgrad = Dgrad(self, problems.ConvDgrad(*common), self.x)
        self.bias_only = problems.Reduce(1, prod(shape.y[:3]), shape.k, self.dtype, "sum")


class _Pass(Primitive):
    def __init__(self, passes: Passes, problem: problems.ConvPass, result: Shape) -> None:
        self.name, self.passes, self.problem, self.result = passes.name, passes, problem, result


class _WithWeights(_Pass):
    """Its by-product is the weights in the type that is multiplied, for the gradient to reuse."""

    def forward(self, *inputs: Any) -> Outputs:
        x, w, dtype = inputs[0], inputs[1], self.problem.dtype
        if order := self.passes.order:
            w = core.Tensor(storage_in(w, order), (w.numel(),), w.dtype)
        weights = weights_as(w, dtype)
        if inputs[-1] is not None and len(inputs) == 3:
            (y,) = run(self.problem, x.device, x.storage, weights, inputs[2].storage)
        else:
            (y,) = run(self.problem, x.device, x.storage, weights)
        return core.Tensor(y, self.result, dtype), weights

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        x, w = inputs[0] if wanted[1] else None, inputs[1]
        return (x, w, (outputs[1], w, w.root, w.root.version)) if wanted[0] else (x, None, None)

    def _weights(self, saved: Tensor, used: tuple[Storage, Tensor, Storage, int]) -> Tensor:
        """The weights for the gradient, after any change to their `data` since the forward pass."""
        (storage, w, root, version), dtype = used, self.problem.dtype
        if w.root is root:
            reusable = w.dtype != dtype and root.version == version
        else:
            reusable = self.name == "linear"  # PyTorch saves a view, which keeps the former data
        if reusable and not context.grad_enabled:
            return core.Tensor(storage, w.shape, dtype, self.passes.place)
        return saved


class Conv(_WithWeights):
    """y from (x, w, bias)."""

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        (x, w, used), passes = saved, self.passes
        dx = dw = db = None
        if wanted[1]:
            fused = bool(wanted[2]) and not context.grad_enabled
            dw, *sums = passes.wgrad[fused].apply(dy, x)
            db = sums[0] if fused else None
        if wanted[2] and context.grad_enabled:
            db = dy.sum([dim for dim in range(dy.ndim) if dim != 1])
        elif wanted[2] and db is None:
            (total,) = run(passes.bias_only, dy.device, dy.storage)
            db = core.Tensor(total, (passes.shape.k,), passes.real)
        if wanted[0]:
            dx = passes.dgrad(dy, self._weights(w, used))
        return [dx, dw, db]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        if self.name == "linear":
            return graph.emit("Gemm", *inputs, transB=1)
        shape = self.problem.shape
        return graph.emit("Conv", *inputs, group=shape.groups, **window_attributes(shape.window))


class Dgrad(_WithWeights):
    """x from (y, w): the input gradient, a transposed convolution or a matrix product."""

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        (y, w, used), passes = saved, self.passes
        dw = passes.wgrad[False](y, dy) if wanted[1] else None
        of_y = passes.conv[False](dy, self._weights(w, used), None) if wanted[0] else None
        return [of_y, dw]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        (a, b), shape = inputs, self.problem.shape
        if self.name != "matmul":
            pads = [axis.pad for axis in shape.window]
            extra = [2 * a.pad + a.size - a.span - (a.out - 1) * a.stride for a in shape.window]
            attributes = window_attributes(shape.window) | {"pads": pads * 2}
            attributes |= {"group": shape.groups, "output_padding": extra}
            return graph.emit("ConvTranspose", a, b, **attributes)
        if len(a.shape) == 2:
            return graph.emit("MatMul", a, b)
        b = graph.emit("Reshape", b, graph.sizes(lambda op: (*op.passes.y[1:], op.passes.w[1])))
        product = graph.emit("MatMul", graph.emit("Transpose", a, perm=(1, 0, 2)), b)
        return graph.emit("Transpose", product, perm=(1, 0, 2))


class Wgrad(_Pass):
    """w from (y, x): the weight gradient. The bias gradient may be a by-product."""

    def forward(self, *inputs: Any) -> Outputs:
        (dy, x), real = inputs, self.passes.real
        dw, *db = run(self.problem, x.device, dy.storage, x.storage)
        sums = [core.Tensor(each, (self.problem.shape.k,), real) for each in db]
        return core.Tensor(dw, self.result, real, self.passes.place), *sums

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return inputs

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        (y, x), passes = saved, self.passes
        of_y = passes.conv[False](x, dy, None) if wanted[0] else None
        return [of_y, passes.dgrad(y, dy) if wanted[1] else None]

"""Writing a model as an ONNX graph, with a free batch dimension."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.core.primitives.base import unexportable
from pycnn.dtypes import DType, int64
from pycnn.files import replacing
from pycnn.interop.tracing import Step, Trace, Value, trace
from pycnn.nn import Module

_OPSET, _IR_VERSION = 20, 9
# The model is traced twice. What differs between these batch sizes depends on the batch.
_BATCHES = 2, 3


def export_onnx(model: Module, example: Tensor, path: str | os.PathLike[str]) -> None:
    """Writes the model as it is in eval mode. Its input is named "input", its result "output"."""
    try:
        import onnx
    except ImportError as error:
        raise ImportError("export_onnx needs the onnx package: install pycnn[onnx].") from error
    modes = [(module, module.training) for module in model.modules()]
    try:
        (first, y), (second, twin) = (trace(model.eval(), example, batch) for batch in _BATCHES)
    finally:
        for module, training in modes:
            module.training = training
    if [step.op.name for step in first.steps] != [step.op.name for step in second.steps]:
        raise NotImplementedError("export_onnx: the model's ops depend on the size of its batch.")

    writer = _Writer(onnx, first, second)
    for step, other in _needed(list(zip(first.steps, second.steps, strict=True)), y):
        writer.translate(step, other)
    writer.nodes.append(onnx.helper.make_node("Identity", [writer.name(y)], ["output"]))
    free = [
        a if a == b else "batch" if (a, b) == _BATCHES else None
        for a, b in zip(y.shape, twin.shape, strict=True)
    ]
    ends: Any = ("input", example.dtype, ["batch", *example.shape[1:]]), ("output", y.dtype, free)
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, writer.type_of(dtype), shape)]
        for name, dtype, shape in ends
    )
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in writer.arrays.items()]
    graph = onnx.helper.make_graph(writer.nodes, type(model).__name__, inputs, outputs, constants)
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    written = onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="pycnn"
    )
    with replacing(Path(path)) as partial:
        partial.write_bytes(written.SerializeToString())


def _needed(pairs: list[tuple[Step, Step]], result: Value) -> list[tuple[Step, Step]]:
    values, kept = {result}, []
    for pair in reversed(pairs):
        if not values.isdisjoint(pair[0].outputs):
            values.update(pair[0].inputs)
            kept.append(pair)
    return kept[::-1]


class _Writer:
    """The `Graph` of pycnn.core.primitives.base."""

    def __init__(self, onnx: Any, first: Trace, second: Trace) -> None:
        self.helper, self.constants = onnx.helper, (first.constants, second.constants)
        self.type_of = onnx.helper.np_dtype_to_tensor_dtype
        self.nodes: list[Any] = []
        self.arrays: dict[str, Any] = {}
        self.names: dict[str, str] = {"input": "input"}  # in the graph, of each traced value
        self.dtype: DType = int64
        self.ops: tuple[Any, ...] = ()

    def translate(self, step: Step, twin: Step) -> None:
        for value, other in zip(step.inputs, twin.inputs, strict=True):
            if not isinstance(value, Value) and value != other and value == value:
                raise unexportable("a number that depends on the size of the batch")
        op: Any = step.op
        self.ops, self.dtype = (op, twin.op), step.outputs[0].dtype
        made = (op.onnx_inverse if step.inverse else op.onnx)(self, *step.inputs)
        first, *rest = made if type(made) is tuple else [made]
        if self.dtype != step.outputs[0].dtype:
            first = self.cast(first, step.outputs[0].dtype)
        for value, item in zip(step.outputs, (first, *rest), strict=False):
            self.names[value.name] = self.name(item)

    def name(self, item: Any) -> str:
        if item is None or isinstance(item, str):
            return item or ""
        if isinstance(item, Value):
            if item.name not in self.names:
                self.names[item.name] = self._constant(item.name)
            return self.names[item.name]
        name = f"number{len(self.arrays)}"
        self.arrays[name] = item if isinstance(item, np.ndarray) else np.array(item, self.dtype)
        return name

    def _constant(self, name: str) -> str:
        array, twin = (each[name] for each in self.constants)
        if array.shape == twin.shape and array.tobytes() == twin.tobytes():
            self.arrays[name] = array
            return name
        # Two kinds are common: zeros(batch, ...) or the like, and arange(batch).
        sizes = self._scaled(array.shape, twin.shape)
        if array.size and (array == twin.flat[0]).all() and (twin == twin.flat[0]).all():
            return self.emit("Expand", np.asarray(twin.flat[0]), sizes)
        if twin.ndim == 1 and len(array) > 1:
            start, step = np.asarray(twin[0]), np.asarray(twin[1] - twin[0])
            if all(np.array_equal(a, start + step * np.arange(len(a))) for a in (array, twin)):
                count = self.emit("Range", np.array(0), self.emit("Squeeze", sizes), np.array(1))
                return self.emit("Add", self.emit("Mul", self.cast(count, twin.dtype), step), start)
        raise unexportable("a constant that depends on the size of the batch")

    def _node(self, kind: str, inputs: Sequence[Any], count: int, attributes: Any) -> list[str]:
        names = [self.name(item) for item in inputs]
        while not names[-1]:
            names.pop()
        outputs = [f"{kind}{len(self.nodes)}_{at}" for at in range(count)]
        self.nodes.append(self.helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def emit(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self._node(kind, inputs, 1, attributes)[0]

    def emit_pair(self, kind: str, *inputs: Any, **attributes: Any) -> tuple[str, str]:
        first, second = self._node(kind, inputs, 2, attributes)
        return first, second

    def cast(self, value: Any, dtype: DType) -> Any:
        if isinstance(value, str) or (isinstance(value, Value) and value.dtype != dtype):
            return self.emit("Cast", value, to=self.type_of(dtype))
        return value

    def sizes(self, of: Callable[[Any], Sequence[int]]) -> Any:
        return self._scaled(*map(of, self.ops))

    def _scaled(self, small: Sequence[int], large: Sequence[int]) -> Any:
        """Integers of which each is fixed, or a multiple of the batch size."""
        first, second = np.array(small, int64), np.array(large, int64)
        if np.array_equal(first, second):
            return first
        if first.shape == second.shape:
            factors = (second - first) // (_BATCHES[1] - _BATCHES[0])
            fixed = first - factors * _BATCHES[0]
            if not fixed[factors != 0].any():
                batch = self.emit("Shape", "input", end=1)
                return self.emit("Add", self.emit("Mul", batch, factors), fixed)
        raise unexportable("a size that depends on the batch's, but is no multiple of it,")

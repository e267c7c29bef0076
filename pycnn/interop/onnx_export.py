"""Writing a model as an ONNX graph, with a free batch dimension."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.dtypes import Array, int64
from pycnn.files import replacing
from pycnn.interop.tracing import Op, Value, trace
from pycnn.nn import Module
from pycnn.problems import Axis, Window

_OPSET, _IR_VERSION = 20, 9
_SAME_FORM = {
    **{op: op.title() for op in ("abs", "add", "div", "exp", "log", "mul", "neg", "pow", "relu")},
    **{op: op.title() for op in ("gelu", "sigmoid", "sign", "sqrt", "sub", "tanh")},
    **{"copy": "Identity", "maximum": "Max", "minimum": "Min"},
}


def export_onnx(model: Module, example: Tensor, path: str | os.PathLike[str]) -> None:
    """Writes the model as it is in eval mode. Its input is named "input", its result "output"."""
    try:
        import onnx
    except ImportError as error:
        raise ImportError("export_onnx needs the onnx package: install pycnn[onnx].") from error
    modes = [(module, module.training) for module in model.modules()]
    try:
        # What differs between two batch sizes is what depends on the batch.
        (ops, result), (twins, twin) = (trace(model.eval(), example, batch) for batch in (2, 3))
    finally:
        for module, training in modes:
            module.training = training
    if [op.name for op in ops] != [op.name for op in twins]:
        raise NotImplementedError("export_onnx: the model's ops depend on the size of its batch.")

    writer = _Writer(onnx, model, example)
    for op, other in zip(ops, twins, strict=True):
        writer.translate(op, other)
    writer.emit("Identity", [result], "output")
    kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    shapes = {"input": ["batch", *example.shape[1:]], "output": _free(result, twin, "batch")}
    inputs, outputs = [
        [onnx.helper.make_tensor_value_info(name, kind, s)] for name, s in shapes.items()
    ]
    graph = onnx.helper.make_graph(
        writer.nodes, type(model).__name__, inputs, outputs, writer.constants()
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    written = onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="pycnn"
    )
    with replacing(Path(path)) as partial:
        partial.write_bytes(written.SerializeToString())


def _free(value: Value, twin: Value, free: Any) -> list[Any]:
    return [a if a == b else free for a, b in zip(value.shape, twin.shape, strict=True)]


def _refuse(what: str) -> NotImplementedError:
    return NotImplementedError(f"export_onnx: {what} cannot be exported.")


def _overhang(axis: Axis) -> int:
    """How far the last window reaches past the image."""
    return (axis.out - 1) * axis.stride + axis.span - axis.size - axis.pad


def _geometry(window: Window) -> dict[str, Any]:
    if not all(axis.stride for axis in window):
        raise _refuse("adaptive pooling into windows of unequal size")
    return {
        "kernel_shape": window.kernel,
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation for axis in window],
        "pads": [axis.pad for axis in window] * 2,
    }


class _Writer:
    """Each method that is named after an op gives that op's (type, inputs, attributes)."""

    def __init__(self, onnx: Any, model: Module, example: Tensor) -> None:
        self.onnx, self.dtype = onnx, example.dtype
        self.nodes: list[Any] = []
        self.arrays: dict[str, Array] = {}
        self.keys = {(t.storage, t.shape): key for key, t in model.state_dict().items()}

    def constants(self) -> list[Any]:
        return [self.onnx.numpy_helper.from_array(a, name) for name, a in self.arrays.items()]

    def name(self, item: Any) -> str:
        if isinstance(item, Value):
            return f"value{item.number}" if item.number else "input"
        if item is None or isinstance(item, str):
            return item or ""
        name = f"constant{len(self.arrays)}"
        if isinstance(item, Tensor):
            name, item = self.keys.setdefault((item.storage, item.shape), name), item.numpy()
        self.arrays[name] = item if isinstance(item, np.ndarray) else np.array(item, self.dtype)
        return name

    def emit(self, kind: str, inputs: list[Any], output: Any = None, **attributes: Any) -> str:
        output = self.name(output) or f"step{len(self.nodes)}"
        names = [self.name(item) for item in inputs]
        while not names[-1]:
            names.pop()
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def translate(self, op: Op, twin: Op) -> None:
        if op.name == "reshape":
            shape = _free(op.result, twin.result, -1)
            if shape.count(-1) > 1:
                raise _refuse("a reshape that spreads the batch over several dimensions")
            self.emit("Reshape", [*op.inputs, np.array(shape, int64)], op.result)
            return
        numbers = [[x for x in each.inputs if isinstance(x, int | float)] for each in (op, twin)]
        if numbers[0] != numbers[1]:
            raise _refuse("a number that depends on the size of the batch")
        if op.name in _SAME_FORM:
            if op.details != self.dtype:
                raise _refuse(f"a conversion to {op.details}")
            self.emit(_SAME_FORM[op.name], op.inputs, op.result)
        elif (method := getattr(self, f"_{op.name}", None)) is not None:
            kind, inputs, attributes = method(op)
            self.emit(kind, inputs, op.result, **attributes)
        else:
            raise _refuse(f"the op {op.name!r}")

    def _conv2d(self, op: Op) -> Any:
        window = op.details.window
        pads = [axis.pad for axis in window] + [max(_overhang(axis), 0) for axis in window]
        return "Conv", op.inputs, _geometry(window) | {"pads": pads, "group": op.details.groups}

    def _conv_transpose2d(self, op: Op) -> Any:
        window = op.details.window
        extra = {"output_padding": [axis.pad - _overhang(axis) for axis in window]}
        return "ConvTranspose", op.inputs, _geometry(window) | extra | {"group": op.details.groups}

    def _matmul(self, op: Op) -> Any:
        if op.details.groups > 1:
            raise _refuse("a batched matrix product")
        return "MatMul", op.inputs, {}

    def _linear(self, op: Op) -> Any:
        return "Gemm", op.inputs, {"transB": 1}

    def _max_pool2d(self, op: Op) -> Any:
        window = op.details.shape.window
        ceil = any(_overhang(axis) > axis.pad for axis in window)
        return "MaxPool", op.inputs, _geometry(window) | {"ceil_mode": int(ceil)}

    def _avg_pool2d(self, op: Op) -> Any:
        window, divisor = op.details.shape.window, op.details.divisor
        whole = all((axis.out, axis.taps, axis.pad) == (1, axis.size, 0) for axis in window)
        if whole and isinstance(divisor, str):
            return "GlobalAveragePool", op.inputs, {}
        attributes = self._max_pool2d(op)[2] | {"count_include_pad": int(divisor != "pixels")}
        if isinstance(divisor, str):
            return "AveragePool", op.inputs, attributes
        if attributes["ceil_mode"]:
            raise _refuse("pooling with both a divisor and ceil_mode")
        return "Mul", [self.emit("AveragePool", op.inputs, **attributes), window.taps / divisor], {}

    def _batch_norm(self, op: Op) -> Any:
        (x, weight, bias), (gradient, running) = op.inputs, op.details
        if not gradient.frozen:
            raise _refuse("batch norm without running statistics")
        weight = np.ones(x.shape[1], self.dtype) if weight is None else weight
        bias = np.zeros(x.shape[1], self.dtype) if bias is None else bias
        return "BatchNormalization", [x, weight, bias, *running], {"epsilon": gradient.eps}

    def _local_response_norm(self, op: Op) -> Any:
        problem = op.details
        if problem.size % 2 == 0:
            raise _refuse("local response norm of even size, whose window ONNX places otherwise,")
        numbers = {"alpha": problem.alpha, "beta": problem.beta, "bias": problem.k}
        return "LRN", op.inputs, {"size": problem.size} | {k: float(v) for k, v in numbers.items()}

    def _relu6(self, op: Op) -> Any:
        return "Clip", [*op.inputs, 0.0, 6.0], {}

    def _leaky_relu(self, op: Op) -> Any:
        return "LeakyRelu", op.inputs[:1], {"alpha": float(op.inputs[1])}

    def _gelu_tanh(self, op: Op) -> Any:
        return "Gelu", op.inputs, {"approximate": "tanh"}

    def _softmax(self, op: Op) -> Any:
        dim, log = op.details
        return "LogSoftmax" if log else "Softmax", op.inputs, {"axis": dim}

    def _sum(self, op: Op) -> Any:
        axes = np.array(op.details, int64)
        return f"Reduce{op.name.title()}", [*op.inputs, axes], {"keepdims": 1}

    _mean = _sum

    def _cat(self, op: Op) -> Any:
        return "Concat", op.inputs, {"axis": op.details}

    def _permute(self, op: Op) -> Any:
        return "Transpose", op.inputs, {"perm": [dim % len(op.details) for dim in op.details]}

"""A model's forward pass as a list of ops, found without running it."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from pycnn.compile.recording import Recording
from pycnn.core import Tensor
from pycnn.core.context import enable_grad, setting
from pycnn.nn import Module
from pycnn.problems import Shape


class Value(NamedTuple):
    """The input (number 0) or the result of an op (numbered from 1)."""

    number: int
    shape: Shape


class Op(NamedTuple):
    name: str
    inputs: list[Any]  # each a Value, a tensor that exists outside, a number or None
    result: Value
    details: Any


class _Tracer(Recording):
    def __init__(self) -> None:
        super().__init__(hurried=True)
        self.ops: list[Op] = []
        self.values: dict[Any, Value] = {}

    def key(self, tensor: Tensor) -> Any:
        """Differs after each change in place; None for a tensor that exists outside."""
        buffer = self._stand_ins.get(tensor.storage)
        return buffer and (buffer, len(buffer.writers), tensor.shape)

    def value(self, user: str, item: Any) -> Any:
        if not isinstance(item, Tensor) or (key := self.key(item)) is None:
            return item
        if key not in self.values:
            raise NotImplementedError(
                f"export_onnx: an input of {user} was made or changed by an op that cannot be "
                "exported. The API page lists those that can."
            )
        return self.values[key]

    def note(self, name: str, result: Tensor, inputs: Sequence[Any], details: Any) -> None:
        if (key := self.key(result)) is not None:
            sources = [self.value(name, item) for item in inputs]
            self.values[key] = Value(len(self.ops) + 1, result.shape)
            self.ops.append(Op(name, sources, self.values[key], details))


def trace(model: Module, example: Tensor, batch: int) -> tuple[list[Op], Value]:
    """The ops on a batch of that many inputs like the example's, and which value is returned."""
    tracer, shape = _Tracer(), (batch, *example.shape[1:])
    x = Tensor(
        tracer.allocate(example.device, prod(shape) * example.dtype.itemsize), shape, example.dtype
    )
    tracer.values[tracer.key(x)] = Value(0, shape)
    # With gradients tracked, an op done in place makes a new value like any other.
    with setting("recorder", tracer), setting("precision", "float32"), enable_grad():
        y = model(x.requires_grad_().clone())
    if not isinstance(y, Tensor) or not isinstance(result := tracer.value("the result", y), Value):
        raise ValueError("export_onnx: the model must return one tensor, computed from its input.")
    return tracer.ops, result

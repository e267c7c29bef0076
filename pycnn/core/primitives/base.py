"""What a primitive is, and how applying one leaves a node on the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

from pycnn import core
from pycnn.core.context import context
from pycnn.core.tape import Node, Saved, Source, source_of, with_history
from pycnn.dtypes import FLOATS, DType

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

Outputs: TypeAlias = "tuple[Tensor, *tuple[Any, ...]]"
Gradients: TypeAlias = "list[Tensor | None]"
Wanted: TypeAlias = Sequence[object]  # for each input, whether it needs a gradient

PRIMITIVES: list[type[Primitive]] = []


class Graph(Protocol):
    """An ONNX graph being written. Its values have a `shape` and a `dtype`."""

    dtype: DType  # of the current op's result, and of numbers among the inputs

    def emit(self, kind: str, *inputs: Any, **attributes: Any) -> Any:
        """A node's first output. An input is a value, a number, an array or None."""

    def emit_pair(self, kind: str, *inputs: Any, **attributes: Any) -> tuple[Any, Any]:
        """Both outputs of a node that has two."""

    def cast(self, value: Any, dtype: DType) -> Any: ...

    def sizes(self, of: Callable[[Any], Sequence[int]]) -> Any:
        """Integers, read from the current primitive, that may grow with the batch."""


class Tracer(Protocol):
    """What `export_onnx` puts in place to see each primitive that a model applies."""

    def add(self, op: Primitive, inputs: Sequence[Any], outputs: Sequence[Any]) -> None: ...

    def overwrite(self, op: Primitive, inputs: Sequence[Any], target: Tensor) -> None:
        """Like `add`, for a result that is about to be stored in place."""

    def replace(self, tensor: Tensor, data: Tensor) -> None:
        """A tensor is about to be given other `data`."""

    def read(self, tensor: Tensor) -> None:
        """The host is about to see a tensor's values."""


class Primitive:
    """An op with one differentiable result. Calling it applies it."""

    name: str
    # Saved values from this position on are read, and so checked, only for a second derivative.
    second_order_from: ClassVar[int | None] = None

    def __init_subclass__(cls) -> None:
        PRIMITIVES.append(cls)

    def forward(self, *inputs: Any) -> Outputs:
        """The result, without history, then any by-products, such as a max pool's mask."""
        raise NotImplementedError

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        """What `backward` needs in order to give the wanted inputs their gradients."""
        return ()

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        """A gradient for each input. The tape undoes any broadcasting or change of type."""
        raise NotImplementedError

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        """The result as a value of the graph, or a tuple of it and the by-products."""
        raise unexportable(f"the op {self.name!r}")

    def apply(self, *inputs: Any) -> Outputs:
        outputs = self.forward(*inputs)
        if context.tracer is not None:
            context.tracer.add(self, inputs, outputs)
        if context.grad_enabled:
            for value in inputs:
                if isinstance(value, core.Tensor) and (
                    value._requires_grad or (value._view and source_of(value) is not None)
                ):
                    if (y := outputs[0]).dtype in FLOATS:
                        y._node = Applied(self, list(map(source_of, inputs)), inputs, outputs)
                        y._requires_grad = True
                    break
        return outputs

    def __call__(self, *inputs: Any) -> Tensor:
        return self.apply(*inputs)[0]


class Applied(Node):
    """The node of a primitive."""

    __slots__ = ("forms", "result_at")

    def __init__(
        self, op: Primitive, sources: Sequence[Source], inputs: Sequence[Any], outputs: Outputs
    ) -> None:
        Node.__init__(self, op.name, sources, op)
        # The shape and dtype of each input that wants a gradient, and None for the others.
        forms: list[Any] = []
        for at, source in enumerate(sources):
            forms.append(None if source is None else (inputs[at].shape, inputs[at].dtype))
        saved: list[Any] = []
        self.forms, self.result_at = forms, -1
        for value in op.save(forms, inputs, outputs):
            if isinstance(value, core.Tensor):
                if value is outputs[0]:  # its history would make a cycle
                    self.result_at, value = len(saved), value.alias()
                value = Saved(value)
            saved.append(value)
        self.saved = saved

    def pull(self, gradient: Tensor, wanted: Wanted, retain: bool) -> Gradients:
        op, saved, wanted = self.backward, self.take_saved(retain), wanted or self.forms
        second_order = context.grad_enabled
        values = []  # every op's gradient comes this way, and a comprehension would cost a call
        for each in saved if second_order else saved[: op.second_order_from]:
            values.append(each.load(self) if type(each) is Saved else each)
        if second_order and self.result_at >= 0:
            values[self.result_at] = with_history(values[self.result_at], self)
        gradients = op.backward(gradient, wanted, *values)
        for at, dx in enumerate(gradients):
            if dx is not None and wanted[at] and (dx.shape, dx.dtype) != (form := self.forms[at]):
                gradients[at] = dx.sum_to_size(form[0]).to(form[1])
        return gradients


def unexportable(what: str) -> NotImplementedError:
    return NotImplementedError(f"export_onnx: {what} cannot be exported.")

"""A model's forward pass as a list of primitives, each with the values that it reads and makes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pycnn.core import Tensor, host
from pycnn.core.context import no_grad, setting
from pycnn.core.precision import precision
from pycnn.core.primitives.base import Primitive, unexportable
from pycnn.core.primitives.views import Detach, View
from pycnn.core.random import get_rng_state, set_rng_state
from pycnn.core.storage import Storage
from pycnn.dtypes import Array, DType
from pycnn.nn import Module
from pycnn.problems import Shape


class Value(NamedTuple):
    name: str
    shape: Shape
    dtype: DType


class Step(NamedTuple):
    op: Primitive
    inputs: list[Any]  # each a Value, a number or None
    outputs: list[Value]
    inverse: bool = False  # it carries a write to a view back to the tensor that was viewed


class Trace:
    """The `Tracer` of pycnn.core.primitives.base. A change in place makes a new value."""

    def __init__(self, model: Module, x: Tensor) -> None:
        self.steps: list[Step] = []
        self.constants: dict[str, Array] = {}
        self._keys = {_identity(each): key for key, each in model.state_dict().items()}
        self._values = {x: Value("input", x.shape, x.dtype)}  # of tensors that are not views
        self._views: dict[Tensor, tuple[View, Tensor]] = {}
        self._viewed: dict[tuple[View, Value], Value] = {}
        self._varying = {x.root}  # what depends on the input

    def value(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return None if isinstance(x, Storage) else x
        if x in self._views:
            op, source = self._views[x]
            if (key := (op, self.value(source))) not in self._viewed:
                self._viewed[key] = self._step(op, [key[1]], [x])[0]
            return self._viewed[key]
        if x not in self._values:
            if x.root in self._varying:
                raise unexportable("a tensor that was made other than by pycnn's ops")
            name = self._keys.get(_identity(x), f"constant{len(self.constants)}")
            with setting("tracer", None):
                self.constants[name] = host.read(x)
            self._values[x] = Value(name, x.shape, x.dtype)
        return self._values[x]

    def _step(
        self, op: Primitive, inputs: list[Any], results: Sequence[Any], inverse: bool = False
    ) -> list[Value]:
        number = len(self.steps)
        outputs = [Value(f"value{number}_{at}", x.shape, x.dtype) for at, x in enumerate(results)]
        self.steps.append(Step(op, inputs, outputs, inverse))
        return outputs

    def _follow(self, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        if any(isinstance(x, Tensor) and x.root in self._varying for x in inputs):
            self._varying.update(x.root for x in results)

    def add(self, op: Primitive, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if isinstance(op, View):
            self._views[outputs[0]] = op, inputs[0]
            return
        results = [each for each in outputs if isinstance(each, Tensor)]
        values = self._step(op, list(map(self.value, inputs)), results)
        self._values.update(zip(results, values, strict=True))
        self._follow(inputs, results)

    def overwrite(self, op: Primitive, inputs: Sequence[Any], target: Tensor) -> None:
        if any(target.root is root for root, *_ in self._keys):
            raise unexportable("a change to the model's own state")
        (value,) = self._step(op, list(map(self.value, inputs)), [target])
        self._follow(inputs, [target])
        while target in self._views:
            view, target = self._views[target]
            (value,) = self._step(view, [value, self.value(target)], [target], inverse=True)
        self._values[target] = value

    def replace(self, tensor: Tensor, data: Tensor) -> None:
        old = tensor.alias()  # its views stay with the old data
        self._views = {
            (old if x is tensor else x): (op, old if source is tensor else source)
            for x, (op, source) in self._views.items()
        }
        if tensor in self._values:
            self._values[old] = self._values.pop(tensor)
        self._views[tensor] = Detach(), old if data is tensor else data

    def read(self, tensor: Tensor) -> None:
        if tensor.root in self._varying:
            raise unexportable("reading on the host a value that depends on the input")

    def depends_on_input(self, x: object) -> bool:
        return isinstance(x, Tensor) and x.root in self._varying


def _identity(x: Tensor) -> tuple[Any, ...]:
    return x.root, x.layout, x.shape


def trace(model: Module, example: Tensor, batch: int) -> tuple[Trace, Value]:
    """Runs the model on that many copies of the example's first input."""
    x = example.detach()[:1].repeat(batch, *[1] * (example.ndim - 1))
    tracer, generators = Trace(model, x), get_rng_state(x.device)
    with no_grad(), setting("tracer", tracer), precision("float32"):
        y = model(x)
    if not get_rng_state(x.device).equal(generators):
        set_rng_state(generators, x.device)
        raise unexportable("a model that draws random numbers in eval mode, as dropout does,")
    if not tracer.depends_on_input(y):
        raise ValueError("export_onnx: the model must return one tensor, computed from its input.")
    return tracer, tracer.value(y)

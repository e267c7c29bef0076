"""Layers and training steps, written once for pycnn and PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from pycnn.bench.cases import Case, Layer, Setup
from pycnn.bench.nets import TrainingStep
from pycnn.dtypes import Array, float32
from pycnn.reference import Values

# Low enough that a long race on one batch does not drive the gradients to zero.
_RATE = 1e-4
_CHECKED_STEPS = 3

# For each output, the parts of it that are checked.
Results = dict[str, list[Array]]


class Library(ABC):
    """What differs between the libraries, in one of their modes."""

    nn: Any

    def __init__(self, setup: Setup, mode: str) -> None:
        self.setup = setup
        self.mode = mode

    @abstractmethod
    def tensor(self, array: Array, requires_grad: bool = False) -> Any: ...

    @abstractmethod
    def array(self, tensor: Any) -> Array: ...

    @abstractmethod
    def place(self, model: Any) -> Any:
        """The model on the device."""

    @abstractmethod
    def adam(self, model: Any, rate: float) -> Any: ...

    @abstractmethod
    def precision(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def whole(self, workload: Callable[..., Any], *inputs: Any) -> Callable[[], Any]:
        """A workload that runs forward and backward, bound to its inputs."""

    @abstractmethod
    def seconds(self, work: Callable[[], object]) -> float: ...

    @abstractmethod
    def gpu_bytes(self) -> int:
        """What the library's pool holds of the GPU's memory."""

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The part of a workload that is differentiated."""
        return function

    def conv_options(self) -> dict[str, Any]:
        return {}


class Workload(NamedTuple):
    run: Callable[[], Any]
    results: Results


def checked(library: Library, case: Case, values: Values) -> Workload:
    """A layer or step that has run, with what it gave."""
    if isinstance(case, Layer):
        return _layer(library, case, values)
    assert isinstance(case, TrainingStep)
    return _step(library, case, values)


def _layer(library: Library, case: Layer, values: Values) -> Workload:
    def images(name: str, array: Array, requires_grad: bool) -> Any:
        return library.tensor(case.enlarged(name, array).transpose(0, 3, 1, 2), requires_grad)

    functional, window = library.nn.functional, case.shape.window
    x, dy = images("x", values["x"], True), images("dy", values["dy"], False)
    leaves = {"dx": x, "dw": images("w", values["w"].astype(float32), True)}
    if case.block:
        leaves["db"] = library.tensor(values["bias"], True)
    geometry = {
        "stride": tuple(axis.stride for axis in window),
        "padding": tuple(axis.pad for axis in window),
        "dilation": tuple(axis.dilation for axis in window),
        "groups": case.shape.groups,
    } | library.conv_options()

    @library.forward
    def forward(*tensors: Any) -> Any:
        y = functional.conv2d(*tensors, **geometry)
        return functional.max_pool2d(functional.relu(y), 2) if case.block else y

    def passes() -> tuple[Any, ...]:
        for leaf in leaves.values():
            leaf.grad = None
        with library.precision():
            y = forward(*leaves.values())
        y.backward(dy)
        return y.detach(), *(leaf.grad for leaf in leaves.values())

    run = library.whole(passes)
    outputs = dict(zip(("y", *leaves), map(library.array, run()), strict=True))
    stored = {name: a.transpose(0, 2, 3, 1) if a.ndim == 4 else a for name, a in outputs.items()}
    return Workload(run, {name: case.ends(name, each) for name, each in stored.items()})


def _step(library: Library, case: TrainingStep, values: Values) -> Workload:
    """Libraries draw different dropout masks, so the losses come from a twin with no dropout."""
    model = loaded(library, case, values)
    dropouts = [each for each in model.modules() if isinstance(each, library.nn.Dropout)]
    for dropout in dropouts:
        dropout.p = 0.0
    run = training_step(library, model, values)
    losses = np.array([run().item() for _ in range(_CHECKED_STEPS)])
    if dropouts:
        run = training_step(library, loaded(library, case, values), values)
        run()  # compiles, if it is to
    return Workload(run, {"loss": [losses], "progress": [losses[0] - losses[1:]]})


def loaded(library: Library, case: TrainingStep, values: Values) -> Any:
    model = library.place(case.net.build(library.nn))
    model.load_state_dict({name: library.tensor(values[name]) for name in model.state_dict()})
    return model


def training_step(library: Library, model: Any, values: Values) -> Callable[[], Any]:
    optimiser = library.adam(model, _RATE)
    cross_entropy = library.nn.functional.cross_entropy
    loss_of = library.forward(lambda x, labels: cross_entropy(model(x), labels))

    def step(x: Any, labels: Any) -> Any:
        optimiser.zero_grad()
        with library.precision():
            loss = loss_of(x, labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return library.whole(step, library.tensor(values["x"]), library.tensor(values["labels"]))

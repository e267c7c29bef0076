"""Running a function on stand-ins, to learn its problems without solving any."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from pycnn.backends import Device
from pycnn.compile.graph import Buffer, Graph
from pycnn.compile.guard import Guard
from pycnn.compile.trees import is_trained, mapped
from pycnn.core import Tensor, tape
from pycnn.core.context import setting
from pycnn.core.precision import WeightCopy
from pycnn.core.recorder import NotRecordable
from pycnn.core.storage import Storage
from pycnn.problems import Problem


class _StandIn(Storage):
    __slots__ = ()

    def __init__(self, device: Device) -> None:
        super().__init__(device, None)  # type: ignore[arg-type]
        del self.memory

    def __getattr__(self, name: str) -> NoReturn:
        if name != "memory":
            raise AttributeError(name)
        raise NotRecordable("This tensor has no values: it is left over from a failed recording.")


def _cross_boundary(gradient: Tensor) -> NoReturn:
    raise NotRecordable(
        "Gradients cannot pass into or out of a compiled function. "
        "Compile the whole step, with the forward pass, the loss and backward() inside it."
    )


def with_boundary(tensor: Tensor) -> Tensor:
    """Gives a tensor a history that explains, if backward reaches it, why it ends there."""
    tensor.grad_fn, tensor._requires_grad = tape.Node("compile", (), _cross_boundary), True
    return tensor


def _opaque(argument: Any) -> Any:
    return None if isinstance(argument, Tensor | tuple | list | dict) else argument


class Result:
    """A tensor that a replay leaves in one of its temporaries."""

    def __init__(self, buffer: Buffer, tensor: Tensor) -> None:
        self.buffer, self.shape, self.dtype = buffer, tensor.shape, tensor.dtype
        self.layout = tensor.layout
        self.size = tensor.layout.size if tensor.layout else tensor.numel()
        self.tracked = tensor.requires_grad


class Recording:
    """The `Recorder` of pycnn.core.recorder, and after `record`, all that it found."""

    def __init__(self, hurried: bool) -> None:
        self.graph, self.guard = Graph(), Guard(self._is_local)
        self.device: Device | None = None
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self.weight_copies: dict[WeightCopy, Storage] = {}
        self.dense_copies: dict[Any, Storage] = {}
        self.outside: dict[Storage, Buffer] = {}
        self.inputs: list[Buffer] = []  # the arguments, then the gradients of `found_grads`
        self.found_grads: list[Tensor] = []  # leaves whose earlier gradient is used
        self.changed_inputs: dict[int, Result] = {}
        self.grads: dict[Tensor, Any] = {}  # the new `grad` of leaves: a Result, a tensor or None
        self.returned: Any = None
        self.escaped: dict[Buffer, Storage] = {}  # stand-ins that the function left somewhere
        self._stand_ins: WeakKeyDictionary[Storage, Buffer] = WeakKeyDictionary()
        self._given: list[Tensor] = []
        self._seen_grads: dict[Tensor, Tensor | None] = {}
        self._aliases: set[Tensor] = set()
        self._hurried = hurried  # one of a series, so a full garbage collection costs too much

    def record(self, function: Callable[..., Any], args: Any, options: Any) -> None:
        # A container among the arguments is part of the signature; what else they hold is not.
        self.guard.explore(
            function, *map(_opaque, args), **{k: _opaque(v) for k, v in options.items()}
        )
        args, options = mapped((args, options), Tensor, self._argument)
        with setting("recorder", self):
            self.returned = mapped(function(*args, **options), Tensor, self._result)
        self.grads = {leaf: mapped(grad, Tensor, self._result) for leaf, grad in self.grads.items()}
        self.changed_inputs = {
            at: self._result(given)
            for at, given in enumerate(self._given)
            if given.root.version or self._stand_ins[given.root] is not self.inputs[at]
        }
        del args, options, self._given, self._seen_grads, self._aliases
        self.dense_copies.clear()
        self.guard.seal()
        if self._stand_ins:
            gc.collect(1 if self._hurried else 2)  # a dead cycle must not pass for an escape
        self.escaped = {buffer: storage for storage, buffer in self._stand_ins.items()}
        self.graph.results.update(self.escaped)

    def _argument(self, tensor: Tensor) -> Tensor:
        return tensor if is_trained(tensor) else self._input(tensor)

    def _input(self, tensor: Tensor) -> Tensor:
        given = tensor.like(self.allocate(tensor.device, tensor.numel() * tensor.dtype.itemsize))
        self._given.append(with_boundary(given) if tensor._requires_grad else given)
        self.inputs.append(self._stand_ins[given.storage])
        self.graph.inputs.add(self.inputs[-1])
        return given

    def _result(self, tensor: Tensor) -> Any:
        if (buffer := self._stand_ins.get(tensor.root)) is None:
            return tensor
        self.graph.results.add(buffer)
        return Result(buffer, tensor)

    def _use(self, device: Device) -> None:
        if self.device not in (None, device):
            raise NotRecordable(
                f"A compiled function works on one device, but this one uses {self.device} and "
                f"{device}. Move its arguments there first."
            )
        self.device = device

    def _is_local(self, tensor: Tensor) -> bool:
        return tensor.root in self._stand_ins or tensor in self._aliases

    def allocate(self, device: Device, nbytes: int) -> Storage:
        self._use(device)
        storage = _StandIn(device)
        self._stand_ins[storage] = Buffer(nbytes)
        return storage

    def add(self, problem: Problem, device: Device, storages: Sequence[Storage]) -> None:
        self._use(device)
        buffers = {}
        for operand, storage in zip(problem.operands, storages, strict=True):
            buffer = self._stand_ins.get(storage) or self.outside.get(storage)
            if buffer is None:
                buffer = self.outside[storage] = Buffer(storage.pinned().nbytes, storage)
            elif operand.access == "write" and buffer.outside is None:
                # A new buffer for each new value lets the rules see through ops done in place.
                buffer = self._stand_ins[storage] = Buffer(buffer.nbytes)
            buffers[operand.name] = buffer
        self.graph.append(problem, buffers)

    def has_written(self, storage: Storage) -> bool:
        buffer = self.outside.get(storage)
        return storage in self._stand_ins or bool(buffer and buffer.writers)

    def watch(self, *things: object) -> None:
        for thing in things:
            self.guard.watch(thing)

    def alias(self, original: Tensor, alias: Tensor) -> None:
        if original.root not in self._stand_ins:
            self.guard.watch(original)
            self._aliases.add(alias)

    def require(self, condition: Callable[[], bool]) -> None:
        self.guard.conditions.append(condition)

    def get_grad(self, leaf: Tensor) -> Tensor | None:
        if self._is_local(leaf):
            return leaf._grad
        if leaf in self.grads:
            return self.grads[leaf]
        if leaf not in self._seen_grads:
            self.guard.watch(leaf)
            bare = leaf._grad is None
            self.require(lambda: (leaf._grad is None) == bare)
            self._seen_grads[leaf] = None if leaf._grad is None else self._input(leaf._grad)
            self.found_grads += [] if bare else [leaf]
        return self._seen_grads[leaf]

    def set_grad(self, leaf: Tensor, grad: Tensor | None) -> None:
        if self._is_local(leaf):
            leaf._grad = grad
        else:
            self.grads[leaf] = grad

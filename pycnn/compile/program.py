"""A recording, fused and bound to memory, and what happens around each replay of it."""

from typing import Any

from pycnn.backends import Call, Memory
from pycnn.compile.arena import Arena, place
from pycnn.compile.graph import Buffer
from pycnn.compile.recording import Recording, Result, with_boundary
from pycnn.compile.rules import fuse
from pycnn.compile.trees import mapped
from pycnn.core import Tensor
from pycnn.core.recorder import NotRecordable
from pycnn.core.storage import Storage, copying, raise_early
from pycnn.dtypes import uint8
from pycnn.problems.base import FAULT


class Program:
    def __init__(self, recording: Recording, arena: Arena) -> None:
        self.recording, self.arena, self.device = recording, arena, arena.device
        self.guard = recording.guard
        graph = recording.graph
        fuse(graph)
        offsets, self.arena_bytes = place(graph)
        memory = arena.reserve(self.arena_bytes)
        self._memory = {buffer: memory[at : at + buffer.nbytes] for buffer, at in offsets.items()}
        self.calls = [
            Call(step.problem, tuple(map(self._memory_of, step.buffers.values()))) for step in graph
        ]
        self._replay = self.device.sequence(self.calls) if self.calls else lambda: None
        self.changed = {storage for storage, buffer in recording.outside.items() if buffer.writers}
        self._can_fault = any(FAULT in call.problem.operands for call in self.calls)
        self._kept_copies = [
            (weight_copy, master)
            for weight_copy, master in recording.weight_copies.items()
            if weight_copy.version == master.version
        ]
        self._fresh = True

    def _memory_of(self, buffer: Buffer) -> Memory:
        return self._memory[buffer] if buffer.outside is None else buffer.outside.memory

    def __call__(self, arguments: list[Tensor]) -> Any:
        recording = self.recording
        repeated, self._fresh = not self._fresh, False
        inputs: list[Any] = arguments + [leaf._grad for leaf in recording.found_grads]
        self._require_apart(inputs)
        for hook in recording.before if repeated else ():
            hook()
        self._prepare(inputs)
        self._replay()
        returned = self._publish(inputs)
        for hook in recording.after if repeated else ():
            hook()
        if self._can_fault:
            raise_early(self.device)
        return returned

    def _require_apart(self, inputs: list[Tensor]) -> None:
        """A replay works on copies of its inputs, so it would miss a change by another name."""
        storages = [tensor.root for tensor in inputs]
        written = [storages[at] for at in self.recording.changed_inputs]
        if not self.changed.isdisjoint(storages) or any(
            storage in self.recording.outside or storages.count(storage) > 1 for storage in written
        ):
            raise NotRecordable(
                "A compiled function changes a tensor in place that it reaches in two ways, one of "
                "them as an argument. Pass a clone(), or leave that argument out."
            )

    def _prepare(self, inputs: list[Tensor]) -> None:
        recording = self.recording
        for leaf in recording.grads:
            leaf._grad = None  # so that only a gradient held elsewhere has to move out
        self.arena.reclaim()
        for weight_copy, master in recording.weight_copies.items():
            weight_copy.refresh(master)
        for prepare in recording.graph.preparations:
            prepare()
        for tensor, buffer in zip(inputs, recording.inputs, strict=True):
            if (memory := self._memory.get(buffer)) is not None:
                self._copy(tensor, tensor.storage.memory, memory)

    def _copy(self, form: Tensor | Result, source: Memory, target: Memory) -> None:
        self.device.run(
            copying(
                form.size if isinstance(form, Result) else form.numel(), form.dtype, form.dtype
            ),
            source,
            target,
        )

    def _publish(self, inputs: list[Tensor]) -> Any:
        recording, device = self.recording, self.device
        for storage in self.changed:
            storage.version += 1
        for weight_copy, master in self._kept_copies:
            weight_copy.version = master.version

        homes = dict(recording.escaped)
        for buffer, storage in homes.items():
            storage.memory = device.allocate(buffer.nbytes)
            device.run(copying(buffer.nbytes, uint8, uint8), self._memory[buffer], storage.memory)
        for at, result in recording.changed_inputs.items():
            homes[result.buffer] = storage = inputs[at].storage
            self._copy(result, self._memory[result.buffer], storage.memory)
            storage.written()
        for leaf, grad in recording.grads.items():
            if isinstance(grad, Result):
                if (buffer := grad.buffer) not in homes:
                    homes[buffer] = self.arena.lend(self._memory[buffer], grad.dtype)
                grad = Tensor(homes[buffer], grad.shape, grad.dtype, grad.layout)
            leaf._grad = grad

        def fetch(result: Result) -> Tensor:
            if (buffer := result.buffer) not in homes:
                homes[buffer] = Storage(device, device.allocate(buffer.nbytes))
                self._copy(result, self._memory[buffer], homes[buffer].memory)
            tensor = Tensor(homes[buffer], result.shape, result.dtype, result.layout)
            return with_boundary(tensor) if result.tracked else tensor

        return mapped(recording.returned, Result, fetch)

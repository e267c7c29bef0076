"""A trace, fused and placed in memory; and the two ways to run it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet, ref

from pycnn.backends import Call, Device, Memory
from pycnn.backends.cpu import CpuDevice
from pycnn.backends.device import Slots
from pycnn.compile import faults
from pycnn.compile.absorbing import absorb_copies
from pycnn.compile.arena import Arena, place
from pycnn.compile.branching import update_early
from pycnn.compile.graph import Buffer, Graph, Step
from pycnn.compile.packing import DerivedWeights, Packing, pack_weights
from pycnn.compile.rules import fuse
from pycnn.compile.scalars import Scalars
from pycnn.compile.trace import FAULT_RECORD, Ends, Trace
from pycnn.core.storage import Storage, raise_early
from pycnn.problems.base import FAULT

_MAX_PROGRAMS = 64
FORWARD, BACKWARD = range(2)


class Program:
    """It names no storage and no changing number, so it serves every trace of one outline."""

    def __init__(self, trace: Trace, ends: Ends, varying: Collection[int], arena: Arena) -> None:
        self.device, self.arena, self.varying = trace.device, arena, varying
        fixed = {FAULT_RECORD, *trace.outside.values()}.difference(ends.inputs)
        self.buffers = [Buffer(form[0], at in fixed) for at, form in enumerate(trace.forms)]
        self.fault = self.buffers[FAULT_RECORD]
        self.scalars = Scalars(self.device, [problem for problem, _ in trace.steps], varying)
        state = {self.buffers[number] for number in trace.written}
        graph = self.graph = self._graph(trace, ends, state)
        fuse(graph)
        if self.device.type != "cpu":
            absorb_copies(graph)
            update_early(graph)
        self.packings: list[Packing] = []
        if ends.inference and isinstance(self.device, CpuDevice):
            self.packings = pack_weights(graph, self.device)

        forward = [step for step in graph if step.at < graph.backward_from]
        backward = [step for step in graph if step.at >= graph.backward_from]
        self.can_fault = any(faults.can_fault(step.problem) for step in graph)
        self.passes = [
            faults.stages(steps, state) if self.device.type == "cpu" else [steps]
            for steps in (forward, backward)
        ]
        seeds = {self.buffers[number] for number in ends.seeds}
        # What the backward pass reads but does not make.
        self.saved = {
            buffer: operand.dtype
            for step in backward
            for operand, buffer in step.operands()
            if buffer not in seeds and all(w.at < graph.backward_from for w in buffer.writers)
        }
        graph.results.update(buffer for buffer in self.saved if not buffer.outside)

    def _graph(self, trace: Trace, ends: Ends, state: set[Buffer]) -> Graph:
        graph, at_risk = Graph(self.device), False
        graph.inputs.update(self.buffers[number] for number in ends.inputs + ends.seeds)
        graph.results.update(self.buffers[number] for number in ends.results)
        graph.results.update(graph.inputs & state)
        for at, (problem, numbers) in enumerate(trace.steps):
            if at == ends.backward_from:
                graph.backward_from = len(graph)
            operands = list(zip(problem.operands, numbers, strict=True))
            buffers = {operand.name: self.buffers[number] for operand, number in operands}
            changes = any(op.access != "read" and n in trace.written for op, n in operands)
            problem, scalars = self.scalars.substitute(at, problem)
            if at_risk and changes and self.device.type != "cpu":
                problem = faults.skipped_on_fault(problem)
            graph.append(problem, buffers | scalars | {FAULT.name: self.fault})
            at_risk |= faults.can_fault(problem)
        return graph

    @cached_property
    def whole_layout(self) -> tuple[dict[Buffer, int], int]:
        return place(self.graph, branched=self.device.type != "cpu")

    @cached_property
    def inner_layout(self) -> tuple[dict[Buffer, int], int]:
        return place(self.graph, self.graph.inputs | self.graph.results)

    def is_movable(self, buffer: Buffer) -> bool:
        """Whether a replay can use an input or a result where it lies, at any address."""
        if buffer in self.saved:
            return False  # a backward pass reads the arena
        return bool(
            buffer.readers and not buffer.writers if buffer in self.graph.inputs else buffer.writers
        )

    def in_arena(self, layout: tuple[dict[Buffer, int], int]) -> dict[Buffer, Memory]:
        offsets, nbytes = layout
        memory = self.arena.reserve(nbytes)
        return {buffer: memory[at : at + buffer.nbytes] for buffer, at in offsets.items()}

    def resolve(self, given: Mapping[int, Storage]) -> tuple[dict[Buffer, Storage], DerivedWeights]:
        """The storage of each buffer outside the arena, and the derived weights among them."""
        storages = {self.buffers[at]: each for at, each in given.items()} | self.scalars.storages
        folded = [folding.of(storages) for folding in self.graph.foldings]
        for folding, made in zip(self.graph.foldings, folded, strict=True):
            storages |= {folding.w: made.w.root, folding.bias: made.bias.root}
        packed = [packing.of(storages) for packing in self.packings]
        for packing, weights in zip(self.packings, packed, strict=True):
            storages.update(zip(packing.results.values(), weights.results, strict=True))
        self.last_given = {buffer: ref(storage) for buffer, storage in storages.items()}
        return storages, DerivedWeights([*folded, *packed])

    def calls(self, steps: Sequence[Step], memory: Mapping[Buffer, Memory]) -> list[Call]:
        if self.can_fault:
            memory = {**memory, self.fault: self.device.fault}
        return [
            Call(step.problem, tuple([memory[each] for each in step.buffers.values()]))
            for step in steps
        ]

    def run(self, given: Mapping[int, Storage], constants: Sequence[float]) -> None:
        """Launches the steps one by one, with the inputs and results where they lie."""
        self.arena.reclaim()
        storages, derived = self.resolve(given)
        derived.refresh()
        self.scalars.send(constants)
        memory = self.in_arena(self.inner_layout)
        memory.update((buffer, storage.memory) for buffer, storage in storages.items())
        for stage in self.passes[FORWARD]:
            for problem, buffers in self.calls(stage, memory):
                self.device.run(problem, *buffers)
            if self.can_fault:
                raise_early(self.device)


class Binding:
    """A program that replays as one unit, with all addresses built in but the `movable` ones."""

    def __init__(
        self, program: Program, outside: dict[int, Storage], movable: list[Buffer]
    ) -> None:
        self.program, self.outside, self.movable = program, outside, movable
        self.storages, self.derived = program.resolve(outside)
        self.unbind()
        program.arena.bindings.add(self)

    def unbind(self) -> None:
        self.memory: dict[Buffer, Memory] = {}
        # Each thread has a fault record of its own, whose address is built in too.
        self._sequences = threading.local() if self.program.can_fault else SimpleNamespace()

    def bind(self) -> dict[Buffer, Memory]:
        if not self.memory:
            pinned = {buffer: storage.pinned() for buffer, storage in self.storages.items()}
            self.memory = self.program.in_arena(self.program.whole_layout) | pinned
        return self.memory

    def run(
        self, constants: Sequence[float], part: int = FORWARD, moved: Sequence[Memory] = ()
    ) -> None:
        program = self.program
        known: Any = self._sequences.__dict__
        if (sequences := known.get(part)) is None:
            sequences = known[part] = self._sequence(part)
        self.derived.refresh()
        if program.varying:
            program.scalars.send(constants)
        for sequence in sequences:
            sequence(*moved)

    def _sequence(self, part: int) -> list[Callable[..., None]]:
        program, device, actions = self.program, self.program.device, []
        for stage in filter(None, program.passes[part]):
            movable = [_slots(stage, buffer) for buffer in self.movable if part == FORWARD]
            actions.append(device.branched_sequence(program.calls(stage, self.memory), movable))
            if device.type == "cpu" and any(faults.can_fault(step.problem) for step in stage):
                actions.append(lambda *moved: device.raise_faults())
        return actions


def _slots(steps: Sequence[Step], buffer: Buffer) -> Slots:
    return [
        (call, operand)
        for call, step in enumerate(steps)
        for operand, each in enumerate(step.buffers.values())
        if each is buffer
    ]


class Programs:
    """A function's programs by their traces. Whoever uses one holds the lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.made = 0
        self.latest: Program | None = None
        self._arenas: dict[Device, Arena] = {}
        self._known: dict[object, tuple[Program, list[float]]] = {}
        _all.add(self)

    def find(self, trace: Trace, ends: Ends) -> tuple[Program, list[float]]:
        """The program, and the numbers to give it. Those that have ever changed are operands."""
        outline, constants = trace.split_constants()
        key = outline, ends
        program, first = self._known.pop(key, (None, constants))
        varying = {at for at, (a, b) in enumerate(zip(first, constants, strict=True)) if a != b}
        if program is None or not varying.issubset(program.varying):
            if trace.device not in self._arenas:
                self._arenas[trace.device] = Arena(trace.device)
            varying.update(program.varying if program else ())
            program = Program(trace, ends, varying, self._arenas[trace.device])
            self.made += 1
        self._known[key] = program, first
        if len(self._known) > _MAX_PROGRAMS:
            del self._known[next(iter(self._known))]
        self.latest = program
        return program, constants


_all: WeakSet[Programs] = WeakSet()


def _unlock_all() -> None:
    """A forked child does not have the thread that would release a lock."""
    for programs in _all:
        programs.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_all)

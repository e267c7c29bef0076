"""A recorded function: problems in order, and the buffers that pass between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

from pycnn.backends import Device
from pycnn.problems import Operand, Problem
from pycnn.problems.base import FAULT


class Buffer:
    """A temporary, or else a storage `outside` the function, which is used where it lies."""

    __slots__ = ("nbytes", "outside", "readers", "writers")

    def __init__(self, nbytes: int, outside: bool = False) -> None:
        self.nbytes = nbytes
        self.outside = outside
        self.readers: list[Step] = []
        self.writers: list[Step] = []  # a step that updates the buffer is in both lists


class Step:
    __slots__ = ("at", "buffers", "problem")

    def __init__(self, at: int, problem: Problem, buffers: Mapping[str, Buffer]) -> None:
        self.at = at
        self.problem: Any = problem
        self.buffers = {operand.name: buffers[operand.name] for operand in problem.operands}

    def __getitem__(self, name: str) -> Buffer:
        return self.buffers[name]

    def operands(self) -> Iterator[tuple[Operand, Buffer]]:
        return zip(self.problem.operands, self.buffers.values(), strict=True)

    def lists(self) -> Iterator[list[Step]]:
        """The lists of readers and of writers in which this step belongs."""
        for operand, buffer in self.operands():
            if operand.access != "write":
                yield buffer.readers
            if operand.access != "read":
                yield buffer.writers


def solves(step: Step | None, kind: Any) -> bool:
    return step is not None and isinstance(step.problem, kind)


class Graph:
    """Each step keeps its place. A rule puts new steps in the places of those it removes."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._places: list[Step | None] = []
        self.inputs: set[Buffer] = set()  # temporaries that are filled before a replay
        self.results: set[Buffer] = set()  # and those that are read after it
        self.foldings: list[Any] = []  # weights that are worked out ahead of the steps
        self.backward_from: float = inf  # the steps from this place on run later, on their own

    def __iter__(self) -> Iterator[Step]:
        return (step for step in self._places if step is not None)

    def __len__(self) -> int:
        return len(self._places)

    def before(self, step: Step | None) -> Iterator[Step]:
        """Backwards from a step, or from the end."""
        places = reversed(range(step.at if step else len(self)))
        return filter(None, map(self._places.__getitem__, places))

    def append(self, problem: Problem, buffers: Mapping[str, Buffer]) -> None:
        self._places.append(None)
        self._put(Step(len(self._places) - 1, problem, buffers))

    def insert(self, at: int, problem: Problem, buffers: Mapping[str, Buffer]) -> None:
        """Makes a new place, by moving on the steps from that one."""
        for later in filter(None, self._places[at:]):
            later.at += 1
        self.backward_from += at <= self.backward_from
        self._places.insert(at, None)
        self._put(Step(at, problem, buffers))

    def _put(self, step: Step) -> None:
        self._places[step.at] = step
        for steps in step.lists():
            steps.append(step)

    def remove(self, step: Step) -> None:
        self._places[step.at] = None
        for steps in step.lists():
            steps.remove(step)

    def replace(self, step: Step, problem: Problem, buffers: Mapping[str, Buffer]) -> Step:
        self.remove(step)
        self._put(new := Step(step.at, problem, buffers))
        return new

    def maker(self, buffer: Buffer) -> Step | None:
        """The step that gives a temporary its one and only value."""
        if buffer.outside or buffer in self.inputs or len(buffer.writers) != 1:
            return None
        return None if buffer.writers[0] in buffer.readers else buffer.writers[0]

    def sole_maker(self, buffer: Buffer, *readers: Step) -> Step | None:
        """The maker of a value that nothing but these steps will see."""
        hidden = buffer not in self.results and set(buffer.readers) <= set(readers)
        return self.maker(buffer) if hidden else None

    def are_apart(self, first: Step, second: Step) -> bool:
        """Whether other code runs between the two, and may change what lies outside."""
        return first.at < self.backward_from <= second.at

    def can_delay(self, step: Step, until: Step, overwriting: bool = False) -> bool:
        """Whether the steps before `until` neither change a step's operands nor await it.

        Only a Map may write what it reads, so `until` must not either, unless `overwriting`.
        """
        if self.are_apart(step, until):
            return False
        for operand, buffer in step.operands():
            rivals = buffer.writers + ([] if operand.access == "read" else buffer.readers)
            if buffer.outside and operand.access != "read":  # a bad index would stop this write
                between = filter(None, self._places[step.at : until.at])
                rivals += [each for each in between if FAULT in each.problem.operands]
            if any(step.at < rival.at < until.at for rival in rivals):
                return False
        return overwriting or not any(until in buffer.writers for buffer in step.buffers.values())

    def can_repeat(self, step: Step, later: Step) -> bool:
        """Whether a later step finds all that a step read as it was."""
        for operand, buffer in step.operands():
            if operand.access == "read":
                exposed = self.are_apart(step, later) and not self.sole_maker(
                    buffer, *buffer.readers
                )
                if exposed or any(step.at <= writer.at < later.at for writer in buffer.writers):
                    return False
        return True

    def drop_dead_steps(self) -> None:
        for step in reversed(list(self)):
            changed = [buffer for operand, buffer in step.operands() if operand.access != "read"]
            if not any(self.matters(buffer, step) for buffer in changed):
                self.remove(step)

    def matters(self, buffer: Buffer, after: Step) -> bool:
        """Whether anything may read the buffer after that step."""
        kept = buffer.outside or buffer in self.results
        return kept or any(reader.at > after.at for reader in buffer.readers)

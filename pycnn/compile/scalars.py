"""Python numbers that change between calls, kept on the device so that no plan depends on them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pycnn.backends import Device
from pycnn.compile.graph import Buffer
from pycnn.core.storage import Storage
from pycnn.dtypes import DType
from pycnn.problems import Map, Problem, View


class Scalars:
    """One array for each type of arithmetic, so that a number is rounded as a constant would be."""

    def __init__(self, device: Device, problems: Sequence[Problem], varying: Collection[int]):
        self._places: dict[DType, list[int]] = {}  # among all the trace's constants
        self._by_step: dict[int, list[tuple[int, int]]] = {}  # the argument, and the array's index
        for place, (step, arg, dtype) in enumerate(_constants(problems)):
            if place in varying:
                places = self._places.setdefault(dtype, [])
                self._by_step.setdefault(step, []).append((arg, len(places)))
                places.append(place)
        sizes = {dtype: len(places) * dtype.itemsize for dtype, places in self._places.items()}
        self._buffers = {dtype: Buffer(nbytes, outside=True) for dtype, nbytes in sizes.items()}
        self.storages = {
            buffer: Storage(device, device.allocate(buffer.nbytes))
            for buffer in self._buffers.values()
        }
        self._sent: Sequence[float] | None = None

    def substitute(self, step: int, problem: Problem) -> tuple[Problem, dict[str, Buffer]]:
        """The problem with its changing numbers as operands, and the buffers of those."""
        if step not in self._by_step or not isinstance(problem, Map):
            return problem, {}
        args, dtype = list(problem.args), problem.arithmetic
        for arg, index in self._by_step[step]:
            args[arg] = View(dtype, len(self._places[dtype]), (0,) * len(problem.shape), index)
        buffers = {f"x{arg}": self._buffers[dtype] for arg, _ in self._by_step[step]}
        return replace(problem, args=tuple(args)), buffers

    def send(self, constants: Sequence[float]) -> None:
        if constants is not self._sent:
            for dtype, places in self._places.items():
                storage = self.storages[self._buffers[dtype]]
                with np.errstate(over="ignore"):
                    values = np.array([constants[place] for place in places], dtype)
                storage.device.write(storage.memory, values)
            self._sent = constants


def _constants(problems: Sequence[Problem]) -> Iterator[tuple[int, int, DType]]:
    for step, problem in enumerate(problems):
        if isinstance(problem, Map):
            for at, arg in enumerate(problem.args):
                if not isinstance(arg, View):
                    yield step, at, problem.arithmetic

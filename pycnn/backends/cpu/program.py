"""Turns plans into programs that the extension runs without returning to Python."""

import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from pycnn import _native
from pycnn.backends.arguments import LaunchError, Packer
from pycnn.backends.cpu.target import Launch, Plan
from pycnn.backends.device import Call, Slots
from pycnn.backends.plan import round_up
from pycnn.backends.signature import Address, CType, Span, Struct, parse
from pycnn.dtypes import Array
from pycnn.problems import Operand, Problem

# A buffer's number among the program's, or None if its address is known; then the byte offset.
Place = tuple[int | None, int]
_LENGTH = parse("i8").members[0]
_TABLES: list[Array] = []


def reusable_program(problem: Problem, plan: Plan, threads: int) -> _native.CpuProgram:
    """A program that takes the problem's operands each time it runs."""
    count = len(problem.operands)
    sizes = [operand.nbytes for operand in problem.operands]
    program = _native.CpuProgram(sizes, plan.workspace, threads)
    _add_plan(program, problem, plan, [(number, 0) for number in range(count)], workspace=count)
    return program


def bound_program(
    calls: Sequence[Call], plans: Mapping[Problem, Plan], movable: Sequence[Slots], threads: int
) -> _native.CpuProgram:
    """Several plans in one workspace. It takes the movable buffers, and has the rest built in."""
    memory: Any = [call.buffers for call in calls]
    places: list[list[Place]] = [[(None, each.ctypes.data) for each in row] for row in memory]
    sizes = [0] * len(movable)
    for number, slots in enumerate(movable):
        for call, operand in slots:
            places[call][operand], sizes[number] = (number, 0), memory[call][operand].nbytes
    workspace = max((plan.workspace for plan in plans.values()), default=0)
    program = _native.CpuProgram(sizes, workspace, threads)
    for (problem, _), own in zip(calls, places, strict=True):
        _add_plan(program, problem, plans[problem], own, workspace=len(movable))
    return program


def _add_plan(
    program: _native.CpuProgram, problem: Problem, plan: Plan, places: list[Place], workspace: int
) -> None:
    buffers = plan.buffers(problem)
    places = places + [(workspace, offset) for _, offset in plan.scratch_offsets()]
    for launch in plan.launches:
        packer, relative = _Packer(buffers), []
        packer.pack_launch(launch)
        for at, buffer, offset in packer.pointers:
            number, start = places[buffer]
            struct.pack_into("Q", packer.packed, at, start + offset)
            if number is not None:
                relative.append((at, number))
        program.add(launch.symbol, launch.threads, bytes(packer.packed), relative)


def accesses(launch: Launch, buffers: Sequence[Operand]) -> dict[str, bool]:
    """The buffers that a launch points to, and whether its kernel may write each."""
    packer = _Packer(buffers)
    packer.pack_launch(launch)
    return {buffers[at].name: buffers[at].name in packer.written for _, at, _ in packer.pointers}


@cache
def _parameters(symbol: str) -> tuple[CType, ...]:
    return parse(_native.signature(symbol)).members


@cache
def _kept(table: bytes) -> int:
    """The address of a copy that lasts. There is one for each expression that is ever run."""
    _TABLES.append(copy := np.frombuffer(table, np.uint8).copy())
    return copy.ctypes.data


class _Packer(Packer):
    """Lays arguments out as kernels/cpu/kernel.h unpacks them."""

    def __init__(self, buffers: Sequence[Operand]) -> None:
        super().__init__(buffers)
        self.written: set[str] = set()

    def _pack_pointer(self, kind: Address, at: int, pointer: Any, path: str) -> None:
        super()._pack_pointer(kind, at, pointer, path)
        if not kind.const:
            self.written.add(pointer.name)

    def pack_launch(self, launch: Launch) -> None:
        parameters = _parameters(launch.symbol)
        try:
            if len(launch.args) != len(parameters):
                raise LaunchError(f"it takes {len(parameters)} arguments, not {len(launch.args)}")
            for index, (kind, value) in enumerate(zip(parameters, launch.args, strict=True)):
                self._append(kind, value, f"args[{index}]")
        except LaunchError as error:
            raise LaunchError(f"Cannot launch {launch.symbol}: {error}.") from None

    def pack(self, kind: CType, at: int, value: Any, path: str) -> None:
        if isinstance(value, bytes):  # a constant table, which the kernel takes by its address
            struct.pack_into("Q", self.packed, at, _kept(value))
        else:
            super().pack(kind, at, value, path)

    def pack_struct(self, kind: Struct, at: int, value: Any, path: str) -> None:
        if not hasattr(value, "_fields"):
            raise LaunchError(f"{path} is a struct, so it must be a NamedTuple")
        super().pack_struct(kind, at, value, path)

    def _append(self, kind: CType, value: Any, path: str) -> None:
        if isinstance(kind, Span):
            self._append(_LENGTH, len(value), path)
            for index, item in enumerate(value):
                self._append(kind.item, item, f"{path}[{index}]")
        else:
            at = len(self.packed)
            self.packed += bytes(round_up(kind.size, 8))
            self.pack(kind, at, value, path)

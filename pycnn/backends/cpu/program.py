"""Turns plans into programs that the extension runs without returning to Python."""

import struct
from collections.abc import Sequence
from typing import Any

from pycnn import _native
from pycnn.backends.cpu.target import Launch, Plan, Span
from pycnn.backends.plan import Pointer
from pycnn.problems import Operand, Problem, Window
from pycnn.problems.sampling import CropRule

# A buffer's number among the program's, or None if its address is known; then the byte offset.
Place = tuple[int | None, int]


def reusable_program(problem: Problem, plan: Plan) -> _native.Program:
    """A program that takes the problem's operands each time it runs."""
    count = len(problem.operands)
    program = _native.Program([operand.nbytes for operand in problem.operands], plan.workspace)
    _add_plan(program, problem, plan, [(number, 0) for number in range(count)], workspace=count)
    return program


def bound_program(steps: Sequence[tuple[Problem, Plan, Sequence[int]]]) -> _native.Program:
    """A program of several plans in one workspace, each with its operands' addresses built in."""
    program = _native.Program([], max((plan.workspace for _, plan, _ in steps), default=0))
    for problem, plan, addresses in steps:
        _add_plan(program, problem, plan, [(None, address) for address in addresses], workspace=0)
    return program


def _add_plan(
    program: _native.Program, problem: Problem, plan: Plan, places: list[Place], workspace: int
) -> None:
    located = [*zip(problem.operands, places, strict=True)]
    located += [(buffer, (workspace, offset)) for buffer, offset in plan.scratch_offsets()]
    buffers = {operand.name: (operand, place) for operand, place in located}
    for launch in plan.launches:
        program.add(f"{launch.variant}/{launch.kernel}", launch.threads, *_packed(launch, buffers))


def _packed(
    launch: Launch, buffers: dict[str, tuple[Operand, Place]]
) -> tuple[bytes, list[tuple[int, int]]]:
    """The arguments as kernels/cpu/kernel.h unpacks them, and where the pointers among them are."""
    packed = bytearray()
    pointers: list[tuple[int, int]] = []

    def add(arg: Any) -> None:
        if isinstance(arg, Pointer):
            operand, (number, offset) = buffers[arg.name]
            if number is not None:
                pointers.append((len(packed), number))
            add(offset + arg.offset * operand.dtype.itemsize)
        elif isinstance(arg, Window | CropRule):  # shared with CUDA, so made of 32-bit integers
            values = (*arg.rows, *arg.cols) if isinstance(arg, Window) else arg
            packed.extend(struct.pack(f"{len(values)}i", *values))
        elif isinstance(arg, tuple):
            for item in (len(arg), *arg) if isinstance(arg, Span) else arg:
                add(item)
        else:
            packed.extend(
                struct.pack("d", arg) if isinstance(arg, float) else struct.pack("q", arg or 0)
            )

    add(launch.args)
    return bytes(packed), pointers

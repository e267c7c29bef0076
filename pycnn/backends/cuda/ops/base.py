"""What the planners of the memory-bound kernels share; kernels/cuda/flat.cuh is its other half."""

from functools import singledispatch
from math import gcd
from typing import Any

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.expression import with_definitions
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.dtypes import DType
from pycnn.problems import Operand, Problem

BLOCK = 256
PACK_BYTES = 16


@singledispatch
def plan(problem: Problem, arch: Arch) -> Plan:
    raise ValueError(f"The CUDA back end has no kernel for {type(problem).__name__}.")


def pack_width(dtype: DType, *counts: int) -> int:
    """The most elements in one access that divides all these extents, strides and offsets."""
    return gcd(PACK_BYTES // dtype.itemsize, *counts)


def index_type(problem: Problem, arch: Arch) -> str:
    return arch.index_type(*(operand.size for operand in problem.operands))


def pointers(*names: str) -> tuple[Pointer, ...]:
    return tuple(map(Pointer, names))


def launch(
    kernel: str,
    constants: tuple[Any, ...],
    args: tuple[Any, ...],
    grid: tuple[int, ...],
    threads: int = BLOCK,
    shared: int = 0,
    definitions: str = "",
) -> Launch:
    """`kernel` is "file:function"."""
    file, _, function = kernel.partition(":")
    made = Launch(function, args, f"{file}.cu", constants, grid, (threads,), shared, overlap=True)
    return with_definitions(made, definitions)


def flat(
    kernel: str,
    constants: tuple[Any, ...],
    args: tuple[Any, ...],
    threads: int,
    definitions: str = "",
) -> Launch:
    """A launch of at least so many threads."""
    return launch(kernel, constants, args, (ceil_div(threads, BLOCK),), definitions=definitions)


def in_turn(*launches: Launch, scratch: tuple[Operand, ...] = ()) -> Plan:
    return Plan(launches[-1].kernel, launches, scratch)

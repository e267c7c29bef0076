"""Plans for Map."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.structs import Strides
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to
from pycnn.dtypes import ALL, int64
from pycnn.problems import Map, View


class MapOperand(NamedTuple):
    data: Pointer | None
    type: int = 0  # its number in pycnn.dtypes.ALL
    constant: float = 0.0
    whole_constant: int = 0


class Dimension(NamedTuple):
    size: int
    y: int = 0  # each operand's stride
    x0: int = 0
    x1: int = 0
    x2: int = 0


@planner(Map)
def plan_map(problem: Map, target: Target) -> Plan:
    if 0 in problem.shape:
        return Plan("nothing", ())
    if transposition := _transposition(problem, target):
        return transposition
    named = [("y", problem.result), *((f"x{i}", arg) for i, arg in enumerate(problem.args))]
    operands = tuple(
        MapOperand(Pointer(name, arg.offset), ALL.index(arg.dtype))
        if isinstance(arg, View)
        else MapOperand(None, 0, float(arg), _whole(arg) if target.real == int64 else 0)
        for name, arg in named
    )
    unused = (0,) * len(problem.shape)
    strides = [arg.strides if isinstance(arg, View) else unused for _, arg in named]
    shape = (*[Dimension(1)] * (2 - len(problem.shape)), *map(Dimension, problem.shape, *strides))
    args = operands, shape, pointer_to(problem, "fault")
    return target.single(f"map_{problem.op}", *args, work=prod(problem.shape))


def _whole(constant: float) -> int:
    if not -(2**63) <= constant < 2**63:
        raise OverflowError(f"The constant {constant} does not fit in a 64-bit integer.")
    return int(constant)


def _transposition(problem: Map, target: Target) -> Plan | None:
    """A plan if the problem copies a batch of matrices into their transposes."""
    source, result, rank = problem.args[0], problem.result, len(problem.shape)
    if problem.op != "copy" or not isinstance(source, View) or rank not in (2, 3):
        return None
    if problem.checked or not source.dtype == result.dtype == target.real != int64:
        return None
    if source.strides[-2] != 1 or source.strides[-1] <= 1 or result.strides[-1] != 1:
        return None
    return target.single(
        "transpose",
        *(Pointer("x0", source.offset), (0, *source.strides)[-3], Strides(*source.strides[-2:])),
        *(Pointer("y", result.offset), (0, *result.strides)[-3], Strides(*result.strides[-2:])),
        *(1, *problem.shape)[-3:],
        work=prod(problem.shape),
    )

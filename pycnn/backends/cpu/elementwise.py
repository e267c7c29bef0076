"""Plans for Map."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.expression import as_real, assembled
from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.structs import Strides
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to
from pycnn.dtypes import ALL, bfloat16, int64
from pycnn.problems import Map, View
from pycnn.problems.expression import parse


class MapOperand(NamedTuple):
    data: Pointer | None
    type: int = 0  # its number in pycnn.dtypes.ALL
    constant: float = 0


@planner(Map)
def plan_map(problem: Map, target: Target) -> Plan:
    if 0 in problem.shape:
        return Plan("nothing", ())
    if transposition := _transposition(problem, target):
        return transposition
    named: list[tuple[str, View | float]] = [
        *zip(problem.result_names, problem.results, strict=True)
    ]
    named += ((f"x{i}", arg) for i, arg in enumerate(problem.args))
    operands = tuple(
        MapOperand(Pointer(name, arg.offset), ALL.index(arg.dtype))
        if isinstance(arg, View)
        else MapOperand(None, 0, as_real(arg, target.real))
        for name, arg in named
    )
    missing = max(0, 2 - len(problem.shape))
    strides = (0,) * missing * len(named) + tuple(
        arg.strides[dim] if isinstance(arg, View) else 0
        for dim in range(len(problem.shape))
        for _, arg in named
    )
    ops = max(parse(problem.op).size, 1) + len(problem.others)
    return target.single(
        "map",
        *(assembled(problem.op, target.real), ops > 1, len(problem.results), operands),
        *((1,) * missing + problem.shape, strides, pointer_to(problem, "fault")),
        work=prod(problem.shape) * (1 + (ops - 1) / 2),
    )


def _transposition(problem: Map, target: Target) -> Plan | None:
    """A plan if the problem copies a batch of matrices into their transposes."""
    result, rank = problem.result, len(problem.shape)
    if (
        problem.op != "copy"
        or not isinstance(source := problem.args[0], View)
        or rank not in (2, 3)
    ):
        return None
    if result.dtype == bfloat16 and target.has_bfloat16:
        target = target._replace(stored=bfloat16)
    if problem.checked or not source.dtype == result.dtype == target.stored != int64:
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

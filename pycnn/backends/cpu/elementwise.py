"""Plans for Map."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.expression import as_real, assembled
from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.structs import Strides
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to
from pycnn.dtypes import ALL, bfloat16, int64
from pycnn.problems import Map, Shape, View
from pycnn.problems.expression import parse

# Below these sizes, setting up a block or one of its rows takes longer than its elements do.
_MIN_BLOCK, _MIN_SIDE = 256, 8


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
    missing, dims = max(0, 2 - len(problem.shape)), _loop_order(problem.shape)
    strides = (0,) * missing * len(named) + tuple(
        arg.strides[dim] if isinstance(arg, View) else 0 for dim in dims for _, arg in named
    )
    parsed = parse(problem.op)
    ops = max(len(parsed.nodes), 1) + len(parsed.numbers) + len(problem.others)
    return target.single(
        "map",
        *(assembled(problem.op, target.real), ops > 1, len(problem.results), operands),
        *(
            (1,) * missing + tuple(problem.shape[dim] for dim in dims),
            strides,
            pointer_to(problem, "fault"),
        ),
        work=prod(problem.shape) * (1 + (ops - 1) / 2),
    )


def _loop_order(shape: Shape) -> list[int]:
    """The kernel's blocks span the last two dimensions, so short ones give way to longer."""
    dims = list(range(len(shape)))
    if len(shape) > 2 and shape[-2] * shape[-1] < _MIN_BLOCK:
        inner = sorted(dims, key=lambda dim: (min(shape[dim], _MIN_SIDE), dim))[-2:]
        return [dim for dim in dims if dim not in inner] + sorted(inner)
    return dims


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

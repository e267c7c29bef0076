"""Plans for Map."""

from math import gcd, prod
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


class _Loop(NamedTuple):
    size: int
    dim: int
    step: int = 1  # along that dimension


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
    loops = _loops(problem.shape, target.threads)
    strides = tuple(
        arg.strides[dim] * step if isinstance(arg, View) and step else 0
        for _, dim, step in loops
        for _, arg in named
    )
    parsed = parse(problem.op)
    ops = max(len(parsed.nodes), 1) + len(parsed.numbers) + len(problem.others)
    return target.single(
        "map",
        *(assembled(problem.op, target.real), ops > 1, len(problem.results), operands),
        *(tuple(loop.size for loop in loops), strides, pointer_to(problem, "fault")),
        work=prod(problem.shape) * (1 + (ops - 1) / 2),
    )


def _loops(shape: Shape, threads: int) -> list[_Loop]:
    """The kernel's blocks span the last two loops, so short dimensions give way to longer."""
    loops = [_Loop(size, dim) for dim, size in enumerate(shape)]
    if len(shape) <= 2 or shape[-2] * shape[-1] >= _MIN_BLOCK:
        return [_Loop(1, 0, 0)] * (2 - len(shape)) + loops
    longest = sorted(loops, key=lambda loop: (min(loop.size, _MIN_SIDE), loop.dim))[-2:]
    outer = [loop for loop in loops if loop not in longest]
    first, second = sorted(longest, key=lambda loop: loop.dim)
    if first.dim == 0:  # threads that shared out a short dimension would share cache lines too
        parts = gcd(first.size, threads)
        first = first._replace(size=first.size // parts)
        outer.insert(0, _Loop(parts, 0, first.size))
    return [*outer, first, second]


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

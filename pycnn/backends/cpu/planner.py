"""Finds a problem's planner, after dealing with what is the same for all: 16-bit and empty work."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import composed
from pycnn.dtypes import HALVES, bfloat16, float32
from pycnn.problems import Map, Operand, Part, Problem
from pycnn.problems.base import FAULT

Planner = TypeVar("Planner", bound=Callable[[Any, Target], Plan])

_PLANNERS: dict[type[Problem], Callable[[Any, Target], Plan]] = {}
_WITH_BFLOAT16: set[type[Problem]] = set()


def planner(*kinds: type[Problem], narrow: bool = False) -> Callable[[Planner], Planner]:
    """`narrow` says that its kernels are also built to read and write bfloat16."""

    def register(function: Planner) -> Planner:
        _PLANNERS.update(dict.fromkeys(kinds, function))
        _WITH_BFLOAT16.update(kinds if narrow else ())
        return function

    return register


def plan_for(problem: Problem, target: Target) -> Plan:
    dtype = problem.arithmetic if isinstance(problem, Map) else getattr(problem, "dtype", float32)
    narrow = dtype == bfloat16 and target.has_bfloat16 and type(problem) in _WITH_BFLOAT16
    if dtype in HALVES and not narrow:
        return widened(problem, target)
    if not any(each.size for each in problem.operands if each.access != "read" and each != FAULT):
        return Plan("nothing", ())
    return _PLANNERS[type(problem)](problem, target._replace(stored=dtype))


def widened(problem: Problem, target: Target) -> Plan:
    """A 16-bit problem on float32 copies. Its parts come first, so that each result is rounded."""
    return in_parts(problem, target, problem.parts() or _in_float32(problem))


def in_parts(problem: Problem, target: Target, parts: Iterable[Part] | None = None) -> Plan:
    return composed(problem, lambda part: plan_for(part, target), parts)


def conversion(source: Operand, result: Operand) -> Part:
    copy = Map.dense("copy", source.size, source.dtype, result.dtype)
    return Part(copy, {"x0": source.name, "y": result.name})


def _in_float32(problem: Any) -> list[Part]:
    wide = replace(problem, dtype=float32)
    pairs = [
        (narrow, operand._replace(name=f"wide_{operand.name}"))
        for narrow, operand in zip(problem.operands, wide.operands, strict=True)
        if narrow.dtype != operand.dtype
    ]
    return [
        *(conversion(narrow, wider) for narrow, wider in pairs if narrow.access != "write"),
        Part(wide, {narrow.name: wider.name for narrow, wider in pairs}),
        *(conversion(wider, narrow) for narrow, wider in pairs if narrow.access != "read"),
    ]

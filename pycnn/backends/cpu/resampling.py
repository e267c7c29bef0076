"""Plans for Resample."""

from typing import NamedTuple

from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointers
from pycnn.problems import Resample


class Taps(NamedTuple):
    starts: Pointer
    sources: Pointer
    weights: Pointer


class Resizing(NamedTuple):
    images: int
    channels: int
    height: int
    width: int
    out_height: int
    out_width: int


@planner(Resample)
def plan_resample(problem: Resample, target: Target) -> Plan:
    x, *taps, y = pointers(problem)
    shape = Resizing(problem.n, problem.c, *problem.image, *problem.out)
    work = problem.operand("x").size + problem.operand("y").size
    return target.single("resample", x, Taps(*taps), y, shape, work=work)

"""An implementation's case, ready to be timed."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pycnn.bench.cases import Kernel
from pycnn.bench.workloads import Results
from pycnn.dtypes import FLOATS, float32
from pycnn.problems import Map
from pycnn.reference import Values

T = TypeVar("T")
# Solves a problem on inputs that it already holds, and gives the outputs by name.
Solver = Callable[[], dict[str, Any]]


class Trial(NamedTuple):
    run: Callable[[], object]
    clock: Callable[[Callable[[], object]], float]
    results: Results


def wall_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def burst(case: Kernel, sets: Sequence[T]) -> list[T]:
    return list(islice(cycle(sets), case.burst))


def in_turn(case: Kernel, solvers: Sequence[Solver]) -> Callable[[], object]:
    """Runs a burst. Each set keeps its last outputs, so that they are no warmer than its inputs."""
    if case.burst == 1:
        return solvers[0]
    turns = burst(case, list(enumerate(solvers)))
    kept: dict[int, object] = {}

    def run() -> None:
        for index, solver in turns:
            kept.pop(index, None)
            kept[index] = solver()

    return run


def on_host(case: Kernel, values: Values, table: dict[Any, Callable[..., Values]]) -> Trial | None:
    """A trial on float32 NumPy arrays. The table has functions by problem type or Map op."""
    problem = case.problem
    solve = table.get(problem.op if isinstance(problem, Map) else type(problem))
    if solve is None or problem.parts() or getattr(problem, "log", False):
        return None
    wide = {name: a.astype(float32) if a.dtype in FLOATS else a for name, a in values.items()}

    def solver() -> Solver:
        inputs = {name: case.enlarged(name, array) for name, array in wide.items()}
        return lambda: solve(problem, **inputs)

    solvers = [solver() for _ in range(case.sets)]
    outputs = {name: np.reshape(a, case.shapes[name]) for name, a in solvers[0]().items()}
    results = {name: case.ends(name, array) for name, array in outputs.items()}
    return Trial(in_turn(case, solvers), wall_clock, results)

"""Runs a device's checks in worker processes: side by side, and safe from a GPU's faults."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

from pycnn.backends import get_device
from pycnn.bench.catalogue import choose
from pycnn.bench.worker import Worker, WorkerError
from pycnn.check import Outcome, cases, check_case
from pycnn.dtypes import FLOATS
from pycnn.nn.gradient_checks import GRADIENT_CHECKS, check_gradient

_DTYPES = {dtype.name: dtype for dtype in FLOATS}
# Each worker holds a context on the GPU.
_MOST_JOBS = 16


class Check(NamedTuple):
    name: str
    dtype: str | None  # None: an op's gradient, against finite differences

    def __str__(self) -> str:
        return f"{self.name} {self.dtype or 'gradient'}"


def select(dtypes: Collection[str] = (), only: str = "", gradients: bool = True) -> list[Check]:
    """The checks whose names contain `only`, in those types or else in all."""
    found = [
        Check(name, dtype)
        for dtype in dtypes or _DTYPES
        for name in cases(choose("dtype", dtype, _DTYPES))
    ]
    found += [Check(name, None) for name in GRADIENT_CHECKS if gradients]
    if matching := [check for check in found if only.lower() in str(check).lower()]:
        return matching
    raise ValueError(f"No check has {only!r} in its name. Try a problem, such as Conv or Softmax.")


def run(device: str, checks: list[Check], jobs: int | None = None) -> Iterator[list[Outcome]]:
    """Each check's outcomes, in order. The CPU's kernels use every core, so they get one job."""
    jobs = jobs or (1 if device == "cpu" else min(os.cpu_count() or 1, _MOST_JOBS))
    idle: SimpleQueue[Worker] = SimpleQueue()
    for _ in range(min(jobs, len(checks))):
        idle.put(Worker())

    def in_worker(check: Check) -> list[Outcome]:
        worker = idle.get()
        try:
            outcomes = worker.call(_outcomes, device, check)
        except WorkerError as error:
            outcomes = [Outcome(str(check), str(error))]
        if any(outcome.error for outcome in outcomes):
            worker.close()  # an error on a GPU poisons its process
            worker = Worker()
        idle.put(worker)
        return outcomes

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(in_worker, checks)
    finally:
        pool.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().close()


def _outcomes(device: str, check: Check) -> list[Outcome]:
    if check.dtype is None:
        check_gradient(check.name, device)
        return [Outcome(str(check), None)]
    problem = cases(_DTYPES[check.dtype])[check.name]
    return list(check_case(get_device(device), str(check), problem))

"""Runs a device's checks in worker processes: side by side, and safe from a GPU's faults.

Each plan is a check of its own. So all cores compile at once, and a plan that crashes or hangs is
named and costs no other.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

from pycnn.backends import Device, get_device
from pycnn.bench.catalogue import choose
from pycnn.check import Outcome, PlanCheck, cases, plan_checks
from pycnn.children import Worker, WorkerError
from pycnn.core.precision import fastest_precision
from pycnn.dtypes import FLOATS
from pycnn.nn.gradient_checks import GRADIENT_CHECKS, check_gradient

_DTYPES = {dtype.name: dtype for dtype in FLOATS}
# Each worker holds a context on the GPU.
_MAX_JOBS = 16
# A kernel that waits on a barrier for ever raises no error on a GPU.
_GPU_TIMEOUT_SECONDS = 30


class GradientCheck(NamedTuple):
    """An op's gradient, against finite differences."""

    op: str

    @property
    def name(self) -> str:
        return f"{self.op} gradient"

    def run(self, device: Device) -> None:
        check_gradient(self.op, device)


Check = PlanCheck | GradientCheck


def select(
    device: Device,
    dtypes: Collection[str] = (),
    only: str = "",
    gradients: bool = True,
    all_plans: bool = False,
) -> list[Check]:
    """The checks whose names contain `only`. The types that training uses come first."""
    known = {"auto": _DTYPES[fastest_precision(device)]} | _DTYPES
    chosen = [choose("dtype", name, known) for name in dtypes or ("auto", "float32", *_DTYPES)]
    found: list[Check] = [
        check
        for dtype in dict.fromkeys(chosen)
        for name, problem in cases(dtype, wide=all_plans).items()
        for check in plan_checks(device, f"{name} {dtype}", problem, all_plans)
    ]
    found += [GradientCheck(op) for op in GRADIENT_CHECKS if gradients]
    if matching := [check for check in found if only.lower() in check.name.lower()]:
        return matching
    raise ValueError(f"No check has {only!r} in its name. Try a problem, such as Conv or Softmax.")


def run(
    device: Device, checks: Sequence[Check], jobs: int | None = None
) -> Iterator[list[Outcome]]:
    """The outcomes that have come in since the last were taken."""
    # The CPU's kernels use every core.
    jobs = jobs or (1 if device.type == "cpu" else min(os.cpu_count() or 1, _MAX_JOBS))
    timeout = _GPU_TIMEOUT_SECONDS if device.type == "cuda" else None
    idle: SimpleQueue[Worker] = SimpleQueue()
    for _ in range(min(jobs, len(checks))):
        idle.put(Worker())

    def in_worker(check: Check) -> Outcome:
        worker = idle.get()
        try:
            worker.call(_open, device.name)  # a slow start must not count as a hang
            worker.call(_run, device.name, check, timeout=timeout)
        except WorkerError as error:
            worker.close()  # an error on a GPU poisons its process
            worker = Worker()
            return Outcome(check.name, str(error))
        finally:
            idle.put(worker)
        return Outcome(check.name, None)

    pool = ThreadPoolExecutor(jobs)
    try:
        pending = {pool.submit(in_worker, check) for check in checks}
        while pending:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            yield [future.result() for future in done]
    finally:
        pool.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().close()


def tally(device: Device, checks: Sequence[Check], errors: dict[str, str | None]) -> dict[str, Any]:
    """The result so far, given each finished check's error by its name."""
    failures = {name: error for name, error in errors.items() if error}
    return {
        "device": device.name,
        "passed": len(errors) - len(failures),
        "failed": len(failures),
        "failures": failures,
        "unfinished": [check.name for check in checks if check.name not in errors],
    }


def _open(device: str) -> None:
    get_device(device)


def _run(device: str, check: Check) -> None:
    check.run(get_device(device))

"""Checks a device's kernels against the reference."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pycnn.backends import Device
from pycnn.check.cases import cases
from pycnn.check.samples import sample
from pycnn.check.verify import Mismatch, execute, verify
from pycnn.dtypes import FLOATS, DType
from pycnn.problems import ConvPass, Problem
from pycnn.problems.conv import ALGORITHMS

__all__ = [
    "Mismatch",
    "Outcome",
    "cases",
    "check_device",
    "execute",
    "sample",
    "variants",
    "verify",
]


class Outcome(NamedTuple):
    name: str
    error: str | None  # None: passed


def variants(device: Device, problem: Problem) -> dict[str, Problem]:
    """A convolution under each algorithm that applies on the device; any other problem alone."""
    if not isinstance(problem, ConvPass):
        return {"": problem}
    found: dict[str, Problem] = {}
    seen = set()
    for algorithm in ALGORITHMS:
        variant = replace(problem, algorithm=algorithm)
        try:
            plan = device.plans(variant)[0]
        except ValueError:
            if algorithm == "auto":
                raise
            continue
        if plan.name not in seen:
            seen.add(plan.name)
            found[algorithm] = variant
    return found


def check_device(
    device: Device, dtypes: Iterable[DType] = FLOATS, only: str = ""
) -> Iterator[Outcome]:
    """Runs each case whose name contains `only`, in every type and under every algorithm."""
    for dtype in dtypes:
        for case, problem in cases(dtype).items():
            if only not in case:
                continue
            for algorithm, variant in variants(device, problem).items():
                name = f"{case} {dtype} {algorithm}".strip()
                try:
                    verify(device, variant, device.plans(variant)[0])
                except (Mismatch, RuntimeError) as failure:
                    yield Outcome(name, str(failure))
                else:
                    yield Outcome(name, None)

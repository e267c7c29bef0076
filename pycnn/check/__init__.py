"""Checks a device's kernels against the reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pycnn.backends import Device
from pycnn.check.cases import cases
from pycnn.check.samples import sample
from pycnn.check.verify import Mismatch, execute, verify
from pycnn.problems import ConvPass, Problem
from pycnn.problems.conv import ALGORITHMS

__all__ = [
    "Mismatch",
    "Outcome",
    "cases",
    "check_case",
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


def check_case(device: Device, name: str, problem: Problem) -> Iterator[Outcome]:
    """Runs one case under every algorithm, each by the planner's first choice."""
    for algorithm, variant in variants(device, problem).items():
        error = None
        try:
            verify(device, variant, device.plans(variant)[0])
        except (Mismatch, RuntimeError) as failure:
            error = str(failure)
        yield Outcome(f"{name} {algorithm}".strip(), error)

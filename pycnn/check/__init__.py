"""Checks a device's kernels against the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from pycnn.backends import Device, Plan
from pycnn.check.cases import cases
from pycnn.check.samples import sample
from pycnn.check.verify import Mismatch, execute, verify
from pycnn.dtypes import float32
from pycnn.problems import ConvPass, Problem
from pycnn.problems.conv import ALGORITHMS

__all__ = [
    "Mismatch",
    "Outcome",
    "PlanCheck",
    "cases",
    "check_case",
    "execute",
    "plan_checks",
    "sample",
    "variants",
    "verify",
]


class Outcome(NamedTuple):
    name: str
    error: str | None  # None: passed


class PlanCheck(NamedTuple):
    name: str
    problem: Problem
    plan: Plan[Any]

    def run(self, device: Device) -> None:
        verify(device, self.problem, self.plan)


def plan_checks(
    device: Device, name: str, problem: Problem, all_plans: bool = False
) -> list[PlanCheck]:
    """A case under each algorithm's first plan, or else under all its plans, TF32 included."""
    if not isinstance(problem, ConvPass):
        return [PlanCheck(name, problem, plan) for plan in device.plans(problem)]
    forms = {name: problem}
    if all_plans and problem.dtype == float32:
        forms[f"{name} tf32"] = replace(problem, tf32=True)
    checks: list[PlanCheck] = []
    for (label, form), algorithm in product(forms.items(), ALGORITHMS):
        variant = replace(form, algorithm=algorithm)
        for plan in _offered(device, variant)[: None if all_plans else 1]:
            if all(plan != check.plan for check in checks):
                checks.append(PlanCheck(f"{label} {algorithm} ({plan.name})", variant, plan))
    return checks


def _offered(device: Device, problem: ConvPass) -> Sequence[Plan[Any]]:
    try:
        return device.plans(problem)
    except ValueError:
        if problem.algorithm == "auto":
            raise
        return []


def variants(device: Device, problem: Problem) -> dict[str, Problem]:
    """A convolution under each algorithm that applies on the device; any other problem alone."""
    found = (check.problem for check in plan_checks(device, "", problem))
    return {getattr(variant, "algorithm", ""): variant for variant in found}


def check_case(device: Device, name: str, problem: Problem) -> Iterator[Outcome]:
    """Runs one case under every algorithm, each by the planner's first choice."""
    for check in plan_checks(device, name, problem):
        error = None
        try:
            check.run(device)
        except (Mismatch, RuntimeError) as failure:
            error = str(failure)
        yield Outcome(check.name, error)

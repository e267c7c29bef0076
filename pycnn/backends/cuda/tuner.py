"""Chooses among a problem's plans: by the user's word, by timing them, or by the cost model."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from statistics import median
from typing import TYPE_CHECKING

from pycnn.backends.arguments import LaunchError
from pycnn.backends.cuda import cache, compiler
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.trial import KernelFault, Trial
from pycnn.dtypes import float16
from pycnn.problems import ActivationGrad, ConvPass, Problem
from pycnn.reference import tolerance

if TYPE_CHECKING:
    from pycnn.backends.cuda.device import CudaDevice

# Rounds that differ by more were disturbed by other work, so their timings are not stored.
_MAX_SPREAD = 1.1


def _as_named_now(problem: str) -> str:
    """Older runs name a pool without its key, and an activation's gradient as a Gate."""

    def expression(found: re.Match[str]) -> str:
        op, scale = f"{found[1]}_grad", float(found[2])
        return repr(ActivationGrad(op if scale == 1 else f"mul({op}(x0, x1), {scale})"))

    problem = re.sub(r"(statistics=\w+)\)", r"\1, pool_key=None)", problem)
    problem = problem.replace(" gate=", " activation_grad=")
    return re.sub(r"Gate\(activation='(\w+)', scale=(.+?)\)", expression, problem)


class Tuner:
    """Problems are known by their repr and plans by their name, so choices can be saved as JSON."""

    def __init__(self, device: CudaDevice, candidates: int) -> None:
        self.candidates = candidates  # how many of the cost model's best are timed; 1 times none
        self.choices: dict[str, str] = {}  # every choice between plans that has been made so far
        self._device = device
        self._forced: dict[str, str] = {}
        # By key. The disk may be read-only, and another process may store other timings there.
        self._timings: dict[str, dict[str, float]] = {}

    def force(self, problem: Problem, name: str | None) -> None:
        """Makes the device use the plan of that name; None frees the choice again."""
        names = [plan.name for plan in self._device.plans(problem)]
        if name is None:
            self._forced.pop(repr(problem), None)
        elif name in names:
            self._forced[repr(problem)] = name
        else:
            raise ValueError(f"{problem} has no plan {name!r}. Its plans are {names}.")
        self._device.forget_plans()

    def restore(self, choices: Mapping[str, str]) -> None:
        """Forces an earlier run's `choices`, wherever this device offers the same plan."""
        for problem, name in choices.items():  # older runs call a two-pass split "apart"
            self._forced[_as_named_now(problem)] = name.replace(" apart", " two-pass")
        self._device.forget_plans()

    def choose(self, problem: Problem) -> Plan:
        plans = self._device.plans(problem)
        if not isinstance(problem, ConvPass):
            return plans[0]
        chosen = self._settled(problem, plans) or self._tune(problem, plans[: self.candidates])
        self.choices[repr(problem)] = chosen.name
        return chosen

    def needed_for(self, problem: Problem) -> list[Plan]:
        """The plans that choosing for a problem, and then running it, will compile."""
        plans = self._device.plans(problem)
        if settled := self._settled(problem, plans):
            return [settled]
        return [*plans[: self.candidates], self._direct(problem)]

    def timings(self, problem: Problem) -> dict[str, float]:
        """The stored seconds of each candidate that was timed and found right."""
        return self._stored(problem, self._device.plans(problem)[: self.candidates])

    def _stored(self, problem: Problem, shortlist: list[Plan]) -> dict[str, float]:
        key = self._key(problem, shortlist)
        if not self._timings.get(key):
            self._timings[key] = cache.load("tuning", key) or {}
        return self._timings[key]

    def _settled(self, problem: Problem, plans: list[Plan]) -> Plan | None:
        """The choice, if it needs no timing."""
        by_name = {plan.name: plan for plan in plans}
        if forced := by_name.get(self._forced.get(repr(problem), "")):
            return forced
        if min(len(plans), self.candidates) == 1 or not problem.flops:
            return plans[0]
        stored = self._stored(problem, plans[: self.candidates])
        return by_name[min(stored, key=stored.__getitem__)] if stored else None

    def _key(self, problem: Problem, shortlist: list[Plan]) -> str:
        device = self._device
        kernels = [
            compiler.key_of(launch.unit, device.arch.name, True)
            for plan in shortlist
            for launch in plan.launches
        ]
        facts = device.describe()
        return cache.digest(facts["name"], facts.get("driver"), problem, shortlist, kernels)

    def _direct(self, problem: Problem) -> Plan:
        """The direct kernel, whose results the others must match."""
        assert isinstance(problem, ConvPass)
        return self._device.plans(replace(problem, algorithm="direct"))[0]

    def _tune(self, problem: ConvPass, shortlist: list[Plan]) -> Plan:
        direct = self._direct(problem)
        self._device.compile([*shortlist, direct])
        try:
            with self._device.temporary_memory():
                rounds = self._time(Trial(self._device, problem, direct), shortlist)
        except MemoryError:
            return shortlist[0]  # a trial needs copies of the operands; the work itself may fit
        if not rounds:
            return direct
        key = self._key(problem, shortlist)
        seconds = self._timings[key] = {name: min(each) for name, each in rounds.items()}
        if all(median(each) <= _MAX_SPREAD * min(each) for each in rounds.values()):
            cache.store("tuning", key, seconds)
        return min(shortlist, key=lambda plan: seconds.get(plan.name, float("inf")))

    def _time(self, trial: Trial, shortlist: list[Plan]) -> dict[str, list[float]]:
        """Of the plans that are right."""
        faults, running = {}, []
        for plan in shortlist:
            try:
                faults[plan.name] = trial.mismatch(plan)
                running.append(plan)
            except KernelFault:
                raise
            except (LaunchError, RuntimeError) as error:  # from the validator, NVRTC or the driver
                faults[plan.name] = str(error)
        right = [plan for plan in running if not faults[plan.name]] or self._agreed(trial, running)
        for plan in shortlist:
            if fault := faults[plan.name]:
                outcome = "kept, as other plans agree with it," if plan in right else "dropped"
                warnings.warn(
                    f"The plan {plan.name} is {outcome} for {trial.problem}, which is worth "
                    f"reporting: {fault}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return trial.seconds(right)

    def _agreed(self, trial: Trial, plans: list[Plan]) -> list[Plan]:
        """Of plans that all differ from the direct kernel, those that agree with another.

        They share code, so they could share a fault. They stand if the difference is small enough
        to be rounding, or if it is the direct kernel that fails the reference.
        """
        pairs = (pair for pair in combinations(plans, 2) if not trial.mismatch(*pair))
        names = {plan.name for pair in pairs for plan in pair}
        agreed, problem = [plan for plan in plans if plan.name in names], trial.problem
        slack = min(tolerance(problem, problem.dtype), tolerance(problem, float16))
        near = [plan for plan in agreed if not trial.mismatch(plan, slack=slack)]
        if near or not agreed:
            return near
        small = replace(problem, shape=problem.shape._replace(n=min(problem.shape.n, 2)))
        sound = Trial(self._device, small, self._direct(small)).direct_matches_reference()
        return [] if sound else agreed

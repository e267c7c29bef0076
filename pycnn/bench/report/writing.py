"""Runs the stages within one time budget, and rewrites the report as each one ends."""

import os
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

import pycnn
from pycnn.bench import display
from pycnn.bench.report import budget, building, running
from pycnn.bench.report.stages import Plan, Result, Stage
from pycnn.bench.results import write_json

_SHOWN_LINES = 3


def write(
    out: Path,
    device: str,
    precision: str,
    wanted: Collection[str],
    seconds: float,
    build: bool,
    mnist: Path | None = None,
) -> Iterator[tuple[str, Result]]:
    """Yields each stage's outcome once it is in `out`, in files named for the time of the run."""
    deadline = time.monotonic() + seconds
    stem = out / time.strftime("report-%Y%m%d-%H%M%S")
    if mnist and not mnist.exists():
        raise ValueError(f"--data: there is no {mnist}.")
    if build and not (_root() / "setup.py").exists():
        raise ValueError(
            "There are no sources to build here. Use a checkout, or leave out --build."
        )
    outcomes: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        plan = Plan(device, precision, Path(folder), str(mnist.resolve()) if mnist else "mnist")
        stages = plan.stages(wanted)
        out.mkdir(parents=True, exist_ok=True)
        for name, outcome in _outcomes(plan, stages, deadline, build):
            outcomes[name] = outcome
            write_json(stem.with_suffix(".json"), {"device": device, "stages": outcomes})
            with stem.with_suffix(".txt").open("a", encoding="utf-8") as text:
                print(*details(name, outcome), sep="\n", end="\n\n", file=text)
            yield name, outcome


def _outcomes(
    plan: Plan, stages: list[Stage], deadline: float, build: bool
) -> Iterator[tuple[str, Result]]:
    def seconds_left() -> float:
        return deadline - time.monotonic()

    if plan.rehearsal:
        images = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)
        labels = np.arange(4) % 2
        np.savez(plan.rehearsal_data, x_train=images, y_train=labels, x_test=images, y_test=labels)
    root = plan.scratch / "checkout" if build else _root()
    search = os.pathsep.join(filter(None, (str(root), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1"}
    left = [stage.name for stage in stages]
    if build:
        outcome = building.build(_root(), root, seconds_left(), environment)
        yield "build", outcome
        if outcome["status"] != "passed":
            return  # every stage imports the extension
    for stage in budget.scheduled(stages, seconds_left):
        left.remove(stage.name)
        yield stage.name, running.run(stage, plan.scratch, environment)
    for name in left:
        yield name, {"status": "not run", "reason": "out of time"}


def _root() -> Path:
    return Path(pycnn.__file__).parents[1]


def headline(name: str, outcome: Result) -> Iterator[str]:
    note = outcome.get("reason") or f"{outcome['seconds']} s"
    yield f"{name}: {outcome['status']} ({note})"
    result, output = outcome.get("result") or {}, outcome.get("output", "").splitlines()
    if "unfinished" in result:
        counts = result["passed"], result["failed"], len(result["unfinished"])
        yield "  {} checks passed, {} failed, {} unfinished".format(*counts)
    causes = list(result.get("failures", ()))
    if not causes and outcome["status"] in ("failed", "timed out"):
        causes = output[-1:]
    warnings = [line.partition("RuntimeWarning: ")[2] for line in output]
    for lines in (causes, list(filter(None, warnings))):
        yield from (f"  {line:.200}" for line in lines[:_SHOWN_LINES])
    for goal in outcome.get("goals", ()):
        verdict = {True: "met", False: "MISSED", None: "incomplete"}[goal["met"]]
        yield f"  {goal['goal']}; measured {goal['measured']:.4g}, {verdict}"


def details(name: str, outcome: Result) -> Iterator[str]:
    yield from headline(name, outcome)
    if "results" in (outcome.get("result") or {}):
        yield from display.paragraphs(outcome["result"])
    if outcome["status"] != "passed" and "output" in outcome:
        yield outcome["output"]

"""Runs the stages within one time budget, and rewrites the report as each one ends."""

import os
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

import pycnn
from pycnn.bench import display
from pycnn.bench.report import running
from pycnn.bench.report.stages import Plan, Result, Stage
from pycnn.bench.results import write_json

# The simulator is thousands of times slower than a GPU, even on miniature work.
_REHEARSAL_SLOWDOWN = 4


def write(
    out: Path, device: str, precision: str, wanted: Collection[str], seconds: float, build: bool
) -> Iterator[tuple[str, Result]]:
    """Yields each stage's outcome once it is in `out`, in files named for the time of the run."""
    deadline = time.monotonic() + seconds
    stem = out / time.strftime("report-%Y%m%d-%H%M%S")
    outcomes: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        plan = Plan(device, precision, Path(folder))
        stages = [*([plan.build(_checkout())] if build else []), *plan.stages(wanted)]
        out.mkdir(parents=True, exist_ok=True)
        environment = _prepare(plan)
        for stage in stages:
            outcome = running.run(
                _paced(stage, plan), deadline - time.monotonic(), plan.scratch, environment
            )
            outcomes[stage.name] = outcome
            write_json(stem.with_suffix(".json"), {"device": device, "stages": outcomes})
            with stem.with_suffix(".txt").open("a", encoding="utf-8") as text:
                print(*details(stage.name, outcome), sep="\n", end="\n\n", file=text)
            yield stage.name, outcome
            if stage.name in ("build", "info") and outcome["status"] != "passed":
                return  # nothing else can run


def headline(name: str, outcome: Result) -> Iterator[str]:
    note = outcome.get("reason") or f"{outcome['seconds']} s"
    yield f"{name}: {outcome['status']} ({note})"
    if outcome["status"] == "failed":
        causes = list((outcome["result"] or {}).get("failures", ()))[:3]
        yield from (f"  {line:.200}" for line in causes or outcome["output"].splitlines()[-1:])
    for goal in outcome.get("goals", ()):
        verdict = {True: "met", False: "MISSED", None: "incomplete"}[goal["met"]]
        yield f"  {goal['goal']}; measured {goal['measured']:.3g}, {verdict}"


def details(name: str, outcome: Result) -> Iterator[str]:
    yield from headline(name, outcome)
    if "results" in (outcome.get("result") or {}):
        yield from display.paragraphs(outcome["result"])
    if "output" in outcome:
        yield outcome["output"]


def _checkout() -> Path:
    root = Path(pycnn.__file__).parents[1]
    if not (root / "setup.py").exists():
        raise ValueError(
            "There are no sources to build here. Use a checkout, or leave out --build."
        )
    return root


def _paced(stage: Stage, plan: Plan) -> Stage:
    return stage._replace(limit=stage.limit * _REHEARSAL_SLOWDOWN) if plan.rehearsal else stage


def _prepare(plan: Plan) -> dict[str, str]:
    """The stages' environment, in which the fresh build, if there is one, comes first."""
    if plan.rehearsal:
        images = np.random.default_rng(0).integers(0, 256, (4, 12, 12), np.uint8)
        labels = np.arange(4) % 2
        np.savez(plan.rehearsal_data, x_train=images, y_train=labels, x_test=images, y_test=labels)
    paths = [plan.scratch / "site", Path(pycnn.__file__).parents[1], os.environ.get("PYTHONPATH")]
    search = os.pathsep.join(str(path) for path in paths if path)
    return {**os.environ, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1"}

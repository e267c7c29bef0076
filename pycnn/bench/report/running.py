"""Runs one stage in a process of its own, so that a fault or a hang costs that stage alone."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pycnn import children
from pycnn.bench.report.stages import Result, Stage

_KEPT_CHARACTERS = 4000


def run(stage: Stage, folder: Path, environment: dict[str, str]) -> Result:
    """The stage's status, its output, and as much of its result and goals as it gave."""
    if stage.skipped:
        return {"status": "skipped", "reason": stage.skipped}
    started = time.monotonic()
    settings = environment | dict(stage.environment)
    code, output = children.run(stage.command, settings, stage.limit, folder, group=True)
    status = "passed" if code == 0 else "timed out" if code is None else "failed"
    if refusal := next((words for words in stage.refusals if words in output), None):
        return {"status": "skipped", "reason": refusal, "output": output[:_KEPT_CHARACTERS]}
    result = _result(stage, output)
    return {
        "status": status,
        "seconds": round(time.monotonic() - started, 1),
        "command": stage.command,
        "result": result,
        "goals": _goals(stage, result, complete=status == "passed") if result else [],
        "output": _abridged(output),
    }


def _result(stage: Stage, output: str) -> Result | None:
    if stage.saves and stage.saves.exists():
        return json.loads(stage.saves.read_bytes())
    for line in reversed(output.splitlines()):
        if line.startswith('{"'):
            with suppress(ValueError):
                return json.loads(line)
    return None


def _goals(stage: Stage, result: Result, complete: bool) -> list[dict[str, Any]]:
    """A figure from part of a stage is shown, but neither meets nor misses its goal."""
    measured = [(goal, goal.measure(result)) for goal in stage.goals]
    return [
        {
            "goal": f"{goal.text}: {'at most' if goal.at_most else 'at least'} {goal.bound}",
            "measured": value,
            "met": goal.is_met(value) if complete else None,
        }
        for goal, value in measured
        if value is not None
    ]


def _abridged(output: str) -> str:
    """The first error is often the cause, and the last lines say where things stopped."""
    output = "\n".join(line for line in output.splitlines() if not line.startswith('{"'))
    if len(output) <= 2 * _KEPT_CHARACTERS:
        return output
    return f"{output[:_KEPT_CHARACTERS]}\n[...]\n{output[-_KEPT_CHARACTERS:]}"

"""`pycnn report`, which is what `make gpu-report` runs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pycnn.cli.bench import split
from pycnn.cli.frame import JsonOption, emit
from pycnn.terminal import note, printable


def report(
    stages: Annotated[str, Option(help="Only these, separated by commas.")] = "",
    out: Annotated[Path, Option(envvar="OUT", help="The folder for the report.")] = Path(
        "gpu-report"
    ),
    precision: Annotated[str, Option(help="bfloat16, or float16 before sm_80.")] = "bfloat16",
    minutes: Annotated[float, Option(min=0, help="No stage runs past this.")] = 7.75,
    build: Annotated[bool, Option(help="Build this checkout first, and report on that.")] = False,
    device: Annotated[str, Option(help="cuda[:N], or sim[:ARCH] to rehearse.")] = "cuda",
    as_json: JsonOption = False,
) -> None:
    """Check, sanitise, train and benchmark on a GPU, offline, each stage in its own process."""
    from pycnn.bench.report import writing

    outcomes = {}
    for name, outcome in writing.write(out, device, precision, split(stages), 60 * minutes, build):
        outcomes[name] = outcome
        for line in writing.headline(name, outcome):
            note(line)
    emit({"device": device, "stages": outcomes}, as_json, f"The report is in {printable(out)}.")
    if any(outcome["status"] in ("failed", "timed out") for outcome in outcomes.values()):
        raise typer.Exit(1)

"""`pycnn report`, which is what `make gpu-report` runs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pycnn.cli.bench import split
from pycnn.cli.frame import JsonOption, emit
from pycnn.terminal import note, printable

# With a margin, for a job that is killed after ten minutes.
MINUTES = 9.6


def report(
    stages: Annotated[str, Option(help="Only these, separated by commas.")] = "",
    data: Annotated[
        Path | None, Option(help="A folder of MNIST's files.", show_default="download them")
    ] = None,
    out: Annotated[Path, Option(envvar="OUT", help="The folder for the report.")] = Path(
        "gpu-report"
    ),
    precision: Annotated[str, Option(help="auto is the GPU's fastest.")] = "auto",
    minutes: Annotated[float, Option(min=0, help="No stage runs past this.")] = MINUTES,
    build: Annotated[bool, Option(help="Build this checkout first, and report on that.")] = False,
    device: Annotated[str, Option(help="cuda[:N], or sim[:ARCH] to rehearse.")] = "cuda",
    as_json: JsonOption = False,
) -> None:
    """Check, sanitise, train and benchmark on a GPU, each stage in its own process."""
    from pycnn.bench.report import writing

    outcomes = {}
    finished = writing.write(out, device, precision, split(stages), 60 * minutes, build, data)
    for name, outcome in finished:
        outcomes[name] = outcome
        for line in writing.headline(name, outcome) if outcome["status"] != "not run" else ():
            note(line)
    if left := [name for name, outcome in outcomes.items() if outcome["status"] == "not run"]:
        note(f"Out of time. Go on with --stages {','.join(left)}")
    emit({"device": device, "stages": outcomes}, as_json, f"The report is in {printable(out)}.")
    if any(outcome["status"] in ("failed", "timed out") for outcome in outcomes.values()):
        raise typer.Exit(1)

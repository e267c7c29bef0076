"""`pycnn check`"""

from typing import Annotated

import typer
from typer import Option

from pycnn.cli.bench import split
from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import console, note


def check(
    only: Annotated[str, Option(help="Only checks with this in their name, such as Conv.")] = "",
    dtype: Annotated[str, Option(help="The kernels' types, such as float32,bfloat16.")] = "",
    gradients: Annotated[bool, Option(help="Also each op's gradient, by differences.")] = True,
    jobs: Annotated[int | None, Option(min=1, help="Processes to check in.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every kernel and gradient on a device against the NumPy reference."""
    from rich.progress import track

    from pycnn.backends import get_device
    from pycnn.bench import checking

    name, checks = get_device(device).name, checking.select(split(dtype), only, gradients)
    running, screen = checking.run(name, checks, jobs), console(stderr=True)
    passed, failures = 0, {}
    for outcomes in track(running, f"Checking {name}", len(checks), console=screen, transient=True):
        for outcome in outcomes:
            if outcome.error:
                note(f"FAILED {outcome.name}: {outcome.error}")
                failures[outcome.name] = outcome.error
            else:
                passed += 1
    result = {"device": name, "passed": passed, "failed": len(failures), "failures": failures}
    emit(result, as_json, f"{passed} passed, {len(failures)} failed on {name}")
    if failures:
        raise typer.Exit(1)

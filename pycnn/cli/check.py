"""`pycnn check`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pycnn.cli.bench import require_writable, split
from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import console, note


def check(
    only: Annotated[str, Option(help="Only checks with this in their name, such as Conv.")] = "",
    dtype: Annotated[
        str, Option(help="The kernels' types, such as float32,bfloat16; auto is the fastest.")
    ] = "",
    all_plans: Annotated[
        bool, Option("--all-plans", help="Every plan of each case, not each algorithm's first.")
    ] = False,
    gradients: Annotated[bool, Option(help="Also each op's gradient, by differences.")] = True,
    jobs: Annotated[int | None, Option(min=1, help="Processes to check in.")] = None,
    save: Annotated[Path | None, Option(help="Keep the JSON here, check by check.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every kernel and gradient on a device against the NumPy reference."""
    from rich.progress import Progress

    from pycnn.backends import get_device
    from pycnn.bench import checking
    from pycnn.bench.results import write_json

    require_writable(save)
    chosen = get_device(device)
    checks = checking.select(chosen, split(dtype), only, gradients, all_plans)
    errors: dict[str, str | None] = {}
    with Progress(console=console(stderr=True), transient=True) as progress:
        bar = progress.add_task(f"Checking {chosen}", total=len(checks))
        for outcomes in checking.run(chosen, checks, jobs):
            for name, error in outcomes:
                errors[name] = error
                if error:
                    note(f"FAILED {name}: {error}")
            if save:
                write_json(save, checking.tally(chosen, checks, errors))
            progress.advance(bar, len(outcomes))
    result = checking.tally(chosen, checks, errors)
    emit(result, as_json, "{passed} passed, {failed} failed on {device}".format(**result))
    if result["failed"]:
        raise typer.Exit(1)

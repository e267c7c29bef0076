"""`pycnn export`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import printable


def export(
    run: Annotated[Path, Argument(help="The folder that `pycnn train` wrote.")],
    out: Annotated[Path | None, Option(help="The file.", show_default="RUN/model.onnx")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run as an ONNX file that takes pixels and gives probabilities."""
    from pycnn import train

    written = train.export(train.Run.load(run, device), out)
    lines = f"Input: {written['input']}", f"Resizing: {written['resize']}"
    emit(written, as_json, f"Wrote {printable(written['out'])}", *lines)

"""`pycnn show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import printable


def show(
    kind: Annotated[str, Argument(help="curves, confusion, filters, features, deconv or dream.")],
    run: Annotated[Path, Argument(help="The folder that `pycnn train` wrote.")],
    image: Annotated[
        Path | None,
        Argument(
            help="For features, deconv and dream.", show_default="a test image; noise to dream"
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The PNG.", show_default="RUN/KIND.png")] = None,
    layer: Annotated[str | None, Option(help="For features, deconv and dream.")] = None,
    guided: Annotated[
        bool | None, Option(help="For deconv.", show_default="if the net has under two max pools")
    ] = None,
    size: Annotated[
        int | None, Option(min=64, max=4096, help="A dream's longer side.", show_default="448")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="A dream's steps at each scale.", show_default="20")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw a run's training, or what its net has learnt, as a PNG."""
    from pycnn.show.runs import draw
    from pycnn.train import Run

    options = {"layer": layer, "guided": guided, "size": size, "steps": steps}
    path = draw(kind, Run.load(run, device), image, out, **options)
    emit({"kind": kind, "out": path}, as_json, f"Wrote {printable(path)}")

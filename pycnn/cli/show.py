"""`pycnn show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pycnn.cli.frame import DeviceOption, JsonOption, emit
from pycnn.terminal import printable


def show(
    kind: Annotated[
        str,
        Argument(help="curves, confusion, mistakes, gradcam, filters, features, deconv or dream."),
    ],
    run: Annotated[Path, Argument(help="The folder that `pycnn train` wrote.")],
    image: Annotated[
        Path | None,
        Argument(
            help="For gradcam, features, deconv and dream. For mistakes, labelled data.",
            show_default="the run's test images; noise to dream",
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The PNG.", show_default="RUN/KIND.png")] = None,
    layer: Annotated[str | None, Option(help="For gradcam, features, deconv and dream.")] = None,
    label: Annotated[
        str | None, Option(help="The class that gradcam explains.", show_default="the likeliest")
    ] = None,
    count: Annotated[
        int | None, Option(min=1, max=600, help="How many mistakes to show.", show_default="24")
    ] = None,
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
    """Draw a run's training, its mistakes, or what its net has learnt, as a PNG."""
    from pycnn.show.runs import draw
    from pycnn.train import Run

    options = {
        "layer": layer,
        "label": label,
        "count": count,
        "guided": guided,
        "size": size,
        "steps": steps,
    }
    path = draw(kind, Run.load(run, device), image, out, **options)
    emit({"kind": kind, "out": path}, as_json, f"Wrote {printable(path)}")

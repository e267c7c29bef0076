"""Any picture of a finished run, as a PNG."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from pycnn import Tensor
from pycnn.data.images import open_image, spread
from pycnn.data.sources import read_inputs
from pycnn.data.tree import File
from pycnn.dtypes import Array
from pycnn.files import replacing
from pycnn.show import charts, class_maps, dreaming, insides, misclassified
from pycnn.show.grids import as_pixels
from pycnn.train import Run
from pycnn.train.ensemble import unseen
from pycnn.train.monitor import Monitor

_TAKES = {
    "curves": (),
    "confusion": (),
    "mistakes": ("data", "count"),
    "gradcam": ("image", "layer", "label"),
    "filters": (),
    "features": ("image", "layer"),
    "deconv": ("image", "layer", "guided"),
    "dream": ("image", "layer", "size", "steps"),
}
_DOTS_PER_INCH = 120
_GRADCAM_EXAMPLES = 8


def draw(
    kind: str, run: Run, image: Path | None = None, out: Path | None = None, **options: Any
) -> Path:
    """Gives the PNG's path, by default in the run's folder. An option of None is not given."""
    if kind not in _TAKES:
        raise ValueError(f"There is no picture {kind!r}. Choose from {', '.join(_TAKES)}.")
    if kind == "mistakes" and image:
        if image.is_file() and File(image).kind == "image":
            raise ValueError(
                f"mistakes needs labelled data, and {image} is one image. Try gradcam."
            )
        options["data"], image = image, None
    options = {name: value for name, value in options.items() if value is not None}
    for name in [*options, *(["image"] if image else [])]:
        if name not in _TAKES[kind]:
            takers = ", ".join(each for each, names in _TAKES.items() if name in names)
            raise ValueError(f"{kind} takes no {name}; that is for {takers}.")
    out = out or Path(run.path or "", f"{kind}.png")
    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise ValueError(f"{out} must be a .png file in a folder that exists.")
    run.require_safe_output(out, *filter(None, (image, options.get("data"))))
    with replacing(out) as partial:
        if kind == "dream":
            _dream(run, image, **options).save(partial, "png")
        else:
            _figure(kind, run, image, options).savefig(partial, format="png", dpi=_DOTS_PER_INCH)
    return out


def _figure(kind: str, run: Run, image: Path | None, options: dict[str, Any]) -> Figure:
    if kind == "curves":
        return charts.curves(run.history, run.results.get("best_step"))
    if kind == "confusion":
        return charts.confusion(run.confusion, run.classes)
    if kind == "filters":
        return insides.filters(run.model)
    if kind == "mistakes":
        return misclassified.mistakes(run, **options)
    count = _GRADCAM_EXAMPLES if kind == "gradcam" else 1
    x = _inputs(run, image, count)
    if kind == "gradcam":
        pixels = as_pixels(x, run.preprocessing)
        return class_maps.gradcam(run.model, x, classes=run.classes, pixels=pixels, **options)
    return (insides.features if kind == "features" else insides.deconv)(run.model, x, **options)


def _inputs(run: Run, image: Path | None, count: int) -> Tensor:
    """Up to so many images, spread over a file or folder, or else over the run's test part."""
    if image:
        (_, split), *_ = read_inputs([image], run.preprocessing.row_shape)
    else:
        try:
            split = unseen([run], None, None, Monitor(False))
        except (OSError, ValueError) as error:
            message = f"Name an image, as the run's own test images are not at hand: {error}"
            raise ValueError(message) from error
    return run.inputs(split.take(spread(len(split), count)))


def _dream(run: Run, image: Path | None, size: int = 448, **options: Any) -> Image.Image:
    scaling = run.preprocessing
    if scaling.channels not in (1, 3):
        raise ValueError(
            f"A dream is grey or RGB, but the model takes {scaling.channels} channels."
        )
    start = _start(image, scaling.channels, size)
    pixels = dreaming.dream(run.model, start, scaling.mean, scaling.std, **options)
    return Image.fromarray((255 * pixels).round().astype(np.uint8).transpose(1, 2, 0).squeeze())


def _start(image: Path | None, channels: int, size: int) -> Array:
    if image is None:
        return np.random.default_rng(0).uniform(0.45, 0.55, (channels, size, size))
    picture = open_image(image, size).convert("L" if channels == 1 else "RGB")
    pixels = np.array(ImageOps.contain(picture, (size, size)))
    return np.atleast_3d(pixels).transpose(2, 0, 1) / 255

"""Any picture of a finished run, as a PNG."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from pycnn import Tensor, data
from pycnn.data.images import open_image
from pycnn.dtypes import Array
from pycnn.files import replacing
from pycnn.show import charts, dreaming, insides
from pycnn.train import Run

_OF_RUN, _OF_IMAGE = ("curves", "confusion", "filters"), ("features", "deconv", "dream")
_DOTS_PER_INCH = 120


def draw(
    kind: str,
    run: Run,
    image: Path | None = None,
    out: Path | None = None,
    layer: str | None = None,
    size: int = 384,
    steps: int = 15,
) -> Path:
    """Gives the PNG's path, which by default is in the run's folder."""
    if kind not in (*_OF_RUN, *_OF_IMAGE):
        raise ValueError(
            f"There is no picture {kind!r}. Choose from {', '.join(_OF_RUN + _OF_IMAGE)}."
        )
    if kind in _OF_RUN and (image or layer):
        raise ValueError(f"An image and a layer are for {', '.join(_OF_IMAGE)}, not for {kind}.")
    out = out or Path(run.path or "", f"{kind}.png")
    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise ValueError(f"{out} must be a .png file in a folder that exists.")
    if image and image.resolve() == out.resolve():
        raise ValueError(f"The picture would overwrite its input, {image}. Choose another --out.")
    with replacing(out) as partial:
        if kind == "dream":
            _dream(run, image, layer, size, steps).save(partial, "png")
        else:
            _figure(kind, run, image, layer).savefig(partial, format="png", dpi=_DOTS_PER_INCH)
    return out


def _figure(kind: str, run: Run, image: Path | None, layer: str | None) -> Figure:
    if kind == "curves":
        return charts.curves(run.history)
    if kind == "confusion":
        return charts.confusion(run.confusion, run.classes)
    if kind == "filters":
        return insides.filters(run.model)
    x = run.batch([image])[:1] if image else _example(run)
    return (insides.features if kind == "features" else insides.deconv)(run.model, x, layer)


def _example(run: Run) -> Tensor:
    try:
        dataset = data.load(run.settings.data, row_shape=run.preprocessing.row_shape)
    except OSError as error:
        raise ValueError(f"Name an image, as the run's own data is not at hand: {error}") from error
    return run.inputs((dataset.test or dataset.train).take(np.arange(1)))


def _dream(run: Run, image: Path | None, layer: str | None, size: int, steps: int) -> Image.Image:
    scaling = run.preprocessing
    if scaling.channels not in (1, 3):
        raise ValueError(
            f"A dream is grey or RGB, but the model takes {scaling.channels} channels."
        )
    start = _start(image, scaling.channels, size)
    pixels = dreaming.dream(run.model, start, scaling.mean, scaling.std, layer, steps)
    return Image.fromarray((255 * pixels).round().astype(np.uint8).transpose(1, 2, 0).squeeze())


def _start(image: Path | None, channels: int, size: int) -> Array:
    if image is None:
        return np.random.default_rng(0).uniform(0.45, 0.55, (channels, size, size))
    picture = open_image(image, size).convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(ImageOps.contain(picture, (size, size))).transpose(2, 0, 1) / 255

"""DeepDream: changes an image, from coarse to fine, so that a layer sees more of what it saw."""

from collections.abc import Sequence

import numpy as np

import pycnn
from pycnn import nn
from pycnn.dtypes import Array, float32
from pycnn.show.backbone import Backbone
from pycnn.show.grids import resized

_OCTAVES, _OCTAVE_SCALE = 4, 1.4
_STEP = 0.012  # the deviation of a step, as a share of a pixel's range
_BANDS = 4
_JITTER = 16  # pixels


def dream(
    model: nn.Module,
    pixels: Array,
    mean: Sequence[float],
    std: Sequence[float],
    layer: str | None = None,
    steps: int = 20,
    seed: int = 0,
) -> Array:
    """Pixels (C, H, W) from 0 to 1, after `steps` of gradient ascent at each of four scales.

    The model takes (pixels - mean) / std. By default the layer is its last stage but one.
    """
    backbone, rng = Backbone(model), np.random.default_rng(seed)
    device = next(iter(model.parameters())).device
    centre, scale = (np.array(each, float32)[:, None, None] for each in (mean, std))

    def as_input(image: Array) -> pycnn.Tensor:
        return pycnn.tensor(((image - centre) / scale)[None], device=device, requires_grad=True)

    @pycnn.enable_grad()
    def energy_gradient(image: Array) -> Array:
        """A random shift keeps the net's strides from leaving a grid."""
        shift = rng.integers(-_JITTER, _JITTER + 1, 2)
        x = as_input(np.roll(image, shift, (1, 2)))
        output = backbone.taps(x, layer)[-1].output
        (gradient,) = pycnn.autograd.grad(output, x, output.detach())
        return np.roll(gradient.numpy()[0], -shift, (1, 2))

    pixels = pixels.astype(float32)
    if layer is None:
        stages = backbone.chosen(as_input(pixels), None)
        layer = stages[-2 if len(stages) > 3 else -1].name
    detail = np.zeros_like(pixels)
    for octave in reversed(range(_OCTAVES)):
        size = [round(side / _OCTAVE_SCALE**octave) for side in pixels.shape[1:]]
        base = resized(pixels, *size)
        image = base + resized(detail, *size)
        for _ in range(steps):
            image = np.clip(image + _STEP * _unit(_balanced(energy_gradient(image), _BANDS)), 0, 1)
        detail = image - base
    return image


def _balanced(gradient: Array, bands: int) -> Array:
    """With equal strength in each band of frequencies; as it comes, it is mostly fine noise."""
    if bands == 1:
        return _unit(gradient)
    _, height, width = gradient.shape
    coarse = resized(gradient, (height + 1) // 2, (width + 1) // 2)
    fine = gradient - resized(coarse, height, width)
    return _unit(fine) + resized(_balanced(coarse, bands - 1), height, width)


def _unit(values: Array) -> Array:
    return values / (values.std() or 1)

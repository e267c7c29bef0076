"""Augmented batches."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import GatherBatch
from pycnn.problems.random import CHANCES
from pycnn.problems.sampling import CropRule, DistortionRule
from pycnn.reference.indexing import checked_indices
from pycnn.reference.random import draw_key, random24
from pycnn.reference.registry import Values, reference_for


def _uniform(low: int, high: int, number: int) -> int:
    return low + number * (high - low + 1) // CHANCES


def _origin(slack: int, anchor: int, shift: int, number: int) -> int:
    low, high = sorted((0, slack)) if anchor < 0 else (slack * anchor // 2,) * 2
    return _uniform(low - shift, high + shift, number)


def _resampling(stored: int, outputs: int, origin: int, extent: int) -> Array:
    """The (outputs, stored) matrix of linear interpolation within a crop."""
    centres = np.clip((np.arange(outputs) + 0.5) * extent / outputs - 0.5, 0, extent - 1)
    return np.maximum(0, 1 - np.abs(origin + centres[:, None] - np.arange(stored)))


def _taps(at: Array, stored: int, zoom: float) -> list[tuple[Array, Array]]:
    """The two pixels around places that are measured from the image's edge, with their weights."""
    coverage = np.clip(np.minimum(at, stored - at) * zoom + 0.5, 0, 1)
    whole, share = np.divmod(np.clip(at - 0.5, 0, stored - 1), 1)
    first = whole.astype(int)
    return [(first, (1 - share) * coverage), (np.minimum(first + 1, stored - 1), share * coverage)]


def _crop(image: Array, rule: CropRule, numbers: Array, angle: float | None) -> Array:
    height = _uniform(rule.shortest, rule.tallest, numbers[0])
    width = -(-height * rule.w // rule.h)
    top = _origin(rule.stored_h - height, rule.anchor_y, rule.shift, numbers[1])
    left = _origin(rule.stored_w - width, rule.anchor_x, rule.shift, numbers[2])
    mirrored = numbers[3] < rule.flip
    if angle is not None:
        down, right = (
            np.indices((rule.h, rule.w)) + 0.5 - np.reshape((rule.h, rule.w), (2, 1, 1)) / 2
        )
        turned = (right + 1j * down) * np.exp(1j * angle)
        across = -turned.real if mirrored else turned.real
        rows = _taps(top + height * (0.5 + turned.imag / rule.h), rule.stored_h, rule.h / height)
        cols = _taps(left + width * (0.5 + across / rule.w), rule.stored_w, rule.w / width)
        return np.sum([image[y, x] * (a * b)[..., None] for y, a in rows for x, b in cols], 0)
    vertical = _resampling(rule.stored_h, rule.h, top, height)
    horizontal = _resampling(rule.stored_w, rule.w, left, width)
    crop = (vertical @ image.transpose(2, 0, 1) @ horizontal.T).transpose(1, 2, 0)
    return crop[:, ::-1] if mirrored else crop


def _grey(image: Array) -> Array:
    return image @ (0.299, 0.587, 0.114) if image.shape[-1] == 3 else image.mean(-1)


def _turn_hue(image: Array, turns: float) -> Array:
    """By way of HSV."""
    (r, g, b), value, chroma = image.transpose(2, 0, 1), image.max(-1), np.ptp(image, axis=-1)
    sides = np.stack((g - b, b - r, r - g)) / np.where(chroma, chroma, 1)
    sixths = np.choose(image.argmax(-1), sides) + 2 * image.argmax(-1) + 6 * turns
    phase = (sixths[..., None] + (5, 3, 1)) % 6
    return value[..., None] - chroma[..., None] * np.clip(np.minimum(phase, 4 - phase), 0, 1)


def _recolour(image: Array, rule: DistortionRule, changes: Array) -> Array:
    def blend(origin: Array | float, factor: float) -> Array:
        return np.clip(origin + (image - origin) * factor, rule.black, rule.white)

    brightness, contrast, saturation, hue = changes
    image = blend(rule.black, brightness)
    image = blend(_grey(image).mean(), contrast)
    if image.shape[-1] != 3:
        return image
    return _turn_hue(blend(_grey(image)[..., None], saturation), hue)


def draw_distortions(problem: GatherBatch, key: Array) -> Array:
    """For each image: its angle, its factors of brightness, contrast and saturation, its hue."""
    reach, middle = np.array(problem.distortion[:5]), np.array((0, 1, 1, 1, 0))
    low = np.where(middle, np.maximum(0, middle - reach), -reach)
    numbers = random24(draw_key(key.reshape(1), np.zeros(1, np.int64)), 5 * problem.batch)
    return low + (middle + reach - low) * numbers.reshape(-1, 5) / CHANCES


@reference_for(GatherBatch)
def gather_batch(
    problem: GatherBatch,
    images: Array,
    labels: Array,
    indices: Array,
    scale: Array,
    offset: Array,
    key: Array,
    fault: Array,
) -> Values:
    valid, fault = checked_indices(indices, problem.count, fault)
    indices = indices * valid
    numbers = random24(key, 4 * problem.batch).reshape(-1, 4)
    x = np.zeros(problem.operand("x").shape)
    for slot, drawn in enumerate(draw_distortions(problem, key)):
        angle = drawn[0] if problem.augment.rotate else None
        x[slot] = _crop(images[indices[slot]], problem.rule, numbers[slot], angle)
        if problem.augment.recolours:
            x[slot] = _recolour(x[slot], problem.distortion, drawn[1:])
    return {"x": x * scale + offset, "y": labels[indices], "fault": fault}

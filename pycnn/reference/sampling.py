"""The random generator, dropout and augmented batches."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import Draw, Dropout, GatherBatch
from pycnn.problems.sampling import CHANCES, CropRule
from pycnn.reference.pooling import checked_indices
from pycnn.reference.registry import Values, reference_for


def _scramble(bits: Array) -> Array:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def _random24(key: Array, count: int) -> Array:
    """The first `count` numbers of a key's stream."""
    low, high = key.reshape(1).view(np.uint32)
    return (_scramble(_scramble(np.arange(count, dtype=np.uint32) + low) ^ high) >> 8).astype(int)


@reference_for(Draw)
def draw(problem: Draw, generator: Array) -> Values:
    seed, count = generator.view(np.uint64).reshape(2, 1)
    bits = seed + (count + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return {"key": (bits ^ bits >> 31).view(np.int64), "generator": np.add(generator, (0, 1))}


@reference_for(Dropout)
def dropout(problem: Dropout, x: Array, key: Array) -> Values:
    return {"y": np.where(_random24(key, problem.size) < problem.threshold, 0, x * problem.scale)}


def _uniform(low: int, high: int, number: int) -> int:
    return low + number * (high - low + 1) // CHANCES


def _origin(slack: int, anchor: int, shift: int, number: int) -> int:
    low, high = sorted((0, slack)) if anchor < 0 else (slack * anchor // 2,) * 2
    return _uniform(low - shift, high + shift, number)


def _resampling(stored: int, outputs: int, origin: int, extent: int) -> Array:
    """The (outputs, stored) matrix of linear interpolation within a crop."""
    centres = np.clip((np.arange(outputs) + 0.5) * extent / outputs - 0.5, 0, extent - 1)
    return np.maximum(0, 1 - np.abs(origin + centres[:, None] - np.arange(stored)))


def _crop(image: Array, rule: CropRule, numbers: Array) -> Array:
    height = _uniform(rule.shortest, rule.tallest, numbers[0])
    width = -(-height * rule.w // rule.h)
    top = _origin(rule.stored_h - height, rule.anchor_y, rule.shift, numbers[1])
    left = _origin(rule.stored_w - width, rule.anchor_x, rule.shift, numbers[2])
    rows = _resampling(rule.stored_h, rule.h, top, height)
    cols = _resampling(rule.stored_w, rule.w, left, width)
    crop = (rows @ image.transpose(2, 0, 1) @ cols.T).transpose(1, 2, 0)
    return crop[:, ::-1] if numbers[3] < rule.flip else crop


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
    numbers = _random24(key, 4 * problem.batch).reshape(-1, 4)
    x = np.zeros(problem.operand("x").shape)
    for slot, index in enumerate(indices):
        x[slot] = _crop(images[index], problem.rule, numbers[slot])
    return {"x": x * scale + offset, "y": labels[indices], "fault": fault}

"""A search for a step length that meets the strong Wolfe conditions, with PyTorch's trials."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pycnn.core import Tensor

# The share of the predicted decrease that a step must achieve, and of the slope that may remain.
_DECREASE, _CURVATURE = 1e-4, 0.9
_MIN_MOVE = 1e-9


class Point(NamedTuple):
    """The function at one step length along a direction."""

    step: float
    loss: float
    slope: float
    gradient: Tensor


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, step: float, reach: float, retries: int
) -> Point:
    """A point that meets the conditions, or the lower end of the bracket once `retries` are spent.

    `reach` is how far a step of one moves the parameter that moves most.
    """

    def too_high(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.step * start.slope

    def flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Longer and longer steps, until two of them bracket such a point.
    last, trial, tried = start, probe(step), 0
    while tried < retries and not (too_high(trial) or (tried > 1 and trial.loss >= last.loss)):
        if flat(trial):
            return trial
        if trial.slope >= 0:
            break
        bounds = trial.step + (trial.step - last.step) / 100, 10 * trial.step
        last, trial, tried = trial, probe(_cubic_minimum(last, trial, *bounds)), tried + 1
    low, high = _by_loss(last if tried < retries else start, trial)

    crept = False  # whether the last trial hardly narrowed the bracket
    for _ in range(tried, retries):
        left, right = sorted((low.step, high.step))
        if (right - left) * reach < _MIN_MOVE:
            break
        step, margin = _cubic_minimum(low, high, left, right), (right - left) / 10
        near_end = min(right - step, step - left) < margin
        crept = near_end and not crept and left < step < right
        trial = probe(step if crept else min(max(step, left + margin), right - margin))
        if too_high(trial) or trial.loss >= low.loss:
            low, high = _by_loss(low, trial)
        elif flat(trial):
            return trial
        else:
            low, high = trial, low if trial.slope * (high.step - low.step) >= 0 else high
    return low


def _by_loss(a: Point, b: Point) -> tuple[Point, Point]:
    return (a, b) if a.loss <= b.loss else (b, a)


@np.errstate(all="ignore")
def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """The minimum, within bounds, of the cubic through two points; if it has none, halfway."""
    width = np.float64(b.step - a.step)
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    square = bend * bend - a.slope * b.slope
    if not square >= 0:
        return (low + high) / 2
    root = np.copysign(np.sqrt(square), width)
    step = b.step - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    return min(max(float(step), low), high)

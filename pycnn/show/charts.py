"""Training curves and the confusion matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pycnn.dtypes import Array
from pycnn.show.grids import shortened

History = Sequence[Mapping[str, float]]

_MAX_NAMED, _MAX_COUNTED = 50, 20  # classes that still leave room for names, and for counts


def curves(history: History, best_step: int | None = None) -> Figure:
    """Loss and accuracy by step, from records with those keys, bare or after `val_` or `test_`."""
    if not history:
        raise ValueError("There is no training history to draw.")
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for axes, key in ((loss, "loss"), (accuracy, "accuracy")):
        _curve(axes, history, key, "training", "-")
        _curve(axes, history, f"val_{key}", "validation", "o-")
        _curve(axes, history, f"test_{key}", "test", "o-")
        if best_step is not None:
            axes.axvline(best_step, color="grey", linestyle=":", label="weights kept")
        axes.set(xlabel="step", title=key.capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    low, high = loss.dataLim.intervaly
    if low > 0 and high > 10 * low:
        loss.set_yscale("log")
        loss.yaxis.set_major_formatter("{x:g}")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _curve(axes: Axes, history: History, key: str, label: str, style: str) -> None:
    points = [(each["step"], each[key]) for each in history if each.get(key) is not None]
    if points:
        steps, values = zip(*points, strict=True)
        axes.plot(steps, values, style if len(points) > 1 else "o", label=label, markersize=4)


def confusion(matrix: Array, classes: Sequence[str]) -> Figure:
    """Counts by [true, predicted] class, coloured by their share of the true class."""
    matrix, count = np.asarray(matrix), len(classes)
    if matrix.shape != (count, count) or not matrix.any():
        raise ValueError(f"{count} classes need a {count}x{count} matrix of counts, not all zero.")
    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    side = np.clip(2.5 + 0.45 * count, 4.5, 12)
    figure = Figure(figsize=(side + 1.2, side), layout="constrained")
    axes = figure.subplots()
    # The root lets the rare mistakes show beside the diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    figure.colorbar(image, format=PercentFormatter(1), label="share of the true class", shrink=0.8)
    correct = matrix.trace() / matrix.sum()
    axes.set(xlabel="predicted", ylabel="true", title=f"{correct:.2%} of {matrix.sum():,} right")
    if count <= _MAX_NAMED:
        names = list(map(shortened, classes))
        slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_yticks(range(count), names, parse_math=False)
        axes.set_xticks(
            range(count), names, parse_math=False, **(slant if max(map(len, names)) > 2 else {})
        )
    for true, predicted in np.argwhere(matrix) if count <= _MAX_COUNTED else ():
        colour = "white" if shares[true, predicted] > 0.35 else "black"
        axes.text(
            predicted, true, matrix[true, predicted], color=colour, ha="center", va="center", size=9
        )
    return figure

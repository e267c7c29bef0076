"""The images that a run gets wrong, among those that it was not trained on."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pycnn.data.sources import Source
from pycnn.show.grids import Section, Tile, as_pixels, grid, shortened
from pycnn.train import Run
from pycnn.train.ensemble import scored

_COLUMNS, _TILE_INCHES = 6, 1.8


def mistakes(
    run: Run | str | Path, data: Source | None = None, count: int = 24, progress: bool = True
) -> Figure:
    """Of the images that `evaluate` scores, the `count` misclassified ones of highest loss."""
    if count < 1:
        raise ValueError(f"count must be 1 or more, not {count}.")
    run = run if isinstance(run, Run) else Run.load(run)
    split, log_probabilities = scored(run, data, progress=progress)
    assert split.labels is not None
    predicted = log_probabilities.argmax(1)
    wrong = np.flatnonzero(predicted != split.labels)
    worst = wrong[np.argsort(log_probabilities[wrong, split.labels[wrong]], kind="stable")[:count]]

    def caption(index: int) -> str:
        assert split.labels is not None
        said, true = (shortened(run.classes[each[index]], 18) for each in (predicted, split.labels))
        name = shortened(Path(split.images.name(split.rows[index])).name, 28)
        return f"true: {true}\nsaid: {said} {np.exp(log_probabilities[index].max()):.0%}\n{name}"

    heading = f"{len(wrong):,} of {len(split):,} held-out images are misclassified"
    heading += f"; these {count} have the highest loss" if len(wrong) > count else ""
    tiles: list[Tile] = []
    if len(worst):
        images = as_pixels(run.inputs(split.take(worst)), run.preprocessing)
        tiles += map(Tile, images, map(caption, worst))
    return grid([Section(heading, tiles)], _COLUMNS, _TILE_INCHES)

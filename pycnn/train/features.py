"""A frozen model's features, computed once, so that its new head trains in seconds."""

from dataclasses import replace

import numpy as np

from pycnn.data import Split
from pycnn.data.images import Form, Images
from pycnn.dtypes import Array, float32
from pycnn.problems.window import Pair


class Features(Images):
    """Each vector poses as an image of one pixel, on a scale that preprocessing leaves alone."""

    dtype, peak = float32, 1.0

    def __init__(self, vectors: Array) -> None:
        self._vectors = vectors

    def __len__(self) -> int:
        return len(self._vectors)

    @property
    def size(self) -> Pair:
        return 1, 1

    @property
    def channels(self) -> int:
        return self._vectors.shape[1]

    def read(self, rows: Array, form: Form) -> Array:
        return self._vectors[rows, None, None]

    def in_place_of(self, split: Split) -> Split:
        return replace(split, images=self, rows=np.arange(len(self)))

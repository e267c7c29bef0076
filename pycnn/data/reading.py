"""How a data set's files are to be read."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from pycnn.data.dataset import Split
from pycnn.data.image_files import FileImages
from pycnn.problems import Shape

UNREAD = Split(FileImages([]), np.arange(0))  # in place of a training part that was not needed


class Reading(NamedTuple):
    row_shape: Shape | None = None
    training: bool = True  # whether the training part is needed even where there is another
    divides: bool = True  # whether a column may divide a table of pixels into parts

    def skips(self, part: str, parts: Collection[str]) -> bool:
        return part == "train" and not self.training and len(parts) > 1

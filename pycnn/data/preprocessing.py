"""The way from an image of any size and scale to a model's input. A run keeps it."""

from dataclasses import dataclass, replace
from math import inf, isfinite
from numbers import Integral
from typing import Any, Self

import numpy as np

from pycnn.data.dataset import Split
from pycnn.data.images import BLOCK_BYTES, LARGEST_SIDE, Form, Images, spread
from pycnn.data.scale import BYTES, UNIT, Scale
from pycnn.dtypes import Array, DType, float32
from pycnn.problems import Augment, Shape
from pycnn.problems.base import require_fields
from pycnn.problems.window import Pair

RESAMPLING = ("nearest", "bilinear", "bicubic", "lanczos")


@dataclass(frozen=True)
class Preprocessing:
    """The host fits an image to `stored`; the device cuts out `crop` of it, scaled to `size`."""

    size: Pair
    stored: Pair
    mean: tuple[float, ...]  # for each channel, of pixels that run from 0 to 1
    std: tuple[float, ...]
    crop: float = 1.0
    resample: str = "bilinear"
    scale: Scale = Scale()
    row_shape: Shape | None = None

    def __post_init__(self) -> None:
        sides = f"two whole numbers from 1 to {LARGEST_SIDE}"
        rules = {
            "size": (_is_size(self.size), sides),
            "stored": (_is_size(self.stored), sides),
            "mean": (self.mean and all(map(isfinite, self.mean)), "a number for each channel"),
            "std": (
                len(self.std) == len(self.mean) and all(0 < each < inf for each in self.std),
                "a positive number for each channel",
            ),
            "crop": (0 < self.crop <= 1, "above 0 and at most 1"),
            "resample": (self.resample in RESAMPLING, f"one of {', '.join(RESAMPLING)}"),
        }
        require_fields(self, rules)

    @classmethod
    def plain(cls, split: Split, size: Pair, channels: int, crop: float = 1.0) -> Self:
        """Pixels from 0 to 1. Small images stay small on the device, which enlarges each batch."""
        own, scale = split.images.size, split.images.scale(split.rows)
        enlargeable = own and own[0] <= size[0] and own[0] * size[1] == own[1] * size[0]
        stored = own if own and enlargeable else (round(size[0] / crop), round(size[1] / crop))
        return cls(size, stored, (0.0,) * channels, (1.0,) * channels, crop, scale=scale)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        values = _with_tuples(values)
        if "white" in values:  # format 1, which kept nothing else of the scale
            white = values.pop("white")
            full = UNIT if white == 1 else (BYTES[0], white)
            return cls(**values, scale=Scale(white, type=None, full=full))
        values["scale"] = Scale(**_with_tuples(values["scale"]))
        return cls(**values)

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def form(self) -> Form:
        return Form(self.stored, self.channels, self.resample, self.scale)

    def dtype(self, images: Images) -> DType:
        """In which those images are held once they are read."""
        return self.form.dtype(images)

    @property
    def zoom(self) -> float:
        return self.size[0] / max(1, round(self.stored[0] * self.crop))

    def crops(self, ten: bool = False) -> list[Augment]:
        """The centre; or the centre and the four corners, each also mirrored."""
        anchors = ((1, 1), (0, 0), (0, 2), (2, 0), (2, 2)) if ten else ((1, 1),)
        flips, zoom = (0.0, 1.0) if ten else (0.0,), (self.zoom, self.zoom)
        return [Augment(flip, 0, zoom, anchor) for anchor in anchors for flip in flips]

    def standardised(self, split: Split) -> Self:
        """With the mean and deviation of a sample of the images."""
        most = BLOCK_BYTES // 4 // (self.stored[0] * self.stored[1] * self.channels)
        sample = split.read(spread(len(split), min(max(most, 16), 2048)), self.form)
        span = np.float64(self.scale.white - self.scale.black)
        planes = [sample[..., channel] / span for channel in range(self.channels)]
        mean = tuple(float(plane.mean()) for plane in planes)
        std = tuple(float(plane.std()) if np.ptp(plane) else 1.0 for plane in planes)
        return replace(self, mean=mean, std=std)

    def scale_and_offset(self) -> tuple[Array, Array]:
        """For each channel, what takes the pixels that were read to the model's input."""
        mean, std = np.array(self.mean), np.array(self.std)
        scale = 1 / ((self.scale.white - self.scale.black) * std)
        return scale.astype(float32), (-mean / std).astype(float32)


def _is_size(size: Pair) -> bool:
    return len(size) == 2 and all(isinstance(n, Integral) and 0 < n <= LARGEST_SIDE for n in size)


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(each) if isinstance(each, list) else each for key, each in values.items()}

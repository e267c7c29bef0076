"""Augmented batches, gathered from a data set that lies on the device."""

from collections.abc import Iterator
from math import inf, radians
from typing import NamedTuple

from pycnn.dtypes import DType, float32, int64, uint8
from pycnn.problems.base import FAULT, KEY, Operand, Problem, problem, require_fields, require_float
from pycnn.problems.random import CHANCES
from pycnn.problems.window import Pair


class Augment(NamedTuple):
    """How a crop is cut from a stored image. Pixels from outside that image are zero.

    The last five fields are those of torchvision's RandomRotation and ColorJitter, and apply to
    the crop in their order here. Saturation and hue change only RGB images.
    """

    flip: float = 0.0  # the chance of a left-right mirror
    shift: int = 0  # the crop moves by up to this many pixels each way
    zoom: tuple[float, float] = (1.0, 1.0)  # the range of magnification, sampled bilinearly
    anchor: Pair | None = (1, 1)  # 0 top or left, 1 centre, 2 bottom or right; None: anywhere
    rotate: float = 0.0  # up to this many degrees each way
    brightness: float = 0.0  # each of these three is multiplied by 1 - value to 1 + value
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0  # up to this share of a turn each way

    @property
    def recolours(self) -> bool:
        return any((self.brightness, self.contrast, self.saturation, self.hue))

    def validate(self) -> None:
        factors = ("brightness", "contrast", "saturation")
        rules = {
            "flip": (0 <= self.flip <= 1, "from 0 to 1"),
            "shift": (self.shift >= 0, "0 or more"),
            "zoom": (0 < self.zoom[0] <= self.zoom[1], "a positive, rising range"),
            "rotate": (0 <= self.rotate <= 180, "from 0 to 180 degrees"),
            **{name: (0 <= getattr(self, name) < inf, "0 or more") for name in factors},
            "hue": (0 <= self.hue <= 0.5, "from 0 to 0.5"),
        }
        require_fields(self, rules)


class CropRule(NamedTuple):
    """An Augment in whole numbers, as kernels/common/batch.h takes it."""

    stored_h: int
    stored_w: int
    h: int
    w: int
    shortest: int  # the range of a crop's height, in stored pixels
    tallest: int
    anchor_y: int  # -1: anywhere
    anchor_x: int
    shift: int
    flip: int  # out of CHANCES


class DistortionRule(NamedTuple):
    """The rest of an Augment, as kernels/common/distortion.h takes it."""

    angle: float  # in radians
    brightness: float
    contrast: float
    saturation: float
    hue: float
    black: float
    white: float


@problem
class GatherBatch(Problem):
    """x[i] = crop(images[indices[i]]) * scale + offset, per channel; y[i] = labels[indices[i]].

    A bad index is a fault, and gives image 0.
    """

    count: int
    batch: int
    channels: int
    stored: Pair
    size: Pair
    source: DType
    dtype: DType = float32
    augment: Augment = Augment()
    levels: tuple[float, float] = (0.0, 255.0)  # black and white, where changed colours saturate

    def __post_init__(self) -> None:
        require_float("batch", self.dtype)
        if self.count < 1:
            raise ValueError("A batch cannot be taken from a data set with no images.")
        if self.source not in (uint8, float32):
            raise TypeError(f"Stored images are uint8 or float32, not {self.source}.")
        self.augment.validate()
        require_fields(self, {"levels": (-inf < self.levels[0] < self.levels[1] < inf, "rising")})

    @property
    def rule(self) -> CropRule:
        flip, shift, (low, high), anchor, *_ = self.augment
        shortest, tallest = (max(1, round(self.size[0] / zoom)) for zoom in (high, low))
        anchors, chances = anchor or (-1, -1), round(flip * CHANCES)
        return CropRule(*self.stored, *self.size, shortest, tallest, *anchors, shift, chances)

    @property
    def distortion(self) -> DistortionRule:
        *_, rotate, brightness, contrast, saturation, hue = self.augment
        limits = radians(rotate), brightness, contrast, saturation, hue
        return DistortionRule(*map(float, (*limits, *self.levels)))

    @property
    def traffic(self) -> int:
        x = self.operand("x")
        return x.size * self.source.itemsize + x.nbytes

    def declare(self) -> Iterator[Operand]:
        yield Operand("images", (self.count, *self.stored, self.channels), self.source)
        yield Operand("labels", (self.count,), int64)
        yield Operand("indices", (self.batch,), int64)
        yield Operand("scale", (self.channels,), float32)
        yield Operand("offset", (self.channels,), float32)
        yield KEY
        yield FAULT
        yield Operand("x", (self.batch, *self.size, self.channels), self.dtype, "write")
        yield Operand("y", (self.batch,), int64, "write")

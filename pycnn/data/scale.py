"""What a pixel's value means: fixed from the training images, and applied to each image alone."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from pycnn.dtypes import Array, DType, float32, uint8
from pycnn.problems.base import require_fields

Range = tuple[float, float]

BYTES, UNIT, SIGNED_UNIT = (0.0, 255.0), (0.0, 1.0), (-1.0, 1.0)
_TYPES = {"uint8": "u1", "uint16": "u2", "integer": "i4", "float": "f4"}
_SMALL = 16  # floats up to this, standardised or not, suit a model as they are
_OVERSHOOT = 0.25  # resampling takes pixels a little beyond 0 and 1
_HOT_SHARE = 0.05  # of an image's pixels
_EACH_IMAGE = (1, 2, 3)


def type_of(dtype: DType) -> str:
    """One of the four types that the rules of conversion tell apart."""
    if dtype.kind == "u" and dtype.itemsize <= 2:
        return f"uint{8 * dtype.itemsize}"
    return "integer" if dtype.kind in "iu" else "float"


def are_bytes(pixels: Array) -> Array:
    """For each image, whether it has only whole numbers from 0 to 255."""
    if pixels.dtype == uint8:
        return np.ones(len(pixels), bool)
    with np.errstate(invalid="ignore"):  # what does not fit comes out changed, as it should
        return np.asarray((pixels == pixels.astype(uint8)).all(axis=_EACH_IMAGE))


@dataclass(frozen=True)
class Scale:
    """A model sees (pixel - black) / (white - black). The other fields describe the training
    images, so that an image of another type can be converted or refused."""

    white: float = 1.0
    black: float = 0.0
    type: str | None = "float"  # None in a run of format 1, which did not record it
    seen: Range | None = None  # the least and the greatest pixel, apart from hot ones
    full: Range | None = None  # the usual range that those lie in, if there is one
    faintest: float = 0.0  # the least peak of an image that is not blank

    def __post_init__(self) -> None:
        rules = {
            "white": (-inf < self.black < self.white < inf, "a number above black"),
            "type": (self.type is None or self.type in _TYPES, f"one of {', '.join(_TYPES)}"),
        }
        require_fields(self, rules)

    @classmethod
    def of(cls, type_: str, ranges: Array, bytewise: bool, image: Callable[[int], Array]) -> Self:
        """For training images whose least and greatest pixels are the rows of `ranges`."""
        low, high = float(ranges.min()), float(ranges.max())
        if not bytewise:
            low = -_greatest(-ranges[:, 0], lambda i: -image(i).astype(float))
            high = _greatest(ranges[:, 1], image)
        peaks = np.abs(ranges).max(axis=1)
        peak = max(high, -low)
        faintest = float(peaks.min(initial=peak, where=peaks > 0))
        whole = type_ != "float" or (bytewise and peak > _SMALL)
        large = peak > 1 if whole else np.median(peaks[peaks >= faintest]) > _SMALL
        full = _full_range(low, high, whole, bool(large))
        white, black = max(255.0, peak) if full == BYTES or (large and peak > _SMALL) else 1.0, 0.0
        # Padding is black, so black must lie near the pixels: 0 K is far from a thermal image.
        if white > 1 and full != BYTES and max(low, -high) > high - low > 0:
            white, black = high, low
        return cls(white, black, type_, (low, high) if low < high else None, full, faintest)

    @property
    def dtype(self) -> DType:
        """An array type for images like the training images."""
        return np.dtype(_TYPES[self.type or ("uint8" if self.full == BYTES else "float")])

    def convert(self, pixels: Array, type_: str, name: Callable[[int], str]) -> Array:
        """Images of (N, H, W, C) on this scale, less black. `name(i)` names image i in errors."""
        if pixels.dtype == uint8 and type_ != "float" and self.full == BYTES:
            return pixels
        values = pixels.astype(np.result_type(pixels.dtype, float32))
        low, high = values.min(axis=_EACH_IMAGE), values.max(axis=_EACH_IMAGE)

        def refuse(wrong: Array, advice: str) -> None:
            if self.seen and wrong.any():
                i = int(wrong.argmax())
                raise ValueError(
                    f"{name(i)} has {type_} pixels from {low[i]:g} to {high[i]:g}, but the "
                    f"training images had {self.type} pixels from {self.seen[0]:g} to "
                    f"{self.seen[1]:g}. {advice}"
                )

        whites = self._own_whites(pixels, type_, low, high)
        converted = whites > 0
        if self.full is None:
            refuse(converted, "No rule converts one to the other: give it on the training scale.")
        elif converted.any():
            refuse(
                (whites == 65535) & (high > 255) & (high < 4096),
                "It could have 10, 12 or 16 bits: give it on the training scale.",
            )
            start, end = self.full
            own = whites[converted, None, None, None]
            values[converted] = values[converted] * (end - start) / own + start
        refuse(~converted & self._are_off_scale(values, low, high), "Give it on that scale.")
        return (values - self.black if self.black else values).astype(float32, copy=False)

    def _own_whites(self, pixels: Array, type_: str, low: Array, high: Array) -> Array:
        """The value of a full pixel in each image, or 0 if it is on this scale already."""
        top = self.full[1] if self.full else inf
        as_it_is = np.zeros(len(pixels))
        if top == 1 and type_ != "float":
            masks = (high <= 1) & (self.type != "float")
            if type_ == "integer":
                masks |= ~are_bytes(pixels)
            return np.where(masks, 0, 65535 if type_ == "uint16" else 255)
        if top == 1:
            brightest = 1 if self.seen else _SMALL
            bright = high > brightest
            return np.where(bright & are_bytes(pixels), 255, 0) if bright.any() else as_it_is
        if type_ == "float":
            unit = (low >= -_OVERSHOOT) & (high <= 1 + _OVERSHOOT) & (high > 0)
            return np.where(unit & (top < inf) & self._has_none_below(1 + _OVERSHOOT), 1, 0)
        if type_ == "uint8" and self.type != "uint8":
            return as_it_is + 255
        if type_ == "uint16" and self.type != "uint16" and top == 255:
            return np.where(high > 255, 65535, 0)
        return as_it_is

    def _has_none_below(self, peak: float) -> bool:
        """Whether floats that are this small cannot be on the training scale."""
        return self.type != "float" or self.faintest > peak

    def _are_off_scale(self, values: Array, low: Array, high: Array) -> Array:
        """A few hot pixels do not put an image on another scale; a tenth of its pixels do."""
        wrong = np.zeros(len(values), bool)
        if self.seen is None:
            return wrong
        start, end = self.full or self.seen
        margin = (end - start) * (0.5 if self.full else 4)
        start, end = start - margin, end + margin
        for i in np.flatnonzero((low < start) | (high > end)):
            wrong[i] = np.mean((values[i] < start) | (values[i] > end)) > 0.1
        if self.white >= 255 and self._has_none_below(4 * _SMALL):  # standardised, for example
            for i in np.flatnonzero((low >= -_SMALL) & (high <= _SMALL)):
                wrong[i] |= (values[i] % 1).any()
        return wrong


def _greatest(peaks: Array, image: Callable[[int], Array]) -> float:
    """Leaves out hot pixels: a few, in a few images, that lie far beyond all of the others."""
    few = 0 if len(peaks) < 10 else max(1, len(peaks) // 100)
    rest = np.sort(peaks)[-1 - few]
    far = np.flatnonzero(peaks > 1.5 * rest).tolist() if rest > 0 else []
    hot = [i for i in far if np.mean(image(i) > rest) <= _HOT_SHARE]
    return float(np.delete(peaks, hot).max())


def _full_range(low: float, high: float, whole: bool, large: bool) -> Range | None:
    if -1 <= low < -0.5 and 0.5 < high <= 1:
        return SIGNED_UNIT
    if low >= -_OVERSHOOT and _OVERSHOOT < high <= 1 + _OVERSHOOT:
        return UNIT
    if low >= 0 and large and high <= 255 and (whole or high > 127):
        return BYTES
    if large and max(abs(low), abs(high - 255)) <= 32:  # bytes that were resampled or sharpened
        return BYTES
    if low >= 0 and large and whole and high <= 65535:
        return 0.0, 2.0 ** int(high).bit_length() - 1
    return None

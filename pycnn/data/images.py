"""Sequences of images, held as one array or as files, and their conversion to one size."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import isqrt, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pycnn.dtypes import Array, DType, float32, uint8
from pycnn.problems import Shape
from pycnn.problems.window import Pair

LARGEST_SIDE = 16_384
BLOCK_BYTES = 2**24  # how much is handled at a time, so that data need not fit in memory
IMAGE_SUFFIX = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|png|p[bgnp]m|tiff?|webp)", re.IGNORECASE)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_LUMA = np.array([0.299, 0.587, 0.114], float32)
# Whether an image's channels come first or last is told by which axis has such a length.
_CHANNEL_COUNTS = (1, 2, 3, 4)


class Form(NamedTuple):
    """What images are converted to: scaled until they cover `size`, then cut at the centre."""

    size: Pair
    channels: int
    resample: str = "bilinear"


class Images(ABC):
    dtype: DType = uint8  # of what `read` gives
    peak: float = 255.0  # the largest magnitude that a pixel has

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> Pair | None:
        """The height and width, if the images share them."""

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @abstractmethod
    def read(self, rows: Array, form: Form) -> Array:
        """Those images, as (N, H, W, C)."""

    def fingerprint(self) -> str:
        """Tells these images from others, without reading all of them."""
        sample = self.read(spread(len(self), 64), Form(self.size or (1, 1), self.channels))
        return hashlib.sha256(sample.tobytes()).hexdigest()

    @property
    def white(self) -> float:
        """The value of a full pixel. Small floats, standardised or not, are taken as they are."""
        return max(255.0, self.peak) if self.dtype == uint8 or self.peak > 16 else 1.0


def spread(count: int, most: int) -> Array:
    """Up to `most` positions, evenly spaced among `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)


class ArrayImages(Images):
    """Images in one array, which may be mapped from a file. `origin` names it in errors."""

    def __init__(self, pixels: Array, origin: object, row_shape: Shape | None = None) -> None:
        if pixels.dtype.kind not in "buif":
            raise ValueError(f"{origin}: pixels must be numbers, not {pixels.dtype}.")
        if pixels.size == 0:
            raise ValueError(f"{origin}: there are no images; the shape is {pixels.shape}.")
        self.origin = origin
        self.pixels = _channels_last(pixels, origin, row_shape)
        if max(self.pixels.shape[1:3]) > LARGEST_SIDE:
            raise ValueError(f"{origin}: images of {self.size} exceed {LARGEST_SIDE} a side.")
        self._measure()

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def size(self) -> Pair:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def channels(self) -> int:
        return self.pixels.shape[3]

    def read(self, rows: Array, form: Form) -> Array:
        pixels = self._with_channels(self.pixels[rows].astype(self.dtype, copy=False), form)
        if self.size == form.size:
            return pixels
        fitted = np.empty((len(pixels), *form.size, form.channels), self.dtype)
        for i, channel in np.ndindex(len(pixels), form.channels):
            fitted[i, ..., channel] = _cover(Image.fromarray(pixels[i, ..., channel]), form)
        return fitted

    def _with_channels(self, pixels: Array, form: Form) -> Array:
        if self.channels == form.channels:
            return pixels
        if self.channels == 1:
            return pixels.repeat(form.channels, axis=3)
        if (self.channels, form.channels) != (3, 1):
            raise ValueError(
                f"{self.origin}: the images have {self.channels} channels, but the model takes "
                f"{form.channels}."
            )
        grey = (pixels @ _LUMA)[..., None]
        return grey.round().astype(uint8) if self.dtype == uint8 else grey

    def _measure(self) -> None:
        """Finds the peak, and whether bytes can hold the pixels, whatever type they came in."""
        peak, bytewise = 0.0, True
        for start, block in self._blocks():
            if block.dtype != uint8:
                with np.errstate(over="ignore"):
                    block = block.astype(float32, copy=False)
                self._require_finite(start, block)
                bytewise = bytewise and np.array_equal(block, block.clip(0, 255).astype(uint8))
            peak = max(peak, float(block.max()), -float(block.min()))
            if self.pixels.dtype == uint8 and peak == 255:
                break
        self.peak = peak
        self.dtype = uint8 if bytewise and peak > 1 else float32

    def _blocks(self) -> Iterator[tuple[int, Array]]:
        step = max(1, BLOCK_BYTES // 8 // self.pixels[0].nbytes)
        for start in range(0, len(self), step):
            yield start, self.pixels[start : start + step]

    def _require_finite(self, start: int, block: Array) -> None:
        finite = np.isfinite(block).all(axis=(1, 2, 3))
        if not finite.all():
            number = start + int(finite.argmin()) + 1
            raise ValueError(f"{self.origin}: image {number} has a NaN or infinite pixel.")


def is_image_length(length: int) -> bool:
    """Whether so many values make a square image, grey or colour."""
    return any(length == channels * isqrt(length // channels) ** 2 for channels in (1, 3))


def _channels_last(pixels: Array, origin: object, row_shape: Shape | None) -> Array:
    if pixels.ndim == 2:
        pixels = pixels.reshape(len(pixels), *_shape_of_row(pixels.shape[1], origin, row_shape))
    if pixels.ndim == 3:
        return pixels[..., None]
    if pixels.ndim == 4 and pixels.shape[3] in _CHANNEL_COUNTS:
        return pixels
    if pixels.ndim == 4 and pixels.shape[1] <= min(pixels.shape[2:]):
        return pixels.transpose(0, 2, 3, 1)
    raise ValueError(
        f"{origin}: the images have shape {pixels.shape}, but must be (N, H, W), (N, C, H, W), "
        "(N, H, W, C) with up to 4 channels, or one row each."
    )


def _shape_of_row(length: int, origin: object, given: Shape | None) -> Shape:
    if given is not None:
        if prod(given) != length:
            raise ValueError(f"{origin}: {length} pixel values a row do not make shape {given}.")
        return given
    if isqrt(length) ** 2 == length:
        return isqrt(length), isqrt(length)
    side = isqrt(length // 3)
    hint = "Give the image's shape, as in --row-shape 20x30."
    if is_image_length(length):
        hint = (
            f"For colour, pass --row-shape 3x{side}x{side} if all the red values come first, or "
            f"{side}x{side}x3 if each pixel's three are together."
        )
    raise ValueError(f"{origin}: {length} pixel values a row are not a square grey image. {hint}")


class FileImages(Images):
    """Image files, decoded when they are read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def size(self) -> Pair | None:
        sample = self._sample()
        width, height = next(sample).size
        return (height, width) if all(each.size == (width, height) for each in sample) else None

    @cached_property
    def channels(self) -> int:
        """One if the pixels are grey, even where they were saved as colour."""
        pixels = (np.atleast_3d(np.asarray(image)) for image in self._sample())
        return 1 if all((each == each[..., :1]).all() for each in pixels) else 3

    def read(self, rows: Array, form: Form) -> Array:
        if form.channels not in (1, 3):
            raise ValueError(f"Image files have 1 or 3 channels; the model takes {form.channels}.")
        pixels = np.empty((len(rows), *form.size, form.channels), uint8)

        def decode(slot: int) -> None:
            image = open_image(self.paths[rows[slot]], 2 * max(form.size))
            pixels[slot] = np.atleast_3d(
                _cover(_as(image, "L" if form.channels == 1 else "RGB"), form)
            )

        pool = ThreadPoolExecutor(os.cpu_count())  # Pillow decodes and resizes without the GIL
        try:
            list(pool.map(decode, range(len(rows))))
        finally:
            pool.shutdown(cancel_futures=True)
        return pixels

    def fingerprint(self) -> str:
        """Not by their pixels, as decoders of JPEG differ."""
        listing = [(path.name, path.stat().st_size) for path in self.paths]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()

    def _sample(self) -> Iterator[Image.Image]:
        return (open_image(self.paths[row]) for row in spread(len(self), 64))


def open_image(path: Path, least_side: int | None = None) -> Image.Image:
    """The picture as a viewer shows it, in 8-bit grey or RGB, with transparency turned white.

    A JPEG may be decoded at a fraction of its size, though no smaller than `least_side`.
    """
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if least_side:
                image.draft(None, (least_side, least_side))
            ImageOps.exif_transpose(image, in_place=True)
            return _eight_bit(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: this image cannot be read: {error}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these
        values = np.asarray(image, float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _as(image, "L" if image.mode in ("1", "L") else "RGB")


def _as(image: Image.Image, mode: str) -> Image.Image:
    """Pillow would copy an image that has this mode already."""
    image.load()
    return image if image.mode == mode else image.convert(mode)


def _cover(image: Image.Image, form: Form) -> Array:
    return np.asarray(ImageOps.fit(image, form.size[::-1], Image.Resampling[form.resample.upper()]))

"""Sequences of images, those held in an array, and their conversion to one size and scale."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from math import isqrt, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pycnn.data.decoding import DAMAGE, decode, eight_bit, unreadable
from pycnn.data.digests import digests_of, interleaved
from pycnn.data.scale import BYTES, Scale, are_bytes, type_of
from pycnn.data.tree import release
from pycnn.dtypes import Array, DType, float32, uint8
from pycnn.problems import Shape
from pycnn.problems.window import Pair

LARGEST_SIDE = 16_384
BLOCK_BYTES = 2**24  # how much is handled at a time, so that data need not fit in memory
_CACHED_VALUES = 2**17  # so many go through several passes without leaving the cache
_LUMA = np.array([0.299, 0.587, 0.114], float32)
# Whether an image's channels come first or last is told by which axis has such a length.
_CHANNEL_COUNTS = (1, 2, 3, 4)


class Form(NamedTuple):
    """What images are converted to: scaled until they cover `size`, then cut at the centre.
    With no `scale`, their pixels keep their values."""

    size: Pair
    channels: int
    resample: str = "bilinear"
    scale: Scale | None = None

    @property
    def draft_side(self) -> int:
        """A JPEG is decoded at a half, a quarter or an eighth of its size, down to this."""
        return 2 * max(self.size)

    @property
    def is_of_bytes(self) -> bool:
        return self.scale is None or self.scale.full == BYTES

    @property
    def is_format_1(self) -> bool:
        return self.scale is not None and self.scale.type is None

    def dtype(self, images: "Images") -> DType:
        """Of what `images.read` gives."""
        return images.dtype if self.is_of_bytes else float32


class Images(ABC):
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
        """Those images, as (N, H, W, C). It may be a view of the source."""

    @property
    def dtype(self) -> DType:
        """Bytes if they can hold every pixel, whatever type it came in."""
        return float32

    def have_size(self, size: Pair) -> Array:
        """For each image, whether it has that height and width."""
        return np.full(len(self), self.size == size)

    def name(self, row: int) -> str:
        return f"image {row + 1}"

    def blocks(self) -> Iterator[Array]:
        """All of the images as they are stored, a few at a time."""
        raise NotImplementedError(f"{type(self).__name__} has no pixels of its own.")

    def scale(self, rows: Array) -> Scale:
        """The scale for a model that is trained on those images."""
        return Scale()

    def digests(self, rows: Array) -> Array:
        """Of those images' pixels."""
        return self.stored_digests[rows]

    @cached_property
    def stored_digests(self) -> Array:
        """The same, save that a JPEG's is of its compressed picture. That is quick to make, and
        does not depend on the decoder."""
        return np.fromiter(chain.from_iterable(map(digests_of, self.blocks())), np.uint64)

    @cached_property
    def ranges(self) -> Array:
        """The least and the greatest pixel of each image."""
        return np.concatenate([ranges_of(block) for block in self.blocks()])


class ArrayImages(Images):
    """Images in one array, which may be mapped from a file. `origin` names it in errors."""

    def __init__(
        self,
        pixels: Array,
        origin: object,
        row_shape: Shape | None = None,
        *,
        type_: str | None = None,
        transposed: bool = False,
    ) -> None:
        if pixels.dtype.kind not in "buif":
            raise ValueError(f"{origin}: pixels must be numbers, not {pixels.dtype}.")
        if pixels.size == 0:
            raise ValueError(f"{origin}: there are no images; the shape is {pixels.shape}.")
        self.origin, self.type = origin, type_ or type_of(pixels.dtype)
        self.stored = _channels_last(pixels, origin, row_shape)
        self.pixels = self.stored.swapaxes(1, 2) if transposed else self.stored
        if max(self.size) > LARGEST_SIDE:
            raise ValueError(f"{origin}: images of {self.size} exceed {LARGEST_SIDE} a side.")
        if pixels.dtype.kind == "f":
            finite = (np.abs(self.ranges) <= np.finfo(float32).max).all(axis=1)
            if not finite.all():
                raise ValueError(f"{self.name(int(finite.argmin()))} has a NaN or infinite pixel.")

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def size(self) -> Pair:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def channels(self) -> int:
        return self.pixels.shape[3]

    @cached_property
    def dtype(self) -> DType:
        bytewise = self.pixels.dtype == uint8 or all(are_bytes(b).all() for b in self.blocks())
        return uint8 if bytewise else float32

    def name(self, row: int) -> str:
        return f"{self.origin}, image {row + 1}"

    def blocks(self) -> Iterator[Array]:
        for number, first in enumerate(range(0, len(self), self._step), 1):
            yield self.pixels[first : first + self._step]
            if number % (BLOCK_BYTES // _CACHED_VALUES) == 0:
                release(self.pixels)

    def scale(self, rows: Array) -> Scale:
        bytewise = self.dtype == uint8
        return Scale.of(self.type, self.ranges[rows], bytewise, lambda i: self.pixels[rows[i]])

    def read(self, rows: Array, form: Form) -> Array:
        source = self.stored if form.is_format_1 else self.pixels
        steps = np.diff(rows)
        if (steps > 0).all():  # a pass in order does not come back to what it has read
            release(source)
        in_order = len(rows) > 0 and rows[0] >= 0 and (steps == 1).all()
        same = (*form.size, form.channels) == source.shape[1:] and source.dtype == uint8
        if same and form.is_of_bytes and self.type != "float":
            return interleaved(source[rows[0] : rows[-1] + 1] if in_order else source[rows])
        fitted = np.empty((len(rows), *form.size, form.channels), form.dtype(self))
        for first in range(0, len(rows), self._step):
            chosen = rows[first : first + self._step]
            fitted[first : first + self._step] = fit(
                source[chosen],
                self.type,
                form,
                lambda i, chosen=chosen: self.name(chosen[i]),  # type: ignore[misc]
            )
        return fitted

    @property
    def _step(self) -> int:
        return max(1, _CACHED_VALUES // self.pixels[0].size)


def spread(count: int, most: int) -> Array:
    """Up to `most` positions, evenly spaced among `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)


def ranges_of(pixels: Array) -> Array:
    return np.stack([pixels.min(axis=(1, 2, 3)), pixels.max(axis=(1, 2, 3))], 1).astype(np.float64)


def fit(pixels: Array, type_: str, form: Form, name: Callable[[int], str]) -> Array:
    """Images of (N, H, W, C) in that form, save that grey is left with one channel."""
    channels = pixels.shape[3]
    if channels not in (1, form.channels) and (channels, form.channels) != (3, 1):
        raise ValueError(f"{name(0)} has {channels} channels, but the model takes {form.channels}.")
    if form.scale:
        pixels = form.scale.convert(pixels, type_, name)
    if pixels.shape[1:3] == form.size and channels <= form.channels:
        return pixels
    # Bytes are resampled as bytes in whatever type they came, so that the result is the same.
    pairs = zip(pixels, are_bytes(pixels) & form.is_of_bytes, strict=True)
    images = (image.astype(uint8 if whole else float32, copy=False) for image, whole in pairs)
    return np.stack([_resampled(image, form) for image in images])


def cover(image: Image.Image, form: Form) -> Array:
    """One picture as (H, W, C) at the form's size, and grey if the form is."""
    if image.mode == "RGB" and form.channels == 1:
        image = image.convert("L")
    fitted = ImageOps.fit(image, form.size[::-1], Image.Resampling[form.resample.upper()])
    return np.atleast_3d(np.asarray(fitted))


def open_image(path: Path, least_side: int | None = None) -> Image.Image:
    """The picture as a viewer shows it, in 8-bit grey or RGB."""
    try:
        pixels = eight_bit(decode(path.read_bytes(), least_side))
    except DAMAGE as error:
        raise unreadable(path, error) from error
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _resampled(image: Array, form: Form) -> Array:
    if image.shape[2] == 3 and image.dtype == uint8:
        return cover(Image.fromarray(image), form)
    planes = [image @ _LUMA] if image.shape[2] > form.channels else image.transpose(2, 0, 1)
    return np.concatenate([cover(Image.fromarray(plane), form) for plane in planes], axis=2)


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

"""From the bytes of an image file to its pixels, upright and with all of their precision."""

import io
import re
import struct
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from pycnn.data.jpeg import is_jpeg
from pycnn.data.png import decode_plain
from pycnn.dtypes import Array, float32, uint8

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_DEEP_COLOUR = re.compile(r"(RGB[AXa]?|LA);16([BLN])")
_READ_AHEAD = 16  # bytes
_TIFF_STARTS = (b"II*\0", b"MM\0*")
_NATIVE_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)


def decode(data: bytes, least_side: int | None = None, deep_colour: bool = True) -> Array:
    """Grey or RGB pixels as (H, W, C), with transparency turned white. Raises one of DAMAGE.

    A JPEG may be decoded at a fraction of its size, though no smaller than `least_side`.
    """
    if (pixels := decode_plain(data)) is not None:
        return pixels
    image = _open(data)
    if least_side:
        image.draft(None, (least_side, least_side))
    signed = image.format == "TIFF" and _prepare_tiff(image)
    if deep_colour and (pixels := _deep_colour(image, data)) is not None:
        return pixels
    ImageOps.exif_transpose(image, in_place=True)
    if not image.mode.startswith(("I", "F")):
        pixels = np.atleast_3d(_grey_or_rgb(image))
        return pixels.view(np.int8) if signed else pixels
    pixels = np.atleast_3d(image)
    if image.mode == "F" and not np.isfinite(pixels).all():
        raise ValueError("it has a NaN or infinite pixel")
    if image.mode == "F" or signed:
        return pixels
    wide = image.mode == "I" and image.format == "TIFF"
    return pixels.astype(np.uint32 if wide else np.uint16, copy=False)


def unreadable(file: object, reason: object) -> ValueError:
    return ValueError(f"{file}: this image cannot be read: {reason}")


def orientation(data: bytes) -> int:
    """EXIF's number for how a picture is turned: 1 is upright, and from 5 on it lies on a side."""
    turn = _open(data).getexif().get(ExifTags.Base.Orientation)
    return int(turn) if turn in range(1, 9) else 1


def eight_bit(pixels: Array) -> Array:
    """One image as a viewer would show it."""
    if pixels.dtype == uint8:
        return pixels
    values = pixels.astype(float32)
    white = 65535 if pixels.dtype.kind != "f" else 1 if values.max() <= 1 else 255
    return np.asarray((values * (255 / white)).round().clip(0, 255), uint8)


def _open(data: bytes) -> Any:
    Image.init()
    if is_jpeg(data):  # libjpeg reads ahead, and would fail where only the end marker is missing
        data += bytes(_READ_AHEAD)
    try:
        return Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    except Image.UnidentifiedImageError:
        if data.startswith(_TIFF_STARTS):
            raise ValueError(
                "it is a damaged TIFF, or one of a type that Pillow does not read, such as 64-bit "
                "floats. Save it as grey 32-bit floats, or in an npz file"
            ) from None
        raise ValueError("it is in no known image format" if data else "it is empty") from None


def _prepare_tiff(image: Any) -> bool:
    """Mends or refuses what Pillow would misread. Says whether the pixels are signed integers."""
    tags = image.tag_v2
    planes = tags.get(PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1
    if planes and max(tags.get(BITSPERSAMPLE, (1,))) > 8:
        raise ValueError("its 16-bit colours are in separate planes. Save them interleaved")
    codec, _, _, arguments = image.tile[0]
    if codec == "libtiff" and arguments[0] in _NATIVE_MODES:  # libtiff has swapped the bytes
        _set_raw_mode(image, _NATIVE_MODES[arguments[0]])
    return bool(tags.get(SAMPLEFORMAT, (1,))[0] == 2)


def _set_raw_mode(image: Any, mode: str) -> None:
    """Changes how Pillow takes the bytes of each pixel."""
    image.tile = [
        ImageFile._Tile(codec, box, offset, mode if isinstance(old, str) else (mode, *old[1:]))
        for codec, box, offset, old in image.tile
    ]


def _grey_or_rgb(image: Image.Image) -> Any:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (
        image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")
    )


def _deep_colour(image: Any, data: bytes) -> Array | None:
    """Pillow keeps only the upper byte of 16-bit colour. Told that the bytes come in the other
    order, it gives the lower."""
    if not image.tile:
        return None
    codec, _, offset, arguments = image.tile[0]
    if codec == "ppm" and image.mode == "RGB" and arguments[-1] > 255:
        samples = np.frombuffer(data, ">u2", 3 * image.width * image.height, offset)
        stretched = np.rint(samples * (65535 / arguments[-1])).clip(0, 65535)  # as for grey
        return np.asarray(stretched, np.uint16).reshape(image.height, image.width, 3)
    raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
    if not (match := _DEEP_COLOUR.fullmatch(str(raw_mode))):
        return None

    def read_as(mode: str) -> Array:
        again = _open(data)
        _set_raw_mode(again, mode)
        ImageOps.exif_transpose(again, in_place=True)
        return np.asarray(again, np.uint16)

    bands, order = match[1], sys.byteorder[0].upper() if match[2] == "N" else match[2]
    if bands == "LA":
        both = read_as("RGBA")
        upper, lower = both[..., ::2], both[..., 1::2]
    else:
        other = "L" if order == "B" else "B"
        upper, lower = (read_as(f"{bands.upper()};16{each}") for each in (order, other))
    pixels = upper << 8 | lower
    if pixels.shape[2] in (1, 3):
        return pixels
    colour, opacity = pixels[..., :-1], pixels[..., -1:] / 65535
    blended = (colour if bands == "RGBa" else colour * opacity) + 65535 * (1 - opacity)
    return np.asarray(np.rint(blended).clip(0, 65535), np.uint16)

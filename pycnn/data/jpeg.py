"""Checks a JPEG file without decoding it, which would double the time that photos take to read."""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

from PIL import Image

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAMES, _SCAN, _EXIF = (0xC0, 0xC1, 0xC2), 0xDA, 0xE1
_TABLES = (0xC4, 0xDB, 0xDD)
_METADATA = (*range(0xE0, 0xF0), 0xFE)
_MODES = {1: "L", 3: "RGB"}
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # within a scan, those excluded are data


class Jpeg(NamedTuple):
    mode: str
    size: tuple[int, int]  # width and height, before any rotation
    has_exif: bool
    picture: list[tuple[int, int]]  # where the file has more than metadata

    def decode(self, data: bytes, least_side: int | None) -> Image.Image:
        """As Image.open and draft, with a tenth of the Python that keeps other threads waiting."""
        room = min(self.size) // least_side if least_side else 1
        shrink = next(each for each in (8, 4, 2, 1) if each <= max(room, 1))
        size = -(-self.size[0] // shrink), -(-self.size[1] // shrink)
        return Image.frombytes(self.mode, size, data, "jpeg", self.mode, "", shrink, 0)


def is_jpeg(data: bytes) -> bool:
    return data.startswith(_START)


def inspect(data: bytes) -> Jpeg | None:
    """None for anything but a whole, ordinary JPEG: only decoding can judge such a file."""
    if not is_jpeg(data):
        return None
    at, frame, has_exif, picture, headers = 2, None, False, [], [_START]
    while not data.startswith(_END, at):
        if len(data) < at + 4 or data[at] != 0xFF:
            return None
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker in _METADATA:
            has_exif, at = has_exif or marker == _EXIF, end
            continue
        header = data[at:end]
        if marker in _FRAMES and len(header) >= 10:
            frame = struct.unpack_from(">HHB", header, 5)
            header = header[:5] + b"\0\1\0\1" + header[9:]
        elif marker == _SCAN and (following := _MARKER.search(data, end)):
            end = following.start()
        elif marker not in _TABLES:
            return None
        headers.append(header)
        picture.append((at, end))
        at = end
    if frame is None or frame[2] not in _MODES:
        return None
    height, width, mode = frame[0], frame[1], _MODES[frame[2]]
    if not 0 < height * width <= (Image.MAX_IMAGE_PIXELS or 2**32) or max(frame) > 65_500:
        return None
    sound = _are_sound(b"".join([*headers, _END]), mode)
    return Jpeg(mode, (width, height), has_exif, picture) if sound else None


@lru_cache(maxsize=64)  # files from one source have the same tables
def _are_sound(headers: bytes, mode: str) -> bool:
    """libjpeg checks every table, for a picture of one pixel."""
    try:
        Image.frombytes(mode, (1, 1), headers, "jpeg", mode, "")
    except ValueError:
        return False
    return True

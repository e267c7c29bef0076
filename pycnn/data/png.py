"""Decodes a plain PNG file directly. For a small one, Image.open takes longer than the pixels."""

import struct
import zlib

import numpy as np
from PIL import Image

from pycnn.dtypes import Array

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_HEADER = struct.Struct(">II5sI")  # width, height, how the pixels are stored, and a checksum
_STORED = {  # bits, colour type and no interlacing: Pillow's two modes, and NumPy's type
    b"\x08\0\0\0\0": ("L", "L", "u1"),
    b"\x08\2\0\0\0": ("RGB", "RGB", "u1"),
    b"\x10\0\0\0\0": ("I;16", "I;16B", "<u2"),
}
_IGNORED = (b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"sBIT", b"bKGD", b"tIME")
_MOST_PIXELS = 2**24


def decode_plain(data: bytes) -> Array | None:
    """Pixels as (H, W, C), or None for any file that may be turned, transparent or cut off."""
    at, compressed = len(_START) + _HEADER.size, []
    if not data.startswith(_START) or len(data) < at:
        return None
    width, height, stored, checksum = _HEADER.unpack_from(data, len(_START))
    known = stored in _STORED and 0 < width * height <= _MOST_PIXELS
    if not known or zlib.crc32(data[12 : at - 4]) != checksum:
        return None
    while (kind := data[at + 4 : at + 8]) != b"IEND":
        end = at + 8 + int.from_bytes(data[at : at + 4])
        if kind == b"IDAT":
            compressed.append(data[at + 8 : end])
        elif kind not in _IGNORED:
            return None
        at = end + 4
    mode, raw_mode, dtype = _STORED[stored]
    image = Image.frombytes(mode, (width, height), b"".join(compressed), "zip", raw_mode)
    return np.frombuffer(image.tobytes(), dtype).reshape(height, width, -1)

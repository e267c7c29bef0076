"""A number for each picture, which is the same however the picture is named or stored."""

from hashlib import sha256

import numpy as np

from pycnn.data.scale import are_bytes, type_of
from pycnn.dtypes import Array, float32, uint8


def digest(*pieces: bytes | memoryview) -> int:
    """64 bits: two of a million pictures share them by chance in one set out of 30 million."""
    state = sha256()
    for piece in pieces:
        state.update(piece)
    return int.from_bytes(state.digest()[:8])


def digests_of(pixels: Array) -> list[int]:
    """For images of (N, H, W, C). Grey saved as colour counts as grey."""
    shape = np.array(pixels.shape[1:3], "<i4").tobytes()
    images = _as_bytes_if_exact(pixels := interleaved(pixels))
    if pixels.shape[3] == 3:  # the middle row settles it for nearly every colour image
        for i in np.flatnonzero(are_grey(pixels[:, pixels.shape[1] // 2, None])).tolist():
            images[i] = images[i][..., 0].copy() if are_grey(images[i]) else images[i]
    return [digest(shape, each.data) for each in images]


def distinct(digests: Array) -> Array:
    """As np.unique, which takes many times as long as this sort."""
    ordered = np.sort(digests)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def are_among(digests: Array, others: Array) -> Array:
    """As np.isin, likewise."""
    ordered, order, found = np.sort(others), np.argsort(digests), np.empty(len(digests), bool)
    sought = digests[order]  # searches in order stay in the cache
    found[order] = ordered.searchsorted(sought) != ordered.searchsorted(sought, "right")
    return found


def are_grey(pixels: Array) -> Array:
    """For one RGB image, or for each of several."""
    red, green, blue = pixels[..., 0], pixels[..., 1], pixels[..., 2]
    return np.asarray(((red == green) & (red == blue)).all(axis=(-2, -1)))


def interleaved(pixels: Array) -> Array:
    """(N, H, W, C) in C order. Colour planes are copied three times as fast one by one."""
    if pixels.strides[-1] == pixels.itemsize or pixels.shape[-1] == 1:
        return np.ascontiguousarray(pixels)
    return np.stack(np.unstack(pixels, axis=-1), -1, out=np.empty(pixels.shape, pixels.dtype))


def _as_bytes_if_exact(pixels: Array) -> list[Array]:
    """Bytes stay the same picture in a wider type, divided by 255, or stretched to 16 bits."""
    if pixels.dtype == uint8:
        return list(pixels)
    values = pixels.astype("<f4") + float32.type(0)  # the sum makes -0 into 0
    if type_of(pixels.dtype) == "float":
        scaled = np.rint(values.clip(0, 1) * 255).astype(uint8)
        restored = scaled / float32.type(255)
    else:
        scaled = (values.clip(0, 65535) / 257).astype(uint8)
        restored = scaled * float32.type(257)
    were_scaled = (restored == values).all(axis=(1, 2, 3))
    return [
        values[i].astype(uint8) if whole else scaled[i] if were_scaled[i] else values[i]
        for i, whole in enumerate(are_bytes(values))
    ]

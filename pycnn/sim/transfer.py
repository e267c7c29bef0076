"""Compiled loops that check addresses and move words. Each returns the first bad index, or -1."""

import numpy as np
from numba import njit

from pycnn.sim.allocation import GAP, WRITTEN

_EVERY_BYTE = 0x0101010101010101


@njit(cache=True)
def locate(
    addresses: np.ndarray,
    displacement: int,
    limit: int,
    size: int,
    start: int,
    lane_starts: np.ndarray,
    lanes: np.ndarray,
    offsets: np.ndarray,
) -> int:
    """Find the offsets in a storage of accesses that must be aligned and lie in [0, limit)."""
    for i in range(len(addresses)):
        offset = np.int64(addresses[i]) + displacement
        if offset < 0 or offset + size > limit or (offset + start) & (size - 1):
            return i
        offsets[i] = offset + start + lane_starts[np.uint64(lanes[i])]
    return -1


@njit(cache=True)
def gather(
    data: np.ndarray, states: np.ndarray, offsets: np.ndarray, checked: int, values: np.ndarray
) -> int:
    """Load each column of `values`. Word k must have been written if `checked` has bit k."""
    width = np.uint64(data.itemsize)
    written = states.dtype.type(WRITTEN * _EVERY_BYTE)
    shift = np.uint64((width > 1) + (width > 2) + (width > 4))
    for k in range(len(values)):
        for i in range(len(offsets)):
            word = (np.uint64(offsets[i]) >> shift) + np.uint64(k)
            if states[word] != written and checked >> k & 1:
                return i
            values[k, i] = data[word]
    return -1


@njit(cache=True)
def scatter(
    data: np.ndarray,
    states: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    changed: np.ndarray,
) -> int:
    """Store each column of `values`, and note whether that changed anything."""
    width = np.uint64(data.itemsize)
    written = states.dtype.type(WRITTEN * _EVERY_BYTE)
    gap = written * states.dtype.type(GAP)
    shift = np.uint64((width > 1) + (width > 2) + (width > 4))
    for i in range(len(offsets)):
        changed[i] = False
        for k in range(len(values)):
            word = (np.uint64(offsets[i]) >> shift) + np.uint64(k)
            if states[word] & gap:
                return i
            changed[i] |= data[word] != values[k, i]
            data[word], states[word] = values[k, i], written
    return -1


@njit(cache=True)
def share_high_bits(addresses: np.ndarray, low_bits: int) -> bool:
    differences = np.uint64(0)
    for i in range(len(addresses)):
        differences |= np.uint64(addresses[i] ^ addresses[0])
    return bool(differences >> np.uint64(low_bits) == 0)

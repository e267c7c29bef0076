"""Where tensor-core instructions keep their matrices.

A fragment layout is an array of indices into a row-major matrix, by register, lane and element
within the register.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pycnn.sim.types import WARP


def _coordinates(registers: int, elements: int) -> tuple[np.ndarray, ...]:
    """Register, the lane's group of four, its place in the group, and element, to broadcast."""
    register, lane, element = np.ogrid[:registers, :WARP, :elements]
    return register, lane // 4, lane % 4, element


@cache
def a_fragment(k: int, elements: int) -> np.ndarray:
    """A, 16 x k. Registers alternate between the upper and lower eight rows."""
    register, group, place, element = _coordinates(k // (2 * elements), elements)
    row = group + 8 * (register % 2)
    column = (register // 2 * 4 + place) * elements + element
    return row * k + column


@cache
def b_fragment(k: int, elements: int) -> np.ndarray:
    """B, k x 8."""
    register, group, place, element = _coordinates(k // (4 * elements), elements)
    row = (register * 4 + place) * elements + element
    return row * 8 + group


@cache
def accumulator(n: int) -> np.ndarray:
    """C and D, 16 x n, one element to a register."""
    register, group, place, element = _coordinates(n // 2, 1)
    row = group + 8 * (register // 2 % 2)
    column = 8 * (register // 4) + 2 * place + register % 2 + element
    return row * n + column


@cache
def matrix_fragment(transposed: bool) -> np.ndarray:
    """One 8 x 8 matrix of ldmatrix and stmatrix, in one register."""
    _, group, place, element = _coordinates(1, 2)
    along = 2 * place + element
    return along * 8 + group if transposed else group * 8 + along


def swizzled(addresses: np.ndarray, width: int) -> np.ndarray:
    """Permute 16-byte chunks of shared memory in a pattern `width` bytes wide, or 0 for none."""
    return addresses ^ (addresses >> 7 & max(width // 16 - 1, 0)) << 4


class Descriptor(NamedTuple):
    """Where a wgmma operand lies in shared memory. All fields are in bytes."""

    start: int
    leading: int
    stride: int
    base_offset: int
    swizzle: int

    @classmethod
    def unpack(cls, bits: int) -> "Descriptor":
        start, leading, stride = ((bits >> first & 0x3FFF) * 16 for first in (0, 16, 32))
        return cls(start, leading, stride, (bits >> 49 & 7) * 128, (0, 128, 64, 32)[bits >> 62])


def operand_chunks(descriptor: Descriptor, extent: int, is_k_major: bool) -> np.ndarray:
    """The addresses of an operand's 16-byte chunks, with the contiguous axis last.

    K-major, a row is one of `extent` values of m or n. MN-major, it is one of 16 values of k.
    """
    start, leading, stride, _, width = descriptor
    row, byte = np.ogrid[:extent, :32:16] if is_k_major else np.ogrid[:16, : 2 * extent : 16]
    if width:
        offsets = row % 8 * width + row // 8 * stride + byte % width + byte // width * leading
    elif is_k_major:
        offsets = row % 8 * 16 + row // 8 * stride + byte // 16 * leading
    else:
        offsets = row % 8 * 16 + row // 8 * leading + byte // 16 * stride
    return swizzled(start + offsets, width)

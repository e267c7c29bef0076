"""Where tensor-core instructions keep their matrices.

A fragment layout is an array of indices into a row-major matrix, by register, lane and element
within the register.
"""

from functools import cache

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

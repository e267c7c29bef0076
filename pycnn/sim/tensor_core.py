"""The arithmetic of tensor cores."""

from functools import cache

import numpy as np
from numba import njit

from pycnn.sim.types import F32, FLOATS, U16, WARP

ELEMENTS_PER_REGISTER = {"f16": 2, "bf16": 2, "tf32": 1}
_TF32_BITS = 0xFFFFE000


@cache
def _half_values(operand: str) -> np.ndarray:
    """Every 16-bit pattern as float32; NumPy's own conversion is slower than a look-up."""
    return np.arange(1 << 16, dtype=U16).view(FLOATS[operand]).astype(F32)


def operand_values(words: np.ndarray, operand: str) -> np.ndarray:
    """The elements in 32-bit words as float32, along the last axis."""
    if operand == "tf32":
        return (words & _TF32_BITS).view(F32)
    return _half_values(operand).take(words.view(U16))


def multiply_fragments(
    registers: np.ndarray, operand: str, a: np.ndarray, b: np.ndarray, c: np.ndarray
) -> np.ndarray:
    """A B + C in each warp. `registers` has the rows of all three; a, b and c are their layouts."""
    values, sums = operand_values(registers[: -len(c)], operand), registers[-len(c) :].view(F32)
    _add(_matrices(values[: len(a)], a, 16) @ _matrices(values[len(a) :], b, b.size // 8), c, sums)
    return sums


@njit(cache=True)
def _matrices(values: np.ndarray, layout: np.ndarray, rows: int) -> np.ndarray:
    """Assemble each warp's matrix from its fragments."""
    places = layout.reshape(len(layout), -1)
    span = places.shape[1]
    matrices = np.empty((values.shape[1] // span, layout.size), np.float32)
    for warp in range(len(matrices)):
        for register in range(len(places)):
            for i in range(span):
                value = values[register, np.uint64(warp * span + i)]
                matrices[warp, np.uint64(places[register, i])] = value
    return matrices.reshape(len(matrices), rows, -1)


@njit(cache=True)
def _add(matrices: np.ndarray, layout: np.ndarray, sums: np.ndarray) -> None:
    """Add each warp's matrix to its fragments."""
    flat = matrices.reshape(len(matrices), -1)
    for warp in range(len(flat)):
        for register in range(len(layout)):
            for lane in range(WARP):
                place = np.uint64(layout[register, lane, 0])
                sums[register, np.uint64(warp * WARP + lane)] += flat[warp, place]

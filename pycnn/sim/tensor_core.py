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
    operands = len(a) + len(b)
    sums = registers[operands:].view(F32)
    _accumulate(operand_values(registers[:operands], operand), a, b, c, sums)
    return sums


@njit(cache=True)
def _accumulate(
    values: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray, sums: np.ndarray
) -> None:
    depth, span = b.size // 8, WARP * a.shape[2]
    left, right = np.empty(a.size, np.float32), np.empty(b.size, np.float32)
    product = np.empty(16 * 8, np.float32)
    a_places, b_places = a.reshape(len(a), span), b.reshape(len(b), span)
    for warp in range(sums.shape[1] // WARP):
        for i in range(span):
            column = np.uint64(warp * span + i)
            for register in range(len(a)):
                left[np.uint64(a_places[register, i])] = values[register, column]
            for register in range(len(b)):
                right[np.uint64(b_places[register, i])] = values[len(a) + register, column]
        product[:] = 0
        for k in range(depth):
            for row in range(16):
                factor = left[np.uint64(row * depth + k)]
                for n in range(8):
                    product[row * 8 + n] += factor * right[np.uint64(k * 8 + n)]
        for register in range(len(c)):
            for lane in range(WARP):
                sums[register, warp * WARP + lane] += product[np.uint64(c[register, lane, 0])]

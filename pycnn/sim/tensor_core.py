"""The arithmetic of tensor cores, as Khattak and Mikaitis measured it (arXiv 2512.07004).

A tensor core adds a block of exact products to its accumulator at once. It aligns all the terms to
the largest exponent among them, dropping the bits that do not fit, and truncates their sum to
float32. Nothing rounds away from zero, so a long sum shrinks in proportion to its length.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit

from pycnn.sim.types import F32, FLOATS, U16

ELEMENTS_PER_REGISTER = {"f16": 2, "bf16": 2, "tf32": 1}
_TF32_BITS = 0xFFFFE000
_EXPONENT_BITS = 0x7F800000
_FLOAT32_BITS_OF_DOUBLE = -(1 << 29)


class Adder(NamedTuple):
    """What sets one generation of tensor cores apart, for one type of operand."""

    block: int  # products in one addition
    fraction_bits: int  # that survive the alignment
    min_normal: float  # of the operands; a subnormal counts as having this exponent
    min_scale: float  # terms are never aligned to a lower power of two

    @classmethod
    def of(cls, architecture: int, operand: str) -> "Adder":
        block, bits = (16, 25) if architecture >= 90 else (8, 24)
        min_normal = 2.0 ** (-14 if operand == "f16" else -126)
        return cls(
            block // 2 if operand == "tf32" else block, bits, min_normal, 2.0 ** (-108 - bits)
        )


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
    registers: np.ndarray, operand: str, adder: Adder, a: np.ndarray, b: np.ndarray, c: np.ndarray
) -> np.ndarray:
    """A B + C in each warp. `registers` has the rows of all three; a, b and c are their layouts."""
    values, sums = operand_values(registers[: -len(c)], operand), registers[-len(c) :].view(F32)
    totals = _by_element(sums, c)
    left, right = _by_element(values[: len(a)], a), _by_element(values[len(a) :], b)
    warps = totals.shape[1]
    _accumulate(
        totals.reshape(16, 8, warps),
        left.reshape(16, -1, warps),
        right.reshape(-1, 8, warps),
        *adder,
    )
    return totals[c[:, :, 0]].transpose(0, 2, 1).reshape(len(c), -1)


def multiply_matrices(a: np.ndarray, b: np.ndarray, c: np.ndarray, adder: Adder) -> np.ndarray:
    """A B + C, as a batch of 16 x 8 tiles."""
    down, across, depth = len(a) // 16, b.shape[1] // 8, len(b)
    totals = c.reshape(down, 16, across, 8).transpose(1, 3, 0, 2).copy()
    left = a.reshape(down, 16, depth).transpose(1, 2, 0).repeat(across, axis=2)
    right = np.tile(b.reshape(depth, across, 8).transpose(0, 2, 1), down)
    _accumulate(totals.reshape(16, 8, -1), left, np.ascontiguousarray(right), *adder)
    return totals.transpose(2, 0, 3, 1).reshape(c.shape)


@njit(cache=True)
def _by_element(values: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Assemble each warp's matrix from its fragments, as a column of the result."""
    places = layout.reshape(len(layout), -1)
    span = places.shape[1]
    matrices = np.empty((layout.size, values.shape[1] // span), np.float32)
    for register in range(len(places)):
        for i in range(span):
            matrices[places[register, i]] = values[register, i::span]
    return matrices


@njit(cache=True)
def _scales(values: np.ndarray, min_normal: float) -> np.ndarray:
    """Two to the power of each value's exponent, or zero for a zero."""
    powers = (values.view(np.uint32) & np.uint32(_EXPONENT_BITS)).view(np.float32)
    return np.minimum(np.maximum(powers, min_normal), 2.0**127) * (values != 0)


@njit(cache=True, error_model="numpy")
def _accumulate(
    sums: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    block: int,
    fraction_bits: int,
    min_normal: float,
    min_scale: float,
) -> None:
    """sums[m, n] += a[m, k] b[k, n], for a batch of matrices along the last axis of each."""
    a_scales, b_scales = _scales(a, min_normal), _scales(b, min_normal)
    depth, batch = len(b), sums.shape[2]
    per_unit, total = np.empty(batch), np.empty(batch)
    total_bits = total.view(np.int64)
    for first in range(0, depth, block):
        terms = range(first, min(first + block, depth))
        sum_scales = _scales(sums, 2.0**-126)
        for m in range(sums.shape[0]):
            for n in range(sums.shape[1]):
                for i in range(batch):
                    total[i] = max(sum_scales[m, n, i], min_scale)
                for k in terms:
                    for i in range(batch):
                        total[i] = max(total[i], a_scales[m, k, i] * b_scales[k, n, i])
                for i in range(batch):
                    per_unit[i] = (1 << fraction_bits) / total[i]
                    total[i] = np.trunc(sums[m, n, i] * per_unit[i])
                for k in terms:
                    for i in range(batch):
                        total[i] += np.trunc(a[m, k, i] * per_unit[i] * b[k, n, i])
                for i in range(batch):
                    total_bits[i] &= _FLOAT32_BITS_OF_DOUBLE
                for i in range(batch):
                    sums[m, n, i] = total[i] / per_unit[i]

"""Logic, shifts and bit fields. Like PTX, NumPy shifts everything out for a count too large."""

import numpy as np

from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.instructions.elementwise import elementwise
from pycnn.sim.types import BITS, INTEGERS, PRED, U8, U32, U64, UNSIGNED

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_LOGIC_TYPES = BITS | {"pred": PRED}
_SHIFT_TYPES = BITS | INTEGERS
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], U8)


@instruction(*LOGIC)
def logic(decoder: Decoder) -> Run:
    dtype = decoder.type(_LOGIC_TYPES)
    return elementwise(decoder, LOGIC[decoder.mnemonic], dtype, dtype, dtype)


@instruction("not")
def invert(decoder: Decoder) -> Run:
    dtype = decoder.type(_LOGIC_TYPES)
    return elementwise(decoder, np.invert, dtype, dtype)


@instruction("lop3")
def truth_table(decoder: Decoder) -> Run:
    decoder.require("b32")

    def combine(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    run = elementwise(decoder, combine, U32, U32, U32, U32)
    table = decoder.integer()
    return run


@instruction("shl", "shr")
def shift(decoder: Decoder) -> Run:
    dtype = decoder.type(_SHIFT_TYPES)
    move = np.left_shift if decoder.mnemonic == "shl" else np.right_shift
    if dtype.itemsize == 4:
        return elementwise(decoder, move, dtype, dtype, dtype)
    return elementwise(
        decoder, lambda a, count: move(a, np.minimum(count, 64).astype(dtype)), dtype, dtype, U32
    )


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(U64) << 32 | low


@instruction("shf")
def funnel_shift(decoder: Decoder) -> Run:
    is_left, clamps = decoder.choice("l", "r") == "l", decoder.choice("clamp", "wrap") == "clamp"
    decoder.require("b32")

    def funnel(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = np.minimum(count, 32) if clamps else count & 31
        return (_joined(low, high) >> (32 - count if is_left else count)).astype(U32)

    return elementwise(decoder, funnel, U32, U32, U32, U32)


@instruction("prmt")
def permute_bytes(decoder: Decoder) -> Run:
    decoder.require("b32")

    def permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
        pool, result = _joined(low, high), np.zeros_like(low)
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (pool >> 8 * (selector & 7)).astype(U32) & 0xFF
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
        return result

    return elementwise(decoder, permute, U32, U32, U32, U32)


def _low_bits(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~np.zeros(1, dtype) << count.astype(dtype))


@instruction("bfe")
def extract_field(decoder: Decoder) -> Run:
    dtype = decoder.type(INTEGERS)

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = 8 * dtype.itemsize - np.minimum(length & 0xFF, 8 * dtype.itemsize).astype(dtype)
        return a >> (start & 0xFF).astype(dtype) << spare >> spare

    return elementwise(decoder, extract, dtype, dtype, U32, U32)


@instruction("bfi")
def insert_field(decoder: Decoder) -> Run:
    dtype = decoder.type(BITS)

    def insert(
        field: np.ndarray, a: np.ndarray, start: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        start = (start & 0xFF).astype(dtype)
        mask = _low_bits(length & 0xFF, dtype) << start
        return a & ~mask | field << start & mask

    return elementwise(decoder, insert, dtype, dtype, dtype, U32, U32)


def _bit_length(a: np.ndarray) -> np.ndarray:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    return np.bitwise_count(a).astype(U32)


@instruction("popc", "clz")
def count_bits(decoder: Decoder) -> Run:
    dtype = decoder.type(BITS)
    if decoder.mnemonic == "popc":
        return elementwise(decoder, lambda a: np.bitwise_count(a).astype(U32), U32, dtype)
    return elementwise(decoder, lambda a: 8 * dtype.itemsize - _bit_length(a), U32, dtype)


@instruction("bfind")
def find_top_bit(decoder: Decoder) -> Run:
    as_shift, dtype = decoder.option("shiftamt"), decoder.type(INTEGERS)

    def find(a: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(a < 0, ~a, a).view(UNSIGNED[dtype.itemsize]))
        found = 8 * dtype.itemsize - length if as_shift else length - 1
        return np.where(length == 0, ~length, found)

    return elementwise(decoder, find, U32, dtype)


@instruction("brev")
def reverse_bits(decoder: Decoder) -> Run:
    dtype = decoder.type(BITS)
    return elementwise(
        decoder, lambda a: _REVERSED_BYTES[a.byteswap().view(U8)].view(dtype), dtype, dtype
    )

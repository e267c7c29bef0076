"""Integer arithmetic."""

import numpy as np

from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.fault import Unsupported
from pycnn.sim.instructions.elementwise import Function, elementwise
from pycnn.sim.machine import Machine
from pycnn.sim.types import INTEGERS, PRED, S32, SIGNED, U64, UNSIGNED


def _widened(dtype: np.dtype) -> np.dtype:
    if dtype.itemsize == 8:
        raise Unsupported("there is no 128-bit result")
    return (SIGNED if dtype.kind == "i" else UNSIGNED)[2 * dtype.itemsize]


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=_widened(a.dtype)) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = a.view(U64), b.view(U64), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    other_middle = (x & low) * (y >> 32) + (middle & low)
    high = ((x >> 32) * (y >> 32) + (middle >> 32) + (other_middle >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounds towards zero. PTX leaves division by zero unspecified; here it gives all ones."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


_UNARY = {"abs": np.abs, "neg": np.negative}
_BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": np.fmod,
}


@instruction(*_UNARY)
def unary(decoder: Decoder) -> Run:
    dtype = decoder.type(INTEGERS)
    return elementwise(decoder, _UNARY[decoder.mnemonic], dtype, dtype)


@instruction(*_BINARY)
def binary(decoder: Decoder) -> Run:
    if "cc" in decoder.modifiers and decoder.mnemonic in ("add", "sub"):
        return with_carry(decoder)
    dtype = decoder.type(INTEGERS)
    return elementwise(decoder, _BINARY[decoder.mnemonic], dtype, dtype, dtype)


def _product(decoder: Decoder, dtype: np.dtype) -> tuple[Function, np.dtype]:
    part = decoder.choice("lo", "hi", "wide")
    if part == "wide":
        wide = _widened(dtype)
        return (lambda a, b: a.astype(wide) * b.astype(wide)), wide
    return (np.multiply if part == "lo" else _high_product), dtype


@instruction("mul", "mad")
def multiply(decoder: Decoder) -> Run:
    if "cc" in decoder.modifiers and decoder.mnemonic == "mad":
        return with_carry(decoder)
    dtype = decoder.type(INTEGERS)
    product, result = _product(decoder, dtype)
    if decoder.mnemonic == "mul":
        return elementwise(decoder, product, result, dtype, dtype)
    return elementwise(decoder, lambda a, b, c: product(a, b) + c, result, dtype, dtype, result)


@instruction("mul24")
def multiply_24(decoder: Decoder) -> Run:
    decoder.require("lo")
    dtype = INTEGERS[decoder.choice("u32", "s32")]
    return elementwise(decoder, lambda a, b: (a << 8 >> 8) * (b << 8 >> 8), dtype, dtype, dtype)


@instruction("sad")
def sum_absolute_difference(decoder: Decoder) -> Run:
    dtype = decoder.type(INTEGERS)
    return elementwise(
        decoder, lambda a, b, c: np.where(a < b, b - a, a - b) + c, dtype, dtype, dtype, dtype
    )


@instruction("dp2a", "dp4a")
def dot_product(decoder: Decoder) -> Run:
    """Adds to c the products of a's four bytes, or two halves, with as many bytes of b."""
    terms = int(decoder.mnemonic[2])
    first = 2 if terms == 2 and decoder.choice("lo", "hi") == "hi" else 0
    of_a, of_b = (SIGNED if decoder.choice("u32", "s32") == "s32" else UNSIGNED for _ in "ab")

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        left = a.view(of_a[4 // terms]).reshape(-1, terms).astype(S32)
        right = b.view(of_b[1]).reshape(-1, 4)[:, first : first + terms]
        return (left * right).sum(axis=1, dtype=S32) + c

    return elementwise(decoder, dot, S32, S32, S32, S32)


@instruction("addc", "subc", "madc")
def with_carry(decoder: Decoder) -> Run:
    """Multi-word arithmetic. The carry flag is a predicate register without a name."""
    dtype = decoder.type(INTEGERS)
    unsigned, operation = UNSIGNED[dtype.itemsize], decoder.mnemonic[:3]
    product = _product(decoder, dtype)[0] if operation == "mad" else None
    target = decoder.target(dtype)
    sources = [decoder.source(dtype) for _ in range(3 if product else 2)]
    flag = decoder.slots.slot("carry", "the carry flag", PRED)
    carries_in, carries_out = decoder.mnemonic.endswith("c"), bool(decoder.option("cc"))
    decoder.op.reads += [flag] * carries_in
    decoder.op.writes += [flag] * carries_out

    def run(machine: Machine) -> None:
        *first, second = (machine.read(slot, dtype) for slot in sources)
        a, b = (product(*first) if product else first[0]).view(unsigned), second.view(unsigned)
        carry = machine.registers[flag] if carries_in else False
        if operation == "sub":
            result, overflow = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            overflow = (result < a) | ((result == a) & carry)
        machine.registers[target] = result
        if carries_out:
            machine.registers[flag] = overflow

    return run

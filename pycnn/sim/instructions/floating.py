"""Floating-point arithmetic. The .approx forms are computed accurately, not bit for bit."""

from functools import partial

import numpy as np

from pycnn.sim import rounding
from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.instructions.elementwise import Function, elementwise
from pycnn.sim.types import F64, FLOATS, PAIRS, U32, U64, UNSIGNED

_TYPES = FLOATS | PAIRS
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def _then(function: Function, finish: Function) -> Function:
    return lambda *values: finish(function(*values))


def _flushing(function: Function) -> Function:
    flush = rounding.flush_to_zero
    return lambda *values: flush(function(*map(flush, values)))


def _on_pairs(function: Function, dtype: np.dtype) -> Function:
    return lambda *values: function(*(value.view(dtype) for value in values)).view(U32)


def _finish(decoder: Decoder, function: Function, arity: int) -> Run:
    """Apply the modifiers that most instructions share, and decode the operands."""
    name = decoder.choice(*_TYPES)
    dtype = _TYPES[name]
    if decoder.option("ftz"):
        function = _flushing(function)
    if decoder.option("sat"):
        function = _then(function, rounding.saturate)
    if name in PAIRS:
        function, dtype = _on_pairs(function, dtype), U32
    return elementwise(decoder, function, dtype, *[dtype] * arity)


@instruction("add", "sub", "mul", types=_TYPES)
def arithmetic(decoder: Decoder) -> Run:
    mode = decoder.option(*rounding.MODES) or "rn"
    if mode == "rn":
        nearest = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
        return _finish(decoder, nearest[decoder.mnemonic], 2)
    fma = partial(rounding.rounded_fma, mode=mode)
    directed: dict[str, Function] = {
        "add": lambda a, b: fma(a, np.ones_like(a), b),
        "sub": lambda a, b: fma(a, np.ones_like(a), -b),
        "mul": lambda a, b: fma(a, b, -np.zeros_like(a)),
    }
    return _finish(decoder, directed[decoder.mnemonic], 2)


@instruction("fma", "mad", types=_TYPES)
def fused_multiply_add(decoder: Decoder) -> Run:
    mode = decoder.choice(*rounding.MODES)
    is_native = mode == "rn" and decoder.modifiers[-1] in ("f32", "f64")
    function: Function = rounding.fma if is_native else partial(rounding.rounded_fma, mode=mode)
    if decoder.option("relu"):
        function = _then(function, lambda a: np.maximum(a, np.zeros_like(a)))
    return _finish(decoder, function, 3)


@instruction("div", "rcp", types=("f32", "f64"))
def divide(decoder: Decoder) -> Run:
    mode = decoder.choice(*rounding.MODES, "approx", "full")

    def quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        nearest = a / b
        if mode in ("rn", "approx", "full"):
            return nearest
        remainder = rounding.fma(-nearest.astype(F64), b.astype(F64), a.astype(F64))
        return rounding.directed(nearest, remainder * np.sign(b), mode)

    if decoder.mnemonic == "div":
        return _finish(decoder, quotient, 2)
    if mode == "approx" and "f64" in decoder.modifiers:
        return _finish(decoder, lambda a: _upper_word(1 / _upper_word(a)), 1)
    return _finish(decoder, lambda a: quotient(np.ones_like(a), a), 1)


def _upper_word(a: np.ndarray) -> np.ndarray:
    return (a.view(U64) >> 32 << 32).view(F64)


@instruction("sqrt", types=("f32", "f64"))
def square_root(decoder: Decoder) -> Run:
    mode = decoder.choice(*rounding.MODES, "approx")

    def directed_root(a: np.ndarray) -> np.ndarray:
        nearest = np.sqrt(a)
        wide = nearest.astype(F64)
        return rounding.directed(nearest, rounding.fma(-wide, wide, a.astype(F64)), mode)

    return _finish(decoder, np.sqrt if mode in ("rn", "approx") else directed_root, 1)


@instruction(*_APPROXIMATE, types=_TYPES)
def approximate(decoder: Decoder) -> Run:
    decoder.require("approx")
    function = _APPROXIMATE[decoder.mnemonic]
    return _finish(decoder, lambda a: function(a.astype(F64)).astype(a.dtype), 1)


@instruction("abs", "neg", types=_TYPES)
def sign(decoder: Decoder) -> Run:
    return _finish(decoder, np.abs if decoder.mnemonic == "abs" else np.negative, 1)


@instruction("copysign", types=("f32", "f64"))
def copy_sign(decoder: Decoder) -> Run:
    return _finish(decoder, lambda sign, magnitude: np.copysign(magnitude, sign), 2)


@instruction("min", "max", types=_TYPES)
def extremum(decoder: Decoder) -> Run:
    is_max, keeps_nan = decoder.mnemonic == "max", decoder.option("NaN")
    ignoring, keeping = (np.fmax, np.maximum) if is_max else (np.fmin, np.minimum)
    pick = keeping if keeps_nan else ignoring
    break_tie = np.bitwise_and if is_max else np.bitwise_or  # -0 is less than +0

    def choose(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        bits = UNSIGNED[a.itemsize]
        return np.where(a == b, break_tie(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return _finish(decoder, choose, 2)

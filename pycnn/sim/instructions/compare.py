"""Comparisons and selection."""

import numpy as np

from pycnn.sim import rounding
from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.instructions.bitwise import LOGIC
from pycnn.sim.instructions.elementwise import Function, apply, elementwise
from pycnn.sim.machine import Machine
from pycnn.sim.types import BITS, F32, F64, FLOATS, INTEGERS, PAIRS, PRED, U16, U32

_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ON_INTEGERS: dict[str, Function] = _ORDERED | {
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_ON_FLOATS: dict[str, Function] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
}
_TYPES = BITS | INTEGERS | FLOATS
_TYPES_OR_PAIRS = _TYPES | PAIRS


def _comparison(decoder: Decoder, type_name: str) -> tuple[Function, np.dtype]:
    """The test and its operands' type. On pairs it gives two results a lane, interleaved."""
    dtype = _TYPES_OR_PAIRS[type_name]
    table = _ON_INTEGERS if dtype.kind in "iu" else _ON_FLOATS
    test = table[decoder.choice(*table)]
    prepare: Function = rounding.flush_to_zero if decoder.option("ftz") else np.asarray
    if prepare is np.asarray and type_name not in PAIRS:
        return test, dtype
    operand = U32 if type_name in PAIRS else dtype
    return (lambda a, b: test(prepare(a.view(dtype)), prepare(b.view(dtype)))), operand


@instruction("setp")
def set_predicate(decoder: Decoder) -> Run:
    type_name = decoder.choice(*_TYPES_OR_PAIRS)
    test, dtype = _comparison(decoder, type_name)
    combination = decoder.option(*LOGIC)
    if not combination and type_name not in PAIRS and "|" not in "".join(decoder.operands):
        return elementwise(decoder, test, PRED, dtype, dtype)

    targets = list(decoder.target_pair(PRED))
    a, b = decoder.source(dtype), decoder.source(dtype)
    other, negated = decoder.negatable_predicate() if combination else (0, False)

    def run(machine: Machine) -> None:
        holds = test(machine.read(a, dtype), machine.read(b, dtype))
        results = holds.reshape(-1, 2).T.copy() if type_name in PAIRS else np.array([holds, ~holds])
        if combination:
            results = LOGIC[combination](results, machine.registers[other] ^ negated)
        machine.write_all(targets, results)

    return run


@instruction("set")
def set_value(decoder: Decoder) -> Run:
    """True is 1.0 in a floating-point result, and all ones in an integer."""
    result_name, type_name = decoder.choice(*_TYPES_OR_PAIRS), decoder.choice(*_TYPES_OR_PAIRS)
    test, dtype = _comparison(decoder, type_name)
    element = _TYPES_OR_PAIRS[result_name]
    result = U32 if result_name in PAIRS else element
    if element.kind in "iu":
        true = ~np.zeros(1, U16 if type_name in PAIRS else element)
    else:
        true = np.ones(1, element)
    return elementwise(
        decoder,
        lambda a, b: (test(a, b).astype(true.dtype) * true).view(result),
        result,
        dtype,
        dtype,
    )


@instruction("selp")
def select(decoder: Decoder) -> Run:
    dtype = decoder.type(_TYPES)
    target, a, b = decoder.target(dtype), decoder.source(dtype), decoder.source(dtype)
    return apply(np.where, target, [(decoder.source(PRED), PRED), (a, dtype), (b, dtype)])


@instruction("testp")
def classify(decoder: Decoder) -> Run:
    test = _CLASSES[decoder.choice(*_CLASSES)]
    return elementwise(decoder, test, PRED, decoder.type({"f32": F32, "f64": F64}))

"""The common shape of arithmetic: one result from a few sources, lane by lane."""

from collections.abc import Callable

import numpy as np

from pycnn.sim.decoder import Decoder, Run
from pycnn.sim.machine import Machine

Function = Callable[..., np.ndarray]


def elementwise(decoder: Decoder, function: Function, result: np.dtype, *types: np.dtype) -> Run:
    """Decode a target of type `result` and a source for each of `types`."""
    target = decoder.target(result)
    return apply(function, target, [(decoder.source(dtype), dtype) for dtype in types])


def apply(function: Function, target: int, sources: list[tuple[int, np.dtype]]) -> Run:
    """Most instructions run through here, so the usual arities are written out."""
    if len(sources) == 2:
        (a, a_type), (b, b_type) = sources

        def run(m: Machine) -> None:
            m.registers[target] = function(m.read(a, a_type), m.read(b, b_type))

    elif len(sources) == 3:
        (a, a_type), (b, b_type), (c, c_type) = sources

        def run(m: Machine) -> None:
            m.registers[target] = function(m.read(a, a_type), m.read(b, b_type), m.read(c, c_type))

    else:

        def run(m: Machine) -> None:
            m.registers[target] = function(*[m.read(slot, dtype) for slot, dtype in sources])

    return run

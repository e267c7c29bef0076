"""Moves, packing and unpacking, and conversions between address spaces."""

import numpy as np

from pycnn.sim.allocation import LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW, WINDOW_BITS
from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.fault import Unsupported
from pycnn.sim.instructions.elementwise import elementwise
from pycnn.sim.machine import Machine
from pycnn.sim.memory import GENERIC_SHARED
from pycnn.sim.types import BITS, FLOATS, INTEGERS, PRED, U64, UNSIGNED

_TYPES = BITS | INTEGERS | FLOATS | {"pred": PRED}
_TIMERS = ("%clock", "%clock64", "%globaltimer")


@instruction("mov")
def move(decoder: Decoder) -> Run:
    dtype = decoder.type(_TYPES)
    if decoder.next_is_vector():
        return _unpack(decoder, dtype)
    target = decoder.target(dtype)
    if decoder.next_is_vector():
        return _pack(decoder, dtype, target)
    text = decoder.operand()
    if text in _TIMERS:
        return _read_timer(target, dtype)
    source = decoder.op.copied = decoder.source(dtype, text)

    def run(machine: Machine) -> None:
        machine.registers[target] = machine.registers[source]

    return run


def _read_timer(target: int, dtype: np.dtype) -> Run:
    """Simulated time only ever increases; it says nothing of a GPU's."""

    def run(machine: Machine) -> None:
        machine.registers[target] = np.full(machine.size, machine.launch.executions.total(), dtype)

    return run


def _part_type(dtype: np.dtype, parts: list[str]) -> np.dtype:
    if len(parts) not in (1, 2, 4) or len(parts) > dtype.itemsize:
        raise Unsupported(f"{dtype} does not split into {len(parts)} parts")
    return UNSIGNED[dtype.itemsize // len(parts)]


def _pack(decoder: Decoder, dtype: np.dtype, target: int) -> Run:
    texts = decoder.vector()
    part = _part_type(dtype, texts)
    sources = [decoder.source(part, text) for text in texts]

    def run(machine: Machine) -> None:
        packed = np.empty(machine.size * len(sources), part)
        for position, slot in enumerate(sources):
            packed[position :: len(sources)] = machine.read(slot, part)
        machine.registers[target] = packed.view(dtype)

    return run


def _unpack(decoder: Decoder, dtype: np.dtype) -> Run:
    texts = decoder.vector()
    part = _part_type(dtype, texts)
    targets, source = [decoder.target(part, text) for text in texts], decoder.source(dtype)

    def run(machine: Machine) -> None:
        parts = machine.registers[source].view(part)
        for position, slot in enumerate(targets):
            machine.registers[slot] = parts[position :: len(targets)].copy()

    return run


@instruction("cvta")
def convert_address(decoder: Decoder) -> Run:
    """Only shared addresses differ from their generic form."""
    from_generic = decoder.option("to")
    space = decoder.choice("global", "const", "local", "param", "shared", "shared::cta")
    decoder.require("u64")
    if not space.startswith("shared"):
        return elementwise(decoder, np.asarray, U64, U64)
    base = np.uint64(GENERIC_SHARED)
    return elementwise(decoder, lambda a: a - base if from_generic else a + base, U64, U64)


@instruction("isspacep")
def is_in_space(decoder: Decoder) -> Run:
    windows = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
    space = decoder.choice("global", *windows)
    if space == "global":
        return elementwise(decoder, lambda a: a >> WINDOW_BITS > PARAM_WINDOW, PRED, U64)
    return elementwise(decoder, lambda a: a >> WINDOW_BITS == windows[space], PRED, U64)

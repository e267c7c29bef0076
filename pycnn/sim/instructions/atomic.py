"""atom and red. Lanes take their turns in order."""

import numpy as np

from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.instructions.bitwise import LOGIC
from pycnn.sim.instructions.elementwise import Function
from pycnn.sim.instructions.load_store import SCOPES, addresses_of, decode_space
from pycnn.sim.machine import Machine
from pycnn.sim.memory import Access
from pycnn.sim.polling import Polls
from pycnn.sim.types import BITS, FLOATS, INTEGERS, UNSIGNED

_TYPES = BITS | INTEGERS | FLOATS
_OPERATIONS: dict[str, Function] = {
    **LOGIC,
    "add": np.add,
    "min": min,
    "max": max,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
    "inc": lambda old, limit: old - old if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
}


@instruction("atom", "red")
def atomic(decoder: Decoder) -> Run:
    space, op = decode_space(decoder), decoder.op
    releases = decoder.option("relaxed", "acquire", "release", "acq_rel") in ("release", "acq_rel")
    scope = decoder.option(*SCOPES)
    decoder.option("noftz")
    name, dtype = decoder.choice(*_OPERATIONS), decoder.type(_TYPES)
    target = decoder.target(dtype) if decoder.mnemonic == "atom" else None
    address = decoder.address()
    sources = [decoder.source(dtype) for _ in range(2 if name == "cas" else 1)]
    space = space or address.space
    access = Access(op.instruction, "update", space, dtype.itemsize, 1, address.offset, True)
    op.has_effects = True

    def run(machine: Machine) -> None:
        active, memory = machine.active, machine.memory
        if releases:
            machine.clocks.fence(active, scope)
        addresses = addresses_of(machine, active, address)
        operands = active.take(machine.read_all(sources, dtype))
        found = np.empty((1, active.count), dtype)
        for located in memory.locate(access, active.index, addresses):
            initial = memory.peek(located)[0].view(dtype)
            old, new = _take_turns(name, located.offsets, initial, operands[:, located.part])
            found[0, located.part] = old
            memory.write(located, new.view(UNSIGNED[dtype.itemsize])[None])
        machine.clocks.order_atomics(active.index, publishes=True, observes=target is not None)
        if target is not None:
            machine.registers[target] = active.to_all_lanes(found)[0]
            machine.unit(Polls).note(op, addresses, found)

    return run


def _take_turns(
    name: str, offsets: np.ndarray, initial: np.ndarray, operands: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The value that each lane finds, and the value that it leaves."""
    old, new = np.empty_like(initial), np.empty_like(initial)
    operation = _OPERATIONS[name]
    current: dict[int, np.ndarray] = {}
    for i, (offset, first, *own) in enumerate(
        zip(offsets.tolist(), initial, *operands, strict=True)
    ):
        old[i] = found = current.get(offset, first)
        new[i] = current[offset] = operation(found, *own)
    return old, new

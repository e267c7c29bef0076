"""The mbarrier instructions."""

from collections.abc import Callable

import numpy as np

from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.fault import LaneFault
from pycnn.sim.instructions.load_store import SHARED, addresses_of
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.mbarriers import Mbarriers
from pycnn.sim.memory import Access, Located
from pycnn.sim.polling import Polls
from pycnn.sim.types import PRED, U32, U64

Locator = Callable[[Machine, Lanes], Located]


def decode_barrier(decoder: Decoder, space: str | None, verb: str = "use") -> Locator:
    address = decoder.address()
    access = Access(decoder.op.instruction, verb, space, 8, 1, address.offset, uses_banks=False)

    def locate(machine: Machine, lanes: Lanes) -> Located:
        parts = machine.memory.locate(access, lanes.index, addresses_of(machine, lanes, address))
        for located in parts:
            if located.region.space != "shared":
                raise LaneFault(located.lanes[0], "an mbarrier must be in shared memory")
        return parts[0]

    return locate


@instruction("mbarrier")
def mbarrier(decoder: Decoder) -> Run:
    decoder.needs_architecture(80)
    decoder.require("b64")
    decoder.option("cta", "cluster")
    decoder.op.has_effects = True
    space = "shared" if decoder.option(*SHARED) else None
    action = decoder.choice("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    if action in ("init", "inval"):
        return _life_cycle(decoder, space, creates=action == "init")
    if action in ("arrive", "expect_tx"):
        return _arrive(decoder, space, arrives=action == "arrive")
    return _wait(decoder, space, blocks=action == "try_wait")


def _life_cycle(decoder: Decoder, space: str | None, creates: bool) -> Run:
    locate = decode_barrier(decoder, space, "write")
    if not creates:
        return lambda m: m.unit(Mbarriers).invalidate(locate(m, m.active))
    count = decoder.source(U32)
    return lambda m: m.unit(Mbarriers).create(
        locate(m, m.active), m.active.take(m.read(count, U32))
    )


def _arrive(decoder: Decoder, space: str | None, arrives: bool) -> Run:
    decoder.option("release" if arrives else "relaxed")
    expects_bytes = not arrives or decoder.option("expect_tx")
    state = decoder.target(U64) if arrives else None
    locate = decode_barrier(decoder, space)
    amount = decoder.source(U32, None if expects_bytes or decoder.operands else "1")

    def run(machine: Machine) -> None:
        phases = np.zeros(machine.size, U64)
        for barrier, lanes in machine.unit(Mbarriers).find(locate(machine, machine.active)):
            total = int(machine.read(amount, U32)[lanes].sum())
            phases[lanes] = barrier.phase
            if expects_bytes:
                barrier.expect_bytes(lanes[0], total)
            if arrives:
                count = len(lanes) if expects_bytes else total
                barrier.arrive(lanes[0], count, machine.clocks.release(lanes))
        if state is not None:
            machine.registers[state] = phases

    return run


def _wait(decoder: Decoder, space: str | None, blocks: bool) -> Run:
    """try_wait may sleep for as long as it likes, so here it returns only on success."""
    decoder.option("acquire")
    op, dtype = decoder.op, U32 if decoder.option("parity") else U64
    target, locate, phase = (
        decoder.target(PRED),
        decode_barrier(decoder, space),
        decoder.source(dtype),
    )
    if blocks and decoder.operands:
        decoder.source(U32)  # a time limit

    def test(machine: Machine, lanes: Lanes) -> np.ndarray:
        """Which lanes' phase is over. Those observe it."""
        barriers, is_over = machine.unit(Mbarriers), np.zeros(machine.size, bool)
        for barrier, waiters in barriers.find(locate(machine, lanes)):
            passing = waiters[machine.read(phase, dtype)[waiters] & 1 != barrier.phase & 1]
            if len(passing):
                barriers.observe(barrier, passing)
                is_over[passing] = True
        return is_over

    def succeed(machine: Machine) -> None:
        machine.registers[target] = machine.active.mask

    def poll(machine: Machine) -> None:
        is_over = machine.registers[target] = test(machine, machine.active)
        machine.unit(Polls).note(op, locate(machine, machine.active).offsets, is_over)

    if blocks:
        op.wait_condition = lambda machine, arrived: arrived.where(test(machine, arrived))
    return succeed if blocks else poll

"""Barriers and fences."""

import numpy as np

from pycnn.sim.barriers import BlockBarrier, NamedBarriers
from pycnn.sim.decoder import Decoder, Run, do_nothing, instruction
from pycnn.sim.fault import Unsupported
from pycnn.sim.instructions.load_store import SCOPES, SHARED
from pycnn.sim.instructions.warp import gather_members, lowest_bit, participants
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.mbarriers import Mbarriers
from pycnn.sim.types import PRED, U32, WARP


@instruction("bar", "barrier")
def barrier(decoder: Decoder) -> Run:
    if decoder.option("warp"):
        return _warp_barrier(decoder)
    decoder.option("cta")
    is_aligned = bool(decoder.option("aligned")) or decoder.mnemonic == "bar"
    mode = decoder.choice("sync", "arrive", "red")
    if mode == "red":
        return _reducing_barrier(decoder)
    if mode == "sync" and is_aligned and decoder.operands == ["0"]:
        _meet_whole_block(decoder)
        return do_nothing
    return _named_barrier(decoder, waits=mode == "sync")


def _meet_whole_block(decoder: Decoder) -> None:
    if decoder.integer() != 0:
        raise Unsupported("only barrier 0 reduces")
    op = decoder.op
    op.wait_condition = lambda machine, arrived: machine.unit(BlockBarrier).release(op, arrived)


def _reducing_barrier(decoder: Decoder) -> Run:
    operation = decoder.choice("popc", "and", "or")
    dtype = decoder.type({"u32": U32} if operation == "popc" else {"pred": PRED})
    target = decoder.target(dtype)
    _meet_whole_block(decoder)
    predicate, negated = decoder.negatable_predicate()

    def run(machine: Machine) -> None:
        def total(mask: np.ndarray) -> np.ndarray:
            return mask.reshape(machine.blocks, -1).sum(axis=1, dtype=U32).repeat(machine.width)

        voters = machine.active.mask
        ayes = total(voters & (machine.registers[predicate] ^ negated))
        outcomes = {"popc": ayes, "and": ayes == total(voters), "or": ayes > 0}
        machine.registers[target] = outcomes[operation]

    return run


def _named_barrier(decoder: Decoder, waits: bool) -> Run:
    number = decoder.source(U32)
    count = decoder.source(U32) if decoder.operands or not waits else None
    decoder.op.has_effects = True

    def operands(machine: Machine) -> tuple[np.ndarray, np.ndarray | None]:
        return machine.read(number, U32), None if count is None else machine.read(count, U32)

    def wait_condition(machine: Machine, arrived: Lanes) -> Lanes:
        return machine.unit(NamedBarriers).release(arrived, *operands(machine))

    def arrive(machine: Machine) -> None:
        machine.unit(NamedBarriers).arrive(machine.active, *operands(machine), wait=False)

    decoder.op.wait_condition = wait_condition if waits else None
    return do_nothing if waits else arrive


def _warp_barrier(decoder: Decoder) -> Run:
    members = gather_members(decoder)
    decoder.op.has_effects = True

    def run(machine: Machine) -> None:
        active = machine.active
        leaders = active.index // WARP * WARP + active.take(
            lowest_bit(participants(machine, members))
        )
        groups = np.cumsum(np.bincount(leaders) > 0) - 1
        machine.clocks.synchronise(active.index, groups[leaders], int(groups[-1]) + 1)

    return run


@instruction("fence", "membar")
def fence(decoder: Decoder) -> Run:
    decoder.op.has_effects = True
    if decoder.option("proxy"):
        decoder.needs_architecture(90)
        decoder.require("async")
        if decoder.option("global", *SHARED) == "global":
            return do_nothing
        return lambda machine: machine.clocks.proxy_fence(machine.active)
    if decoder.option("mbarrier_init"):
        decoder.require("release", "cluster")
        return lambda machine: machine.unit(Mbarriers).fence_creation()
    decoder.option("sc", "acq_rel")
    scope = decoder.choice(*SCOPES, "gl")
    return lambda machine: machine.clocks.fence(machine.active, scope)

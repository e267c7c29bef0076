"""Instructions in which the lanes of a warp take part together."""

import numpy as np

from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.fault import LaneFault
from pycnn.sim.instructions.bitwise import LOGIC
from pycnn.sim.lanes import Lanes, ballot, per_lane
from pycnn.sim.machine import Machine
from pycnn.sim.types import BITS, PRED, S32, U32, WARP

_REDUCTIONS = LOGIC | {"add": np.add, "min": np.minimum, "max": np.maximum}


def gather_members(decoder: Decoder) -> int:
    """Decode a member mask, and hold lanes back until all live lanes in theirs have arrived."""
    decoder.require("sync")
    members = decoder.source(U32)

    def wait_condition(machine: Machine, arrived: Lanes) -> Lanes:
        if arrived.count == machine.live.count:
            return arrived
        absent = per_lane(machine.live.warp_bits & ~arrived.warp_bits)
        return arrived.where(machine.read(members, U32) & absent == 0)

    decoder.op.wait_condition = wait_condition
    return members


def gather_whole(decoder: Decoder, lanes: int = WARP) -> None:
    """Hold back lanes until their whole warp or warpgroup has arrived, as .aligned demands."""
    decoder.require("sync", "aligned")

    def wait_condition(machine: Machine, arrived: Lanes) -> Lanes:
        if machine.width % lanes:
            raise LaneFault(arrived.index[0], f"the block is not made of groups of {lanes} threads")
        if arrived.is_all:
            return arrived
        if partial := arrived.where(
            ~machine.live.mask.reshape(-1, lanes).all(axis=1).repeat(lanes)
        ):
            raise LaneFault(partial.index[0], f"divergence: all {lanes} threads must take part")
        return arrived.where(arrived.mask.reshape(-1, lanes).all(axis=1).repeat(lanes))

    decoder.op.wait_condition = wait_condition
    decoder.op.wait_key = lanes if decoder.op.guard is None else None


def participants(machine: Machine, members: int) -> np.ndarray:
    """For each lane, the bits of the lanes that take part with it."""
    named = machine.read(members, U32)
    if outsiders := machine.active.where(named >> machine.lane_in_warp & 1 == 0):
        lane = outsiders.index[0]
        raise LaneFault(lane, f"the thread is not in its own member mask {named[lane]:#010x}")
    return named & per_lane(machine.active.warp_bits)


def lowest_bit(bits: np.ndarray) -> np.ndarray:
    return np.bitwise_count(~bits & (bits - 1))


def _warp_values(values: np.ndarray) -> np.ndarray:
    """For each lane, a row with the values of its whole warp."""
    return values.reshape(-1, WARP).repeat(WARP, axis=0)


@instruction("shfl")
def shuffle(decoder: Decoder) -> Run:
    mode = decoder.choice("up", "down", "bfly", "idx")
    decoder.require("b32")
    target, in_range = decoder.target_pair(U32)
    value, distance, limits = (decoder.source(U32) for _ in range(3))
    members = gather_members(decoder)

    def run(machine: Machine) -> None:
        lane, packed = machine.lane_in_warp, machine.read(limits, S32)
        op, segment = machine.read(distance, S32) & 31, packed >> 8 & 31
        first = lane & segment
        bound = first | packed & 31 & ~segment
        if mode == "idx":
            source = first | op & ~segment
        else:
            source = lane ^ op if mode == "bfly" else lane + (op if mode == "down" else -op)
        valid = source >= bound if mode == "up" else source <= bound
        source = np.where(valid, source, lane)
        fetched = machine.read(value, U32)[np.arange(machine.size) - lane + source]
        present = participants(machine, members) >> source & 1 == 1
        machine.registers[target] = np.where(present, fetched, machine.undefined(U32))
        machine.registers[in_range] = valid

    return run


@instruction("vote")
def vote(decoder: Decoder) -> Run:
    mode = decoder.choice("all", "any", "uni", "ballot")
    target = decoder.target(decoder.type({"b32": U32} if mode == "ballot" else {"pred": PRED}))
    predicate, negated = decoder.negatable_predicate()
    members = gather_members(decoder)

    def run(machine: Machine) -> None:
        voters = participants(machine, members)
        ayes = per_lane(ballot(machine.registers[predicate] ^ negated)) & voters
        everyone, nobody = ayes == voters, ayes == 0
        outcomes = {"ballot": ayes, "all": everyone, "any": ~nobody, "uni": everyone | nobody}
        machine.registers[target] = outcomes[mode]

    return run


@instruction("match")
def match_any(decoder: Decoder) -> Run:
    decoder.require("any")
    dtype = decoder.type(BITS)
    target, source, members = decoder.target(U32), decoder.source(dtype), gather_members(decoder)

    def run(machine: Machine) -> None:
        values = machine.read(source, dtype)
        alike = ballot((_warp_values(values) == values[:, None]).ravel())
        machine.registers[target] = alike & participants(machine, members)

    return run


@instruction("redux")
def reduce(decoder: Decoder) -> Run:
    decoder.needs_architecture(80)
    name = decoder.choice(*_REDUCTIONS)
    dtype = decoder.type({"b32": U32} if name in LOGIC else {"u32": U32, "s32": S32})
    target, source, members = decoder.target(dtype), decoder.source(dtype), gather_members(decoder)
    limits = np.iinfo(dtype)
    neutral = {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0)

    def run(machine: Machine) -> None:
        counted = participants(machine, members)[:, None] >> np.arange(WARP) & 1 == 1
        values = _warp_values(machine.read(source, dtype))
        reduced = _REDUCTIONS[name].reduce(values, 1, dtype, where=counted, initial=neutral)
        machine.registers[target] = reduced

    return run


@instruction("elect")
def elect(decoder: Decoder) -> Run:
    decoder.needs_architecture(90)
    leader, is_leader = decoder.target_pair(U32)
    members = gather_members(decoder)

    def run(machine: Machine) -> None:
        chosen = lowest_bit(participants(machine, members)).astype(U32)
        machine.write_all([leader, is_leader], [chosen, chosen == machine.lane_in_warp])

    return run


@instruction("activemask")
def active_mask(decoder: Decoder) -> Run:
    decoder.require("b32")
    target = decoder.target(U32)

    def run(machine: Machine) -> None:
        machine.registers[target] = per_lane(machine.active.warp_bits)

    return run

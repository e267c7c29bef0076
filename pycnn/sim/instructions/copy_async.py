"""cp.async. The bytes move at once, but count as in flight until their thread waits for them."""

from dataclasses import dataclass

import numpy as np

from pycnn.sim.decoder import Decoder, Run, instruction
from pycnn.sim.fault import LaneFault, Unsupported
from pycnn.sim.instructions.load_store import PREFETCH_SIZES, addresses_of, skip_cache_policy
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.memory import Access, Located
from pycnn.sim.types import PRED, U8, U32


@dataclass
class _Copy:
    access: Access
    lanes: np.ndarray
    offsets: np.ndarray
    groups: np.ndarray  # for each lane, how many groups it had committed before


class Copies:
    """The copies in flight."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.committed = np.zeros(machine.size, np.int64)
        self.pending: list[_Copy] = []

    def start(self, located: Located, values: np.ndarray) -> None:
        self.machine.memory.write(located, values, in_flight=True)
        groups = self.committed[located.lanes]
        self.pending.append(_Copy(located.access, located.lanes, located.offsets, groups))

    def commit(self) -> None:
        self.committed += self.machine.active.mask

    def wait(self, allowed: int) -> None:
        """Land the active lanes' copies, except those of their latest `allowed` groups."""
        finished = np.where(self.machine.active.mask, self.committed - allowed, 0)
        remaining = []
        for copy in self.pending:
            lands = copy.groups < finished[copy.lanes]
            landing = np.count_nonzero(lands)
            if landing == len(lands):
                self._land(copy.access, copy.lanes, copy.offsets)
                continue
            if landing:
                self._land(copy.access, copy.lanes[lands], copy.offsets[lands])
                copy = _Copy(
                    copy.access, copy.lanes[~lands], copy.offsets[~lands], copy.groups[~lands]
                )
            remaining.append(copy)
        self.pending = remaining

    def on_exit(self, lanes: Lanes) -> None:
        """Leaving copies behind is harmless: pipelines end with copies that nobody needs."""

    def _land(self, access: Access, lanes: np.ndarray, offsets: np.ndarray) -> None:
        machine = self.machine
        machine.launch.history.append(access)
        shadow = machine.memory.shared.shadow
        assert shadow
        shadow.land(offsets, machine.identity[lanes], access.size, machine.clocks.now)


@instruction("cp.async")
def copy_async(decoder: Decoder) -> Run:
    decoder.needs_architecture(80)
    decoder.op.has_effects = True
    action = decoder.choice("ca", "cg", "commit_group", "wait_group", "wait_all")
    if action in ("ca", "cg"):
        return _start_copy(decoder, sizes=(4, 8, 16) if action == "ca" else (16,))
    allowed = decoder.integer() if action == "wait_group" else 0

    def run(machine: Machine) -> None:
        if action != "wait_group":
            machine.unit(Copies).commit()
        if action != "commit_group":
            machine.unit(Copies).wait(allowed)

    return run


def _start_copy(decoder: Decoder, sizes: tuple[int, ...]) -> Run:
    decoder.choice("shared", "shared::cta")
    decoder.require("global")
    decoder.option(*PREFETCH_SIZES)
    skip_cache_policy(decoder)
    destination, source, size = decoder.address(), decoder.address(), decoder.integer()
    if size not in sizes:
        raise Unsupported(f"the size must be one of {sizes}")
    limit_text = decoder.operand() if decoder.operands else str(size)
    is_switch = any(s.registers.get(limit_text) is PRED for s in decoder.scope.outwards())
    limit = decoder.source(PRED if is_switch else U32, limit_text)
    instruction = decoder.op.instruction
    read = Access(instruction, "read", "global", 4, size // 4, source.offset)
    write = Access(instruction, "write", "shared", 4, size // 4, destination.offset)

    def run(machine: Machine) -> None:
        active, memory = machine.active, machine.memory
        wanted = ~machine.registers[limit] * size if is_switch else machine.read(limit, U32)
        addresses = addresses_of(machine, active, source)
        values = _fetch(machine, read, active.index, addresses, active.take(wanted))
        (located,) = memory.locate(write, active.index, addresses_of(machine, active, destination))
        machine.unit(Copies).start(located, values)

    return run


def _fetch(
    machine: Machine, read: Access, lanes: np.ndarray, addresses: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """The first `wanted` bytes at each address, then zeros."""
    whole = (wanted == read.size).nonzero()[0]
    if len(whole) == len(lanes):
        return machine.memory.load(read, lanes, addresses)
    values = np.zeros((read.count, len(lanes)), U32)
    if len(whole):
        values[:, whole] = machine.memory.load(read, lanes[whole], addresses[whole])
    if np.count_nonzero(wanted) > len(whole):
        partial = np.flatnonzero((wanted > 0) & (wanted != read.size))
        values[:, partial] = _fetch_bytes(
            machine, read, lanes[partial], addresses[partial], wanted[partial]
        )
    return values


def _fetch_bytes(
    machine: Machine, read: Access, lanes: np.ndarray, addresses: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    if wanted.max() > read.size:
        raise LaneFault(lanes[wanted.argmax()], f"the source size exceeds {read.size} bytes")
    if (misaligned := (addresses + read.offset) % read.size).any():
        raise LaneFault(lanes[misaligned.argmax()], f"misaligned read of {read.size} bytes")
    data = np.zeros((len(lanes), read.size), U8)
    owner, position = np.nonzero(np.arange(read.size) < wanted[:, None])
    byte = Access(read.instruction, "read", "global", 1, 1, read.offset)
    data[owner, position] = machine.memory.load(byte, lanes[owner], addresses[owner] + position)[0]
    return data.view(U32).T

"""mbarrier objects: barriers in shared memory that count arrivals and bytes, phase after phase."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.fault import LaneFault
from pycnn.sim.lanes import Lanes
from pycnn.sim.memory import Located
from pycnn.sim.types import U64

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

MAX_COUNT = 2**20 - 1
_SIGNATURE = int.from_bytes(b"mbarrier")  # kept in memory, to notice when it is overwritten


@dataclass(eq=False)
class Mbarrier:
    address: int  # within its block
    expected: int
    pending: int
    creator: int  # a lane
    created_at: int
    gathering: np.ndarray  # the clock of all that has arrived
    completed: np.ndarray  # what it was when the last phase ended
    phase: int = 0
    pending_bytes: int = 0
    was_observed: bool = True  # someone has waited for the last phase
    is_fenced: bool = False

    def arrive(self, lane: int, count: int, clock: np.ndarray) -> None:
        if not self.was_observed:
            raise LaneFault(lane, "arrival at an mbarrier before anyone waited for its last phase")
        if count > self.pending:
            raise LaneFault(lane, f"{count} arrivals at an mbarrier that expects {self.pending}")
        self.pending -= count
        np.maximum(self.gathering, clock, out=self.gathering)
        self._end_phase_if_due()

    def expect_bytes(self, lane: int, nbytes: int) -> None:
        self.pending_bytes += nbytes
        if abs(self.pending_bytes) > MAX_COUNT:
            raise LaneFault(lane, f"an mbarrier cannot count {self.pending_bytes} bytes")

    def deliver(self, lane: int, nbytes: int, agent: int, time: int) -> None:
        self.expect_bytes(lane, -nbytes)
        self.gathering[agent] = time
        self._end_phase_if_due()

    def _end_phase_if_due(self) -> None:
        if self.pending == 0 and self.pending_bytes == 0:
            self.phase, self.pending = self.phase + 1, self.expected
            self.completed, self.was_observed = self.gathering.copy(), False


class Mbarriers:
    """A batch's mbarriers, by their offset in its shared memory."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.by_offset: dict[int, Mbarrier] = {}
        self.unawaited: dict[Mbarrier, tuple[int, int]] = {}  # the agent and time of a last copy

    def create(self, located: Located, counts: np.ndarray) -> None:
        clocks = self.machine.clocks
        self._fill(located, _SIGNATURE)
        for lane, offset, count in zip(
            located.lanes, located.offsets, counts.tolist(), strict=True
        ):
            if not 1 <= count <= MAX_COUNT:
                raise LaneFault(lane, f"an mbarrier cannot expect {count} arrivals")
            address = offset - located.region.lane_starts[lane]
            self.by_offset[offset] = Mbarrier(
                address, count, count, lane, clocks.now, clocks.blank(), clocks.blank()
            )

    def invalidate(self, located: Located) -> None:
        self._fill(located, 0)

    def find(self, located: Located) -> list[tuple[Mbarrier, np.ndarray]]:
        """Each barrier with the lanes that name it. They must be ordered after its creation."""
        is_foreign = self.machine.memory.read(located)[0] != _SIGNATURE
        offsets, lanes = located.offsets, located.lanes
        distinct = sorted(set(offsets.tolist()))
        if is_foreign.any() or not all(offset in self.by_offset for offset in distinct):
            raise LaneFault(lanes[is_foreign.argmax()], "there is no valid mbarrier at the address")
        return [(self.by_offset[offset], lanes[offsets == offset]) for offset in distinct]

    def observe(self, barrier: Mbarrier, lanes: np.ndarray) -> None:
        """The lanes have seen that the barrier's last phase is complete."""
        barrier.was_observed = True
        self.machine.clocks.acquire(lanes, barrier.completed)
        agent, time = self.unawaited.get(barrier, (0, 0))
        if barrier.completed[agent] >= time:
            self.unawaited.pop(barrier, None)

    def deliver(self, barrier: Mbarrier, lane: int, nbytes: int, agent: int) -> None:
        """Credit a barrier with the bytes that TMA has just written."""
        machine, creator = self.machine, barrier.creator
        fenced_until = machine.clocks.proxy_fenced[machine.block[creator], machine.thread[creator]]
        if machine.launch.strict and not barrier.is_fenced and fenced_until < barrier.created_at:
            reason = "no fence.mbarrier_init or fence.proxy.async follows the mbarrier.init"
            raise LaneFault(lane, reason)
        barrier.deliver(lane, nbytes, agent, machine.clocks.now)
        self.unawaited[barrier] = agent, machine.clocks.now

    def fence_creation(self) -> None:
        machine = self.machine
        for barrier in self.by_offset.values():
            same_block = machine.block[machine.active.index] == machine.block[barrier.creator]
            if same_block.any():
                clock = machine.clocks.release(machine.active.index[same_block])
                barrier.is_fenced |= clock[machine.thread[barrier.creator]] >= barrier.created_at

    def on_exit(self, lanes: Lanes) -> None:
        machine = self.machine
        for barrier in self.unawaited:
            block = machine.block == machine.block[barrier.creator]
            if not machine.live.where(block):
                reason = "the block ends with a TMA load in flight, which nobody waited for"
                raise LaneFault(lanes.where(block).index[0], reason)

    def _fill(self, located: Located, word: int) -> None:
        self.machine.memory.write(located, np.full((1, len(located.lanes)), word, U64))

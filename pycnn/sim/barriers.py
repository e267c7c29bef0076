"""Barriers among the threads of a block."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.decoder import DecodedOp
from pycnn.sim.fault import LaneFault
from pycnn.sim.lanes import Lanes
from pycnn.sim.types import WARP

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine


class BlockBarrier:
    """__syncthreads: all threads of a block that have not exited meet at one instruction."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.ops: set[DecodedOp] = set()
        self.bypassed: dict[DecodedOp, np.ndarray] = {}

    def release(self, op: DecodedOp, arrived: Lanes) -> Lanes:
        machine = self.machine
        self.ops.add(op)
        members = machine.launched  # what exited threads did is ordered too
        if arrived.count < machine.live.count:
            complete = ~self._any_in_block(machine.live.mask & ~arrived.mask)
            arrived, members = arrived.where(complete), members.where(complete)
        if op in self.bypassed:
            self.bypassed[op] &= ~arrived.mask
        if arrived:
            machine.clocks.synchronise(members.index, members.take(machine.block), machine.blocks)
        return arrived

    def note_bypass(self, op: DecodedOp, waiting: Lanes, running: Lanes) -> None:
        if op in self.ops:
            bypassing = running.mask & self._any_in_block(waiting.mask)
            self.bypassed[op] = bypassing | self.bypassed.get(op, False)

    def on_exit(self, lanes: Lanes) -> None:
        """Returning early is allowed; skipping a barrier and carrying on is not."""
        for op, bypassed in self.bypassed.items():
            if skipped := lanes.where(bypassed):
                reason = f"divergent barrier: the thread went round {op.instruction}"
                raise LaneFault(skipped.index[0], f"{reason}, where others of its block wait")

    def _any_in_block(self, mask: np.ndarray) -> np.ndarray:
        return mask.reshape(self.machine.blocks, -1).any(axis=1).repeat(self.machine.width)


@dataclass
class _Meeting:
    expected: int | None  # None for all threads that have not exited
    clock: np.ndarray
    arrivals: int = 0
    waiters: list[np.ndarray] = field(default_factory=list)


class NamedBarriers:
    """Barriers with a number and a thread count, which warps may reach at different places."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.meetings: dict[tuple[int, int], _Meeting] = {}
        self.waiting = np.zeros(machine.size, bool)
        self.released = np.zeros(machine.size, bool)

    def arrive(
        self, lanes: Lanes, numbers: np.ndarray, counts: np.ndarray | None, wait: bool
    ) -> None:
        machine = self.machine
        for key, group in lanes.grouped(machine.block << 32 | numbers):
            block, number = divmod(key, 1 << 32)
            expected = None if counts is None else int(counts[group[0]])
            if number > 15 or (expected is not None and (expected % WARP or not expected)):
                raise LaneFault(group[0], f"there is no barrier {number} of {expected} threads")
            clock = machine.clocks.release(group)
            meeting = self.meetings.setdefault((block, number), _Meeting(expected, clock))
            if meeting.expected != expected:
                reason = f"barrier {number} expects {meeting.expected} threads, not {expected}"
                raise LaneFault(group[0], reason)
            meeting.clock = np.maximum(meeting.clock, clock)
            meeting.arrivals += len(group)
            if wait:
                meeting.waiters.append(group)
                self.waiting[group] = True
            if expected is not None and meeting.arrivals > expected:
                reason = (
                    f"{meeting.arrivals} threads reach barrier {number}, which is for {expected}"
                )
                raise LaneFault(group[-1], reason)
            self._finish_if_complete(block, number)

    def release(self, arrived: Lanes, numbers: np.ndarray, counts: np.ndarray | None) -> Lanes:
        if newcomers := arrived.where(~self.waiting):
            self.arrive(newcomers, numbers, counts, wait=True)
        passing = arrived.where(self.released)
        self.waiting[passing.index] = self.released[passing.index] = False
        return passing

    def on_exit(self, lanes: Lanes) -> None:
        for block, number in list(self.meetings):
            self._finish_if_complete(block, number)

    def _finish_if_complete(self, block: int, number: int) -> None:
        machine, meeting = self.machine, self.meetings[block, number]
        live = np.count_nonzero(machine.live.mask.reshape(machine.blocks, -1)[block])
        if meeting.arrivals >= (meeting.expected or live):
            del self.meetings[block, number]
            for group in meeting.waiters:
                machine.clocks.acquire(group, meeting.clock)
                self.released[group] = True

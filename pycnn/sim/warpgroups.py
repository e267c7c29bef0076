"""What each warpgroup's wgmmas still hold: shared memory, accumulators and A registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.async_proxy import Groups
from pycnn.sim.decoder import DecodedOp, Run
from pycnn.sim.fault import LaneFault
from pycnn.sim.lanes import Lanes

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

WARPGROUP = 128


class Warpgroup:
    def __init__(self, machine: Machine, number: int) -> None:
        self.machine = machine
        self.lanes = np.arange(number * WARPGROUP, (number + 1) * WARPGROUP)
        self.span = slice(number * WARPGROUP, (number + 1) * WARPGROUP)
        first = number * WARPGROUP
        self.agent = machine.clocks.agent(("wgmma", machine.thread[first]), first)
        self.groups = Groups()
        self.has_fenced = False
        self.unfenced: set[int] = set()  # slots computed since the last wgmma.fence
        # The time of the last wgmma that writes a slot, and of the last that reads it as A.
        self.written_at: defaultdict[int, int] = defaultdict(int)
        self.read_at: defaultdict[int, int] = defaultdict(int)

    def fence(self) -> None:
        self.has_fenced = True
        self.unfenced.clear()

    def issue(self, accumulators: Sequence[int], operands: Sequence[int]) -> None:
        if not self.has_fenced:
            raise LaneFault(self.lanes[0], "no wgmma.fence precedes the first wgmma")
        for slot in self.unfenced.intersection((*accumulators, *operands)):
            raise self._fault("no wgmma.fence follows the write of {}", slot)
        now = self.groups.issued = self.machine.clocks.now
        self.written_at.update(dict.fromkeys(accumulators, now))
        self.read_at.update(dict.fromkeys(operands, now))

    def copy(self, target: int, source: int) -> None:
        """A move in PTX usually only renames a value, so it passes the value's state on."""
        if self.written_at[target] > self.groups.retired >= self.written_at[source]:
            raise self._fault("{} is overwritten while a wgmma is in flight", target)
        self.written_at[target] = self.written_at[source]
        (self.unfenced.add if source in self.unfenced else self.unfenced.discard)(target)

    def compute(self, reads: list[int], writes: list[int]) -> None:
        for slot in reads:
            if self.written_at[slot] > self.groups.retired:
                raise self._fault("{} is read while a wgmma is in flight", slot)
        for slot in writes:
            if max(self.written_at[slot], self.read_at[slot]) > self.groups.retired:
                raise self._fault("{} is overwritten while a wgmma is in flight", slot)
        self.unfenced.update(writes)

    def _fault(self, reason: str, slot: int) -> LaneFault:
        return LaneFault(self.lanes[0], reason.format(self.machine.launch.kernel.slots.names[slot]))


class Warpgroups:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.all = [Warpgroup(machine, number) for number in range(machine.size // WARPGROUP)]
        self._cached: tuple[Lanes | None, list[Warpgroup]] = None, []

    def active(self) -> list[Warpgroup]:
        lanes = self.machine.active
        if self._cached[0] is not lanes:
            self._cached = lanes, self._containing(lanes)
        return self._cached[1]

    def on_exit(self, lanes: Lanes) -> None:
        for warpgroup in self._containing(lanes):
            if warpgroup.groups.is_busy:
                raise LaneFault(warpgroup.lanes[0], "the thread exits with a wgmma in flight")

    def _containing(self, lanes: Lanes) -> list[Warpgroup]:
        return [warpgroup for warpgroup in self.all if lanes.mask[warpgroup.span].any()]


def watch_registers(ops: list[DecodedOp]) -> None:
    """Make every op that touches a register of some wgmma, or a copy of one, check its state."""
    watched = {slot for op in ops for slot in op.holds}
    if not watched:
        return
    copies = [{op.copied, *op.writes} for op in ops if op.copied is not None]
    size = 0
    while size < len(watched):
        size = len(watched)
        for copy in copies:
            if not watched.isdisjoint(copy):
                watched |= copy
    for op in ops:
        reads, writes = ([s for s in slots if s in watched] for slots in (op.reads, op.writes))
        if (reads or writes) and not op.holds:
            op.run = _watched(op, op.run, reads, writes)


def _watched(op: DecodedOp, run: Run, reads: list[int], writes: list[int]) -> Run:
    def check_and_run(machine: Machine) -> None:
        for warpgroup in machine.unit(Warpgroups).active():
            if op.copied is not None:
                warpgroup.copy(writes[0], op.copied)
            else:
                warpgroup.compute(reads, writes)
        run(machine)

    return check_and_run

"""Shared-memory accesses by TMA and wgmma, which ordinary accesses reach only through a fence.

They happen at once, but are stamped as an agent's. Only waiting for the agent orders them.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.fault import LaneFault
from pycnn.sim.memory import Located
from pycnn.sim.races import COLUMN_MASK, TIME_SHIFT, WRITE

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine


class Groups:
    """The operations that one thread or warpgroup has issued, committed and waited for."""

    def __init__(self) -> None:
        self.issued = self.retired = 0  # times
        self.committed: deque[int] = deque()

    @property
    def is_busy(self) -> bool:
        return self.issued > self.retired

    def commit(self) -> None:
        self.committed.append(self.issued)

    def wait(self, machine: Machine, lanes: np.ndarray, agent: int, allowed: int) -> None:
        """Order the lanes after all of the agent's groups but the latest `allowed`."""
        while len(self.committed) > allowed:
            self.retired = self.committed.popleft()
        clock = machine.clocks.blank()
        clock[agent] = self.retired
        machine.clocks.acquire(lanes, clock)


def read(machine: Machine, located: Located, agent: int) -> np.ndarray:
    values = machine.memory.read(located, agent)
    _check_fenced(machine, located, _stamps(machine, located)[:, WRITE])
    return values


def write(machine: Machine, located: Located, values: np.ndarray, agent: int) -> None:
    earlier = _stamps(machine, located)
    machine.memory.write(located, values, agent)
    if machine.launch.strict:
        _check_fenced(machine, located, earlier.ravel())


def _stamps(machine: Machine, located: Located) -> np.ndarray:
    assert located.region.shadow
    return located.region.shadow.stamps(machine, located.offsets, located.access.size)


def _check_fenced(machine: Machine, located: Located, stamps: np.ndarray) -> None:
    lane, launch = located.lanes[0], machine.launch
    ordinary = stamps[stamps & COLUMN_MASK < machine.width]
    fenced = machine.clocks.proxy_fenced[machine.block[lane]]
    unfenced = ordinary[ordinary >> TIME_SHIFT > fenced[ordinary & COLUMN_MASK]]
    if not len(unfenced):
        return
    times, firsts = np.unique(unfenced >> TIME_SHIFT, return_index=True)
    for time, stamp in zip(times.tolist(), unfenced[firsts].tolist(), strict=True):
        is_copy = launch.history[time - 1].instruction.opcode.startswith("cp.async")
        if launch.strict or not is_copy:
            earlier = machine.memory.describe_stamp(stamp)
            reason = f"no fence.proxy.async orders this {located.access.verb}\n  after {earlier}"
            raise LaneFault(lane, reason)

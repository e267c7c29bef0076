"""Who has synchronised with whom: a vector clock for each thread.

Time counts the memory instructions of a launch. A clock has a column for each thread of the block,
which holds the time up to which that thread's accesses are ordered before the owner's next one.
Further columns do the same for asynchronous agents (TMA, wgmma), and the last holds the number of
the latest atomic operation that the owner knows of. Threads with equal clocks share a row.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numba import njit

from pycnn.sim.fault import LaneFault
from pycnn.sim.lanes import Lanes

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

AGENTS = 95
PREVIOUS, SERIAL, GRID_WIDE, CLOCK = range(4)  # columns of Releases.log


class Releases:
    """What each block has published, to itself or the grid, by a fence and then an atomic."""

    def __init__(self, blocks: int, width: int) -> None:
        self.latest = np.zeros(blocks, np.int32)  # the head of each block's list; 0 ends a list
        self.log = np.zeros((1, CLOCK + width), np.int32)
        self.length = 1
        self.serial = 0  # numbers the atomic operations of single threads

    def add(self, block: int, serial: int, is_grid_wide: bool, clock: np.ndarray) -> None:
        if self.length == len(self.log):
            self.log = np.concatenate([self.log, np.empty_like(self.log)])
        entry = self.log[self.length]
        entry[PREVIOUS], entry[SERIAL], entry[CLOCK:] = self.latest[block], serial, clock
        entry[GRID_WIDE] = is_grid_wide
        self.latest[block] = self.length
        self.length += 1


class Clocks:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.rows = np.zeros((1, machine.width + AGENTS + 1), np.int32)
        self.row_of = np.zeros(machine.size, np.int32)
        self.used = 1
        self.agents: dict[object, int] = {}
        # For fences that are grid-wide and those that are not: by block and thread, the time up
        # to which they have made accesses ready to publish.
        self.fenced: dict[bool, np.ndarray] = {}

    @property
    def now(self) -> int:
        return len(self.machine.launch.history)

    @cached_property
    def proxy_fenced(self) -> np.ndarray:
        """By block and thread, the time up to which accesses are fenced from TMA and wgmma."""
        return np.zeros((self.machine.blocks, self.machine.width), np.int32)

    def agent(self, key: object, lane: int) -> int:
        """The column of an asynchronous agent."""
        if key not in self.agents:
            if len(self.agents) == AGENTS:
                reason = f"the simulator follows at most {AGENTS} mbarriers and issuing threads"
                raise LaneFault(lane, reason)
            self.agents[key] = self.machine.width + len(self.agents)
        return self.agents[key]

    def blank(self) -> np.ndarray:
        return np.zeros(self.rows.shape[1], np.int32)

    def synchronise(self, lanes: np.ndarray, groups: np.ndarray, group_count: int) -> None:
        """Order each lane after all lanes of its group."""
        first = self._allocate(group_count)
        fresh = self.rows[first : first + group_count]
        _join(self.rows, self.row_of, lanes, self.machine.thread, groups, self.now, fresh)
        self.row_of[lanes] = groups + first

    def release(self, lanes: np.ndarray) -> np.ndarray:
        """The clock that some lanes of one block hand to whoever waits for them."""
        return self._joined(lanes, np.zeros_like(lanes), 1)[0]

    def acquire(self, lanes: np.ndarray, clock: np.ndarray) -> None:
        """Order some lanes of one block after a released clock."""
        first = self._allocate(len(set(self.row_of[lanes].tolist())))
        _raise_rows(self.rows, self.row_of, lanes, clock, first)

    def fence(self, lanes: Lanes, scope: str | None) -> None:
        is_grid_wide = scope not in ("cta", "cluster")
        earlier = self.fenced.get(is_grid_wide, 0)
        self.fenced[is_grid_wide] = np.maximum(earlier, self._by_block(lanes.index))

    def proxy_fence(self, lanes: Lanes) -> None:
        np.maximum(self.proxy_fenced, self._by_block(lanes.index), out=self.proxy_fenced)

    def order_atomics(self, lanes: np.ndarray, publishes: bool, observes: bool) -> None:
        """Publish what was fenced, and learn of all that was published earlier, lane by lane.

        Which address carried the news is not tracked.
        """
        machine, releases = self.machine, self.machine.launch.releases
        serials = releases.serial + 1 + np.arange(len(lanes))
        releases.serial += len(lanes)
        for is_grid_wide, fenced in self.fenced.items() if publishes else ():
            published = np.minimum(self._by_block(lanes), fenced)
            blocks, firsts = np.unique(machine.block[lanes], return_index=True)
            for block, first in zip(blocks, firsts, strict=True):
                releases.add(
                    machine.grid_blocks[block], serials[first], is_grid_wide, published[block]
                )
        if observes and releases.length > 1:
            first = self._allocate(len(lanes))
            fresh = np.arange(first, first + len(lanes))
            self.rows[fresh] = self.rows[self.row_of[lanes]]
            self.rows[fresh, -1] = serials
            self.row_of[lanes] = fresh

    def _by_block(self, lanes: np.ndarray) -> np.ndarray:
        machine = self.machine
        return self._joined(lanes, machine.block[lanes], machine.blocks)[:, : machine.width]

    def _joined(self, lanes: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
        joined = np.empty((group_count, self.rows.shape[1]), np.int32)
        _join(self.rows, self.row_of, lanes, self.machine.thread, groups, self.now, joined)
        return joined

    def _allocate(self, count: int) -> int:
        """Reserve consecutive rows, dropping those out of use if there is no room."""
        if self.used + count > len(self.rows):
            kept, row_of = np.unique(self.row_of, return_inverse=True)
            rows = np.empty((4 * (len(kept) + count) + 64, self.rows.shape[1]), np.int32)
            rows[: len(kept)] = self.rows[kept]
            self.rows, self.row_of, self.used = rows, row_of.astype(np.int32), len(kept)
        self.used += count
        return self.used - count


@njit(cache=True)
def _join(
    rows: np.ndarray,
    row_of: np.ndarray,
    lanes: np.ndarray,
    thread_of: np.ndarray,
    groups: np.ndarray,
    now: int,
    joined: np.ndarray,
) -> None:
    """Set joined[g] to all that the lanes of group g have done or know of."""
    joined[:] = 0
    last_row = last_group = -1
    for i in range(len(lanes)):
        row, group = row_of[lanes[i]], groups[i]
        if row != last_row or group != last_group:
            last_row, last_group = row, group
            known, result = rows[row], joined[group]
            for column in range(len(known)):
                result[column] = max(result[column], known[column])
        joined[group, thread_of[lanes[i]]] = now


@njit(cache=True)
def _raise_rows(
    rows: np.ndarray, row_of: np.ndarray, lanes: np.ndarray, clock: np.ndarray, fresh: int
) -> None:
    """Move the lanes to rows from `fresh` on: one for each old row, raised to `clock`."""
    moved_to = np.zeros(fresh, np.int32)
    for lane in lanes:
        old = row_of[lane]
        if moved_to[old] == 0:
            moved_to[old] = fresh
            for column in range(len(clock)):
                rows[fresh, column] = max(rows[old, column], clock[column])
            fresh += 1
        row_of[lane] = moved_to[old]

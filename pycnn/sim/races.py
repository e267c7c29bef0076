"""Shadow memory: for each cell of memory, stamps of the accesses that a new one could race with.

A cell is as wide as the narrowest access so far. It keeps the last plain write, the last atomic
write and two reads: the latest, and the farthest from it that is not yet ordered. A stamp packs
the time, whether the access was atomic, the block, and the thread's or agent's column in a clock.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numba import njit

from pycnn.sim.clocks import CLOCK, GRID_WIDE, PREVIOUS, SERIAL

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

COLUMN_BITS = 12
COLUMN_MASK = (1 << COLUMN_BITS) - 1
ATOMIC = 1 << 36
IDENTITY_MASK = ATOMIC - 1
TIME_SHIFT = 37
IN_FLIGHT = (1 << 26) - 1  # the time of a copy that has not been waited for: after everything
MAX_BLOCKS = ATOMIC >> COLUMN_BITS

WRITE, ATOMIC_WRITE, READ, OTHER_READ = range(4)
_MAX_DEFERRED_LANES = 1 << 22
NO_RACE = (-1, 0)


class ShadowMemory:
    """The cells of one storage. `read` and `write` return the index and rival stamp of a race."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.cells: np.ndarray | None = None
        self.shift = 4
        # Most buffers are only read, so reads are put aside until something is written.
        self.deferred: list[tuple[np.ndarray, np.ndarray, np.ndarray, int, int]] = []
        self.deferred_lanes = 0

    def read(
        self, machine: Machine, offsets: np.ndarray, lanes: np.ndarray, size: int, stamp: int
    ) -> tuple[int, int]:
        if self.cells is None and self.deferred_lanes < _MAX_DEFERRED_LANES:
            self.deferred.append((offsets, lanes, machine.identity, size, stamp))
            self.deferred_lanes += len(lanes)
            return NO_RACE
        cells = self.cells_for(machine, size)
        return _read(cells, self.shift, offsets, lanes, size, stamp, *_ordering(machine))

    def write(
        self,
        machine: Machine,
        offsets: np.ndarray,
        lanes: np.ndarray,
        size: int,
        stamp: int,
        changed: np.ndarray,
    ) -> tuple[int, int]:
        cells = self.cells_for(machine, size)
        return _write(cells, self.shift, offsets, lanes, size, stamp, changed, *_ordering(machine))

    def land(self, offsets: np.ndarray, identities: np.ndarray, size: int, time: int) -> None:
        """Turn copies in flight into plain writes by the threads that waited for them."""
        _land(self.cells, self.shift, offsets, identities, size, time << TIME_SHIFT)

    def stamps(self, machine: Machine, offsets: np.ndarray, size: int) -> np.ndarray:
        """The cells under some accesses."""
        cells = self.cells_for(machine, size)
        covered = (offsets >> self.shift)[:, None] + np.arange(size >> self.shift)
        return cells.take(covered.ravel(), axis=0)

    def cells_for(self, machine: Machine, size: int) -> np.ndarray:
        """The cells, made narrow enough for an access of `size` bytes."""
        if self.cells is None:
            narrowest = min([size, 16, *(entry[3] for entry in self.deferred)])
            self.shift = narrowest.bit_length() - 1
            self.cells = np.zeros(((self.nbytes >> self.shift) + 1, 4), np.int64)
            self._replay_deferred(machine)
        elif size < 1 << self.shift:
            self.cells = self.cells.repeat((1 << self.shift) // size, axis=0)
            self.shift = size.bit_length() - 1
        return self.cells

    def _replay_deferred(self, machine: Machine) -> None:
        for offsets, lanes, identity, size, stamp in self.deferred:
            unordered = np.zeros(len(identity), np.int32), machine.clocks.blank()[None]
            ordering = identity, *unordered, *_ordering(machine)[3:]
            _read(self.cells, self.shift, offsets, lanes, size, stamp, *ordering)
        self.deferred.clear()


def _ordering(machine: Machine) -> tuple[np.ndarray, ...]:
    clocks, releases = machine.clocks, machine.launch.releases
    return machine.identity, clocks.row_of, clocks.rows, releases.latest, releases.log


@njit(cache=True, inline="always")
def _is_known(earlier: int, me: int, rows: np.ndarray, row: int) -> bool:
    """Whether an access is nothing, my own, or ordered before mine within the block."""
    time, who = earlier >> TIME_SHIFT, earlier & IDENTITY_MASK
    if (who ^ me) >> COLUMN_BITS:
        return earlier == 0
    known = rows[np.uint64(row), np.uint64(who & COLUMN_MASK)]
    return known >= time or (who == me and time != IN_FLIGHT)


@njit(cache=True)
def _was_published(
    earlier: int, me: int, observed: int, latest: np.ndarray, log: np.ndarray
) -> bool:
    """Whether an access was released by an atomic operation no later than number `observed`."""
    column = CLOCK + (earlier & COLUMN_MASK)
    block = (earlier & IDENTITY_MASK) >> COLUMN_BITS
    entry = latest[block]
    while entry and column < log.shape[1]:
        reaches_me = log[entry, SERIAL] <= observed and (
            log[entry, GRID_WIDE] != 0 or block == me >> COLUMN_BITS
        )
        if reaches_me and log[entry, column] >= earlier >> TIME_SHIFT:
            return True
        entry = log[entry, PREVIOUS]
    return False


@njit(cache=True, inline="always")
def _signed(stamp: int, me: int) -> int:
    """Complete a stamp with my block and, unless it names an agent, my thread."""
    return stamp | (me & ~COLUMN_MASK if stamp & COLUMN_MASK else me)


@njit(cache=True)
def _read(
    cells: np.ndarray,
    shift: int,
    offsets: np.ndarray,
    lanes: np.ndarray,
    size: int,
    stamp: int,
    identity: np.ndarray,
    row_of: np.ndarray,
    rows: np.ndarray,
    latest: np.ndarray,
    log: np.ndarray,
) -> tuple[int, int]:
    for i in range(len(lanes)):
        lane = np.uint64(lanes[i])  # unsigned indices spare Numba its test for negative ones
        me, row = identity[lane], row_of[lane]
        mine = _signed(stamp, me)
        for part in range(size >> shift):
            cell = np.uint64((offsets[i] >> shift) + part)
            for kind in (WRITE, ATOMIC_WRITE):
                rival = cells[cell, kind]
                if rival == 0 or rival & stamp & ATOMIC or _is_known(rival, me, rows, row):
                    continue
                if not _was_published(rival, me, rows[row, -1], latest, log):
                    return i, rival
            last, other = cells[cell, READ], cells[cell, OTHER_READ]
            distance = (last ^ mine) & IDENTITY_MASK
            if last and distance:
                is_farther = distance >= (other ^ mine) & IDENTITY_MASK
                if is_farther or _is_known(other, me, rows, row):
                    cells[cell, OTHER_READ] = last
            cells[cell, READ] = mine
    return NO_RACE


@njit(cache=True)
def _write(
    cells: np.ndarray,
    shift: int,
    offsets: np.ndarray,
    lanes: np.ndarray,
    size: int,
    stamp: int,
    changed: np.ndarray,
    identity: np.ndarray,
    row_of: np.ndarray,
    rows: np.ndarray,
    latest: np.ndarray,
    log: np.ndarray,
) -> tuple[int, int]:
    for i in range(len(lanes)):
        me, row = identity[lanes[i]], row_of[lanes[i]]
        for part in range(size >> shift):
            cell = np.uint64((offsets[i] >> shift) + part)
            for kind in range(4):
                rival = cells[cell, kind]
                if rival == 0 or rival & stamp & ATOMIC or _is_known(rival, me, rows, row):
                    continue
                if kind == WRITE and not changed[i]:  # either order leaves the same bytes
                    continue
                if not _was_published(rival, me, rows[row, -1], latest, log):
                    return i, rival
            if stamp & ATOMIC:
                cells[cell, ATOMIC_WRITE] = _signed(stamp, me)
            else:
                cells[cell, WRITE] = _signed(stamp, me)
                cells[cell, ATOMIC_WRITE] = cells[cell, READ] = cells[cell, OTHER_READ] = 0
    return NO_RACE


@njit(cache=True)
def _land(
    cells: np.ndarray, shift: int, offsets: np.ndarray, who: np.ndarray, size: int, stamp: int
) -> None:
    for i in range(len(offsets)):
        for part in range(size >> shift):
            cells[(offsets[i] >> shift) + part, WRITE] = stamp | who[i]

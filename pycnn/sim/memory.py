"""Loads and stores in every memory space, with their checks.

Arrays here are compact: element i of `addresses` and column i of `values` belong to `lanes[i]`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim import races, traffic, transfer
from pycnn.sim.allocation import (
    GAP,
    LOCAL_WINDOW,
    PARAM_WINDOW,
    SHARED_WINDOW,
    WINDOW_BITS,
    Allocation,
    Storage,
    window_origin,
)
from pycnn.sim.fault import LaneFault
from pycnn.sim.linker import SHARED_START, Layout
from pycnn.sim.races import ShadowMemory
from pycnn.sim.syntax import Instruction
from pycnn.sim.types import UNSIGNED

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

GENERIC_SHARED = window_origin(SHARED_WINDOW)  # added to a shared address, gives a generic one


@dataclass(eq=False, slots=True)
class Access:
    """What an instruction does to memory in each lane."""

    instruction: Instruction
    verb: str  # "read" or "write"
    space: str | None  # None for a generic address
    width: int  # bytes to a word
    count: int = 1  # words
    offset: int = 0  # added to each address
    is_atomic: bool = False
    uses_banks: bool = True  # False for TMA, wgmma and mbarriers, whose conflicts are not counted
    checked: int = -1  # a bit for each word that must have been written

    @property
    def size(self) -> int:
        return self.width * self.count


@dataclass(eq=False, slots=True)
class Region:
    """A range of addresses. Lane l finds the first at `start + lane_starts[l]` in the storage."""

    space: str
    address: int
    nbytes: int
    storage: Storage
    start: int
    lane_starts: np.ndarray
    shadow: ShadowMemory | None  # None if no two threads can race here


@dataclass(eq=False, slots=True)
class Located:
    """Accesses that passed the checks of bounds and alignment, all in one region."""

    access: Access
    region: Region
    lanes: np.ndarray
    offsets: np.ndarray
    part: np.ndarray | slice  # where they stand among all accesses of the instruction


class Memory:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._regions: dict[int, Region] = {}
        self._same_for_all = np.zeros(machine.size, np.int64)

    @cached_property
    def shared(self) -> Region:
        launch = self.machine.launch
        layout, owners = launch.kernel.linked.shared, self.machine.block
        region = _private_region("shared", SHARED_START, layout, launch.shared_bytes, owners)
        region.shadow = ShadowMemory(region.storage.data.size)
        return region

    def load(self, access: Access, lanes: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        parts = self.locate(access, lanes, addresses)
        if len(parts) == 1:
            return self.read(parts[0])
        values = np.empty((access.count, len(lanes)), UNSIGNED[access.width])
        for located in parts:
            values[:, located.part] = self.read(located)
        return values

    def store(
        self, access: Access, lanes: np.ndarray, addresses: np.ndarray, values: np.ndarray
    ) -> None:
        for located in self.locate(access, lanes, addresses):
            self.write(located, values[:, located.part])

    def locate(self, access: Access, lanes: np.ndarray, addresses: np.ndarray) -> list[Located]:
        if access.space == "shared":
            return [self._locate(access, self.shared, 0, lanes, addresses, slice(None))]
        return list(self._locate_by_window(access, lanes, addresses))

    def read(self, located: Located, agent: int = 0) -> np.ndarray:
        access, region, lanes = located.access, located.region, located.lanes
        if region.shadow:
            stamp = self._stamp(access, agent)
            race = region.shadow.read(self.machine, located.offsets, lanes, access.size, stamp)
            if race[0] >= 0:
                raise self._race(located, *race)
        return self.peek(located)

    def peek(self, located: Located) -> np.ndarray:
        """Read without regard to races."""
        access, storage = located.access, located.region.storage
        values = np.empty((access.count, len(located.lanes)), UNSIGNED[access.width])
        bad = transfer.gather(*storage.words(access.width), located.offsets, access.checked, values)
        if bad >= 0:
            states = storage.states[located.offsets[bad] :][: access.size]
            raise self._bad_bytes(
                located, bad, "out-of-bounds" if GAP in states else "uninitialised"
            )
        return values

    def write(
        self, located: Located, values: np.ndarray, agent: int = 0, in_flight: bool = False
    ) -> None:
        access, region, lanes = located.access, located.region, located.lanes
        if not region.storage.writable:
            raise LaneFault(lanes[0], f"write to read-only {region.space} memory")
        changed = np.empty(len(lanes), bool)
        data, states = region.storage.words(access.width)
        bad = transfer.scatter(data, states, located.offsets, np.ascontiguousarray(values), changed)
        if bad >= 0:
            raise self._bad_bytes(located, bad, "out-of-bounds")
        if region.shadow:
            stamp = self._stamp(access, agent)
            if in_flight:
                stamp |= races.IN_FLIGHT << races.TIME_SHIFT
            if access.is_atomic or agent:
                changed[:] = True
            offsets = located.offsets
            race = region.shadow.write(self.machine, offsets, lanes, access.size, stamp, changed)
            if race[0] >= 0:
                raise self._race(located, *race)

    def describe_stamp(self, stamp: int) -> str:
        launch, time = self.machine.launch, stamp >> races.TIME_SHIFT
        block, column = divmod(stamp & races.IDENTITY_MASK, 1 << races.COLUMN_BITS)
        if time == races.IN_FLIGHT:
            return f"a cp.async of {launch.describe_thread(block, column)} that is still in flight"
        access = launch.history[time - 1]
        if column >= launch.width:
            return f"the asynchronous {access.verb}, perhaps in flight, by {access.instruction}"
        thread = launch.describe_thread(block, column)
        return f"the {access.verb} in {thread} by {access.instruction}"

    def _stamp(self, access: Access, agent: int) -> int:
        history = self.machine.launch.history
        history.append(access)
        if len(history) >= races.IN_FLIGHT:
            raise LaneFault(
                0, "the launch has more memory instructions than the simulator can count"
            )
        return len(history) << races.TIME_SHIFT | access.is_atomic * races.ATOMIC | agent

    def _locate_by_window(
        self, access: Access, lanes: np.ndarray, addresses: np.ndarray
    ) -> Iterator[Located]:
        for window, part in _split_by_window(addresses):
            region = self._regions.get(window) or self._open(window)
            if not region or region.space != _REGION_SPACES.get(access.space, region.space):
                address = int(addresses[part][0]) + access.offset
                where = f"{address:#x}, where no {access.space or 'device'} memory is allocated"
                raise LaneFault(lanes[part][0], f"out-of-bounds {access.verb} at {where}")
            base = GENERIC_SHARED if window == SHARED_WINDOW else 0
            yield self._locate(access, region, base, lanes[part], addresses[part], part)

    def _locate(
        self,
        access: Access,
        region: Region,
        base: int,
        lanes: np.ndarray,
        addresses: np.ndarray,
        part: np.ndarray | slice,
    ) -> Located:
        offsets, size = np.empty(len(lanes), np.int64), access.size
        shift = access.offset - base - region.address
        bad = transfer.locate(
            addresses, shift, region.nbytes, size, region.start, region.lane_starts, lanes, offsets
        )
        if bad >= 0:
            offset = int(addresses[bad]) + shift
            kind = "misaligned" if 0 <= offset <= region.nbytes - size else "out-of-bounds"
            raise LaneFault(lanes[bad], f"{kind} {_describe(access, region, offset)}")
        if (totals := self.machine.launch.traffic) is not None:
            traffic.count(totals, access, region.space, lanes, offsets)
        return Located(access, region, lanes, offsets, part)

    def _open(self, window: int) -> Region | None:
        launch, address = self.machine.launch, window_origin(window)
        if window == SHARED_WINDOW:
            region = self.shared
        elif window == LOCAL_WINDOW:
            owners = np.arange(self.machine.size)
            region = _private_region("local", address, launch.kernel.linked.local, 0, owners)
        elif window == PARAM_WINDOW:
            nbytes = launch.parameters.data.size
            region = Region(
                "param", address, nbytes, launch.parameters, 0, self._same_for_all, None
            )
        elif found := Allocation.at(address):
            storage = found.storage
            shadow = launch.shadows.setdefault(storage, ShadowMemory(storage.data.size))
            extent = found.address, found.nbytes, storage, found.start
            region = Region(
                "global", *extent, self._same_for_all, shadow if storage.writable else None
            )
        else:
            return None
        self._regions[window] = region
        return region

    def _bad_bytes(self, located: Located, index: int, kind: str) -> LaneFault:
        return LaneFault(located.lanes[index], f"{kind} {_describe_located(located, index)}")

    def _race(self, located: Located, index: int, rival: int) -> LaneFault:
        mine, theirs = _describe_located(located, index), self.describe_stamp(rival)
        return LaneFault(located.lanes[index], f"race: nothing orders the {mine}\n  after {theirs}")


# Constant tables are read-only allocations.
_REGION_SPACES: dict[str | None, str] = {
    "global": "global",
    "const": "global",
    "local": "local",
    "param": "param",
}


def _split_by_window(addresses: np.ndarray) -> list[tuple[int, np.ndarray | slice]]:
    if transfer.share_high_bits(addresses, WINDOW_BITS):
        return [(int(addresses[0]) >> WINDOW_BITS, slice(None))]
    windows = addresses >> WINDOW_BITS
    return [(window, np.flatnonzero(windows == window)) for window in np.unique(windows).tolist()]


def _private_region(
    space: str, address: int, layout: Layout, extra_bytes: int, owners: np.ndarray
) -> Region:
    """Memory of which each owner, a block or a lane, has its own copy."""
    states, copies = layout.initial_states(extra_bytes), int(owners[-1]) + 1
    storage = Storage.unwritten(states.size * copies)
    storage.states.reshape(copies, states.size)[:] = states
    nbytes = layout.nbytes + extra_bytes
    return Region(space, address, nbytes, storage, 0, owners * states.size, None)


def _describe(access: Access, region: Region, offset: int) -> str:
    memory = f"{region.nbytes} bytes of {region.space} memory"
    return f"{access.verb} of {access.size} bytes at offset {offset} in {memory}"


def _describe_located(located: Located, index: int) -> str:
    region = located.region
    start = region.start + region.lane_starts[located.lanes[index]]
    return _describe(located.access, region, located.offsets[index] - start)

"""The state of a launch, and of the batch of its blocks that is running in lockstep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pycnn.sim.allocation import POISON, Storage
from pycnn.sim.clocks import Clocks, Releases
from pycnn.sim.decoder import DecodedOp
from pycnn.sim.lanes import Lanes
from pycnn.sim.memory import Access, Memory
from pycnn.sim.races import COLUMN_BITS, ShadowMemory
from pycnn.sim.special import SPECIAL_REGISTERS
from pycnn.sim.syntax import Instruction
from pycnn.sim.types import UNSIGNED, WARP, round_up

if TYPE_CHECKING:
    from pycnn.sim.kernel import DecodedKernel

Unit = TypeVar("Unit")


@dataclass(eq=False)
class Launch:
    """What all blocks of a launch share."""

    kernel: DecodedKernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    parameters: Storage
    strict: bool
    traffic: dict[Instruction, np.ndarray] | None  # None unless it is being counted
    executions: Counter[int] = field(default_factory=Counter)  # warps through each basic block
    history: list[Access] = field(default_factory=list)  # its length is the time
    shadows: dict[Storage, ShadowMemory] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.threads = self.block[0] * self.block[1] * self.block[2]
        self.block_count = self.grid[0] * self.grid[1] * self.grid[2]
        self.width = round_up(self.threads, WARP)  # lanes to a block
        self.releases = Releases(self.block_count, self.width)

    def describe_thread(self, block: int, thread: int) -> str:
        def position(linear: int, extents: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(int(x) for x in np.unravel_index(linear, extents, order="F"))

        return f"thread {position(thread, self.block)} of block {position(block, self.grid)}"


class Machine:
    """Some consecutive blocks. A register is an array with an element for each lane of each.

    Register arrays are never changed in place, so slots may share one. Each keeps the dtype with
    which it was written.
    """

    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch: Launch = launch
        self.blocks, self.width = blocks, launch.width
        self.size = blocks * self.width
        self.grid_blocks = np.arange(first_block, first_block + blocks)
        self.block = np.arange(blocks).repeat(self.width)
        self.thread: np.ndarray = np.arange(self.size) - self.block * self.width
        self.identity = (self.block + first_block) << COLUMN_BITS | self.thread
        self.launched = Lanes(self.thread < launch.threads)
        self.live = self.active = self.launched
        self.is_spinning = False
        self.clocks = Clocks(self)
        self.memory = Memory(self)
        self.units: dict[object, Any] = {}
        self.registers: list[Any] = self._initial_registers()

    def close(self) -> None:
        """Free the batch's memory now: its parts refer back to it, so it would wait for the GC."""
        vars(self).clear()

    @cached_property
    def lane_in_warp(self) -> np.ndarray:
        return self.thread & (WARP - 1)

    def unit(self, kind: Callable[[Machine], Unit]) -> Unit:
        """The state kept for one family of instructions, made on first use.

        A unit has a method `on_exit(lanes)`, which may object to lanes that leave the kernel.
        """
        if kind not in self.units:
            self.units[kind] = kind(self)
        return self.units[kind]

    def read(self, slot: int, dtype: np.dtype) -> np.ndarray:
        value = self.registers[slot]
        return value if value.dtype is dtype else value.view(dtype)

    def read_all(self, slots: list[int], dtype: np.dtype) -> np.ndarray:
        """The registers as the rows of a new array."""
        return np.array([self.read(slot, dtype) for slot in slots])

    def write_all(self, slots: list[int], rows: Iterable[np.ndarray]) -> None:
        for slot, row in zip(slots, rows, strict=True):
            self.registers[slot] = row

    def passing_guard(self, op: DecodedOp, lanes: Lanes) -> Lanes:
        if op.guard is None:
            return lanes
        predicate = self.registers[op.guard]
        return lanes.where(~predicate if op.guard_negated else predicate)

    def restore_others(self, writers: Lanes, before: list[tuple[int, np.ndarray | None]]) -> None:
        """Instructions write whole registers; give lanes that did not run their values back."""
        for slot, old in before:
            new = self.registers[slot]
            if old is not None and new is not old:
                self.registers[slot] = np.where(writers.mask, new, old.view(new.dtype))

    def describe_lane(self, lane: int) -> str:
        block = self.grid_blocks[self.block[lane]]
        return self.launch.describe_thread(block, self.thread[lane])

    def undefined(self, dtype: np.dtype) -> np.ndarray:
        """A register that holds no value yet."""
        pattern = 1 if dtype.kind == "b" else POISON
        return np.full(self.size * dtype.itemsize, pattern, np.uint8).view(dtype)

    def _initial_registers(self) -> list[np.ndarray | None]:
        kernel = self.launch.kernel
        dtypes = kernel.slots.dtypes
        registers: list[np.ndarray | None] = [None] * len(dtypes)
        values = {
            slot: SPECIAL_REGISTERS[name](self) for slot, name in kernel.slots.specials.items()
        }
        for slot, bits in (kernel.slots.constants | values).items():
            register = np.empty(self.size, UNSIGNED[dtypes[slot].itemsize])
            register[:] = bits
            registers[slot] = register.view(dtypes[slot])
        for slot in kernel.undefined:
            registers[slot] = self.undefined(dtypes[slot])
        return registers

"""Device memory, and the fake addresses that lead to it."""

from __future__ import annotations

import itertools
import weakref

import numpy as np

from pycnn.sim.fault import Fault
from pycnn.sim.types import UNSIGNED, round_up

POISON = 0xFF  # a NaN in every floating-point type
WRITTEN, GAP = 0x01, 0x80  # states of a byte; a gap separates two variables and belongs to neither

# Each allocation lies in the middle of a window of its own, so that no overrun reaches another.
WINDOW_BITS = 36
SHARED_WINDOW, LOCAL_WINDOW, PARAM_WINDOW = 1, 2, 3
_windows = itertools.count(16)
_live: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()


def window_origin(window: int) -> int:
    return (window << WINDOW_BITS) + (1 << (WINDOW_BITS - 1))


class Storage:
    """Bytes, and the state of each."""

    def __init__(self, data: np.ndarray, states: np.ndarray, writable: bool = True) -> None:
        self.data, self.states, self.writable = data, states, writable
        self._words: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def unwritten(cls, nbytes: int) -> Storage:
        padded = round_up(nbytes, 16)
        return cls(np.full(padded, POISON, np.uint8), np.zeros(padded, np.uint8))

    @classmethod
    def over(cls, data: np.ndarray, writable: bool = True) -> Storage:
        """Wrap bytes that are all initialised."""
        return cls(data, np.full(data.size, WRITTEN, np.uint8), writable)

    def words(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The data and the states as unsigned integers of `width` bytes."""
        if width not in self._words:
            whole, dtype = self.data.size // width * width, UNSIGNED[width]
            self._words[width] = self.data[:whole].view(dtype), self.states[:whole].view(dtype)
        return self._words[width]


class Allocation:
    """Device memory that outlives a launch and remembers which of its bytes were written.

    `allocation[start:stop]` is a view with its own bounds. Its address is unrelated to its
    parent's, except in alignment, and stays valid while the parent or the view is alive.
    """

    def __init__(self, nbytes: int) -> None:
        if nbytes < 0:
            raise ValueError(f"Allocation: the size must not be negative, got {nbytes}.")
        self._place(Storage.unwritten(int(nbytes)), 0, int(nbytes))

    @classmethod
    def within(cls, storage: Storage, start: int, nbytes: int) -> Allocation:
        allocation = cls.__new__(cls)
        allocation._place(storage, start, nbytes)
        return allocation

    @staticmethod
    def at(address: int) -> Allocation | None:
        """The live allocation in whose window `address` lies, inside its bounds or not."""
        return _live.get(address >> WINDOW_BITS)

    @staticmethod
    def spanning(address: int, nbytes: int) -> Allocation:
        """A view of the bytes at a raw device address."""
        found = Allocation.at(address)
        if not found or not 0 <= address - found.address <= found.nbytes - nbytes:
            raise Fault(f"The {nbytes} bytes at {address:#x} are not all within a live allocation.")
        return found[address - found.address : address - found.address + nbytes]

    def _place(self, storage: Storage, start: int, nbytes: int) -> None:
        window = next(_windows)
        self.storage, self.start, self.nbytes = storage, start, nbytes
        self.address = window_origin(window) + start
        self._span = slice(start, start + nbytes)
        self._views: dict[tuple[int, int], Allocation] = {}
        _live[window] = self

    def __getitem__(self, span: slice) -> Allocation:
        start = 0 if span.start is None else int(span.start)
        stop = self.nbytes if span.stop is None else int(span.stop)
        if span.step is not None or not 0 <= start <= stop <= self.nbytes:
            raise IndexError(f"Allocation: {span} is not a range within its {self.nbytes} bytes.")
        if (start, stop) not in self._views:
            view = Allocation.within(self.storage, self.start + start, stop - start)
            self._views[start, stop] = view
        return self._views[start, stop]

    def write(self, array: np.ndarray) -> None:
        """Copy the array's elements, in C order, to the start of this memory."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if data.size > self.nbytes:
            raise ValueError(f"Allocation: {data.size} bytes do not fit in {self.nbytes}.")
        self.storage.data[self._span][: data.size] = data
        self.storage.states[self._span][: data.size] = WRITTEN

    def read(self) -> np.ndarray:
        """A copy of the bytes. Those never written hold 0xFF."""
        return self.storage.data[self._span].copy()

    def __repr__(self) -> str:
        return f"Allocation({self.nbytes} bytes at {self.address:#x})"

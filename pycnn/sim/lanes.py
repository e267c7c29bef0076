"""Sets of lanes. A lane is one thread's position in the register arrays of a batch of blocks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pycnn.sim.types import WARP


class Lanes:
    """An immutable set of lanes, which caches the forms that instructions ask for."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.is_all = self.count == mask.size

    def __bool__(self) -> bool:
        return self.count > 0

    def __or__(self, other: Lanes | None) -> Lanes:
        return Lanes(self.mask | other.mask) if other else self

    def where(self, condition: np.ndarray) -> Lanes:
        subset = Lanes(self.mask & condition)
        return self if subset.count == self.count else subset

    def without(self, subset: Lanes) -> Lanes:
        return Lanes(self.mask & ~subset.mask) if subset else self

    @cached_property
    def index(self) -> np.ndarray:
        return self.mask.nonzero()[0]

    @cached_property
    def warp_bits(self) -> np.ndarray:
        """For each warp, a bit for each of its lanes in the set."""
        return ballot(self.mask)

    @cached_property
    def warp_count(self) -> int:
        return int(np.count_nonzero(self.warp_bits))

    def take(self, register: np.ndarray) -> np.ndarray:
        """The values of these lanes alone, from the last axis."""
        return register if self.is_all else register.take(self.index, axis=-1)

    def to_all_lanes(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `take` for rows of values; the other lanes get zeros."""
        if self.is_all:
            return values
        registers = np.zeros((len(values), self.mask.size), values.dtype)
        for register, row in zip(registers, values, strict=True):
            register[self.index] = row
        return registers

    def grouped(self, keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each value that the per-lane `keys` take in the set, with the lanes that have it."""
        own = self.take(keys)
        for key in np.unique(own).tolist():
            yield key, self.index[own == key]


def ballot(mask: np.ndarray) -> np.ndarray:
    """Pack per-lane booleans into one 32-bit word for each warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32)


def per_lane(per_warp: np.ndarray) -> np.ndarray:
    return per_warp.repeat(WARP)

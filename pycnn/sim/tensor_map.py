"""Tensor maps, which tell TMA how to cut boxes out of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
from numpy.typing import DTypeLike

MAX_RANK = 5
SWIZZLES = (0, 32, 64, 128)
_MAX_BOX_BYTES = 227 * 1024
_SIGNATURE = int.from_bytes(b"sim.tmap")

# The driver's encoding is opaque, so the simulator has its own of the same size.
_ENCODING = np.dtype(
    {
        "names": ["signature", "address", "header", "extents", "strides", "box", "steps"],
        "formats": ["u8", "u8", "3u2", "5u8", "5u8", "5u2", "5u1"],
        "itemsize": 128,
    }
)


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, without interleaving and with zeros as the fill.

    Dimensions go innermost first. `strides` are in bytes and leave out the innermost dimension.
    `swizzle` is the pattern's width in bytes, or 0. Arguments outside the limits that cuda.h
    and libcu++ state raise ValueError.
    """

    address: int
    dtype: DTypeLike
    extents: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    element_strides: Sequence[int] | None = None
    swizzle: int = 0

    def __post_init__(self) -> None:
        rank, steps = len(self.extents), self.steps
        self._demand(1 <= rank <= MAX_RANK, f"the rank must be 1 to {MAX_RANK}")
        lengths = len(self.strides) + 1, len(self.box), len(steps)
        self._demand(lengths == (rank,) * 3, "each dimension needs a box size, the outer a stride")
        self._demand(self.itemsize in (1, 2, 4, 8), "elements must have 1, 2, 4 or 8 bytes")
        self._demand(self.address % 16 == 0, "the address must be a multiple of 16")
        self._demand(all(1 <= n <= 2**32 for n in self.extents), "extents must be 1 to 2^32")
        are_strides_valid = all(0 <= n < 2**40 and n % 16 == 0 for n in self.strides)
        self._demand(are_strides_valid, "strides must be multiples of 16 below 2^40")
        self._demand(all(1 <= n <= 256 for n in self.box), "box sizes must be 1 to 256")
        box_bytes = prod(self.box) * self.itemsize
        self._demand(box_bytes <= _MAX_BOX_BYTES, "a box must fit in shared memory")
        self._demand(self.row_bytes % 16 == 0, "a box's row must be a multiple of 16 bytes")
        self._demand(all(1 <= n <= 8 for n in steps), "element strides must be 1 to 8")
        self._demand(self.swizzle in SWIZZLES, f"the swizzle must be one of {SWIZZLES}")
        fits = not self.swizzle or self.row_bytes <= self.swizzle
        self._demand(fits, "a box's row must not be wider than the swizzle")

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def steps(self) -> Sequence[int]:
        return [1] * len(self.extents) if self.element_strides is None else self.element_strides

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.itemsize

    def encode(self) -> np.void:
        """The 128 bytes to pass to a kernel."""
        lists = self.extents, self.strides, self.box, self.steps
        padded = ([*values, *[0] * (MAX_RANK - len(values))] for values in lists)
        header = self.itemsize, len(self.extents), self.swizzle
        record = np.zeros((), _ENCODING)
        record[()] = (_SIGNATURE, self.address, header, *padded)
        return np.void(record.tobytes())

    def cut(self, corner: Sequence[int], unit: int) -> tuple[np.ndarray, np.ndarray]:
        """For each `unit` bytes of the box at `corner`: its address, and whether it is inside."""
        along = corner[0] * self.itemsize + np.arange(0, self.row_bytes, unit)
        addresses = self.address + along
        inside = (along >= 0) & (along < self.extents[0] * self.itemsize)
        for axis, stride in enumerate(self.strides, start=1):
            index = corner[axis] + np.arange(0, self.box[axis], self.steps[axis])[:, None]
            addresses = (index * stride + addresses).ravel()
            inside = ((index >= 0) & (index < self.extents[axis]) & inside).ravel()
        return addresses, inside

    def _demand(self, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{self}: {rule}.")


@lru_cache(maxsize=64)
def decode(raw: bytes) -> TensorMap | None:
    record = np.frombuffer(raw, _ENCODING)[0]
    if record["signature"] != _SIGNATURE:
        return None
    itemsize, rank, swizzle = record["header"].tolist()
    extents, strides, box, steps = (
        record[name][:rank].tolist() for name in ("extents", "strides", "box", "steps")
    )
    address = int(record["address"])
    return TensorMap(address, f"u{itemsize}", extents, strides[:-1], box, steps, swizzle)

"""How threads share the lines of an (outer, length, inner) array; see kernels/cuda/lines.cuh."""

from math import isqrt
from typing import Any, NamedTuple, Self

from pycnn.backends.cuda.arch import KIB, MAX_THREADS, Arch
from pycnn.backends.cuda.launch import TICKETS, Launch, Plan
from pycnn.backends.cuda.ops.base import BLOCK, PACK_BYTES, in_turn, launch, pack_width
from pycnn.backends.plan import Pointer, ceil_div, power_of_two
from pycnn.dtypes import DType, uint8
from pycnn.problems import Operand

BATCH = 4  # the loads that a thread has in flight at once
_CACHE_LINE = 128
# Enough to fill the memory pipeline from one input. More would only add partial results.
_BLOCKS_PER_SM = 4
# The most that reductions across warps take, beside the held packs.
_STATIC_SHARED = 8 * KIB


class Lines(NamedTuple):
    """Extents are in packs of `width` elements, which lie along a row but across other lines."""

    count: int  # type: ignore[assignment]
    length: int
    inner: int
    group_size: int
    width: int
    row: bool
    threads: int = BLOCK

    @classmethod
    def of(cls, outer: int, length: int, inner: int, dtype: DType, row: bool) -> Self:
        """Groups that give each thread about one batch of loads, as far as a block allows."""
        width = pack_width(dtype, length if row else inner)
        length, inner = (length // width, 1) if row else (length, inner // width)
        # Adjacent threads take adjacent lines, enough of them to use all of a cache line.
        side_by_side = min(power_of_two(inner), 32, _CACHE_LINE // (width * dtype.itemsize))
        group_size = min(power_of_two(ceil_div(length, BATCH)), BLOCK // side_by_side)
        if row:  # a warp's load should cover whole sectors
            group_size = max(
                group_size, min(power_of_two(length), 2 * PACK_BYTES // (width * dtype.itemsize))
            )
        return cls(outer * inner, length, inner, group_size, width, row)

    @property
    def blocks(self) -> int:
        return ceil_div(self.count, self.threads // self.group_size)

    @property
    def argument(self) -> tuple[int, ...]:
        return self[:4]

    def reduction(
        self,
        kernel: str,
        constants: tuple[Any, ...],
        args: tuple[Any, ...],
        state_bytes: int,
        arch: Arch,
        inputs: int = 1,
        definitions: str = "",
    ) -> Plan:
        """A kernel that ends in `gather`, with its lines split until the GPU is full."""
        wanted = _BLOCKS_PER_SM // inputs * arch.sms // max(1, self.blocks)
        # Past the square root, joining the splits takes the last block longer than they save.
        splits = max(
            1, min(wanted, self.length // (2 * BATCH * self.group_size), isqrt(self.length))
        )
        shape = self.blocks, ceil_div(splits, self.group_size), state_bytes, BLOCK
        partials = Operand("partials", shape, uint8, "update")
        joining = (Pointer(partials.name), TICKETS) if splits > 1 else (None, None)
        args, grid = (self.argument, *args, *joining), (self.blocks, splits)
        only = launch(kernel, constants, args, grid, definitions=definitions)
        return in_turn(only, scratch=(partials,) if splits > 1 else ())

    def held_bytes(self, pack_bytes: int) -> int:
        return ceil_div(self.length, self.group_size) * self.threads * pack_bytes

    def widened(self) -> Self:
        """With larger blocks for long rows, as fewer of those fit in an SM."""
        if not self.row or self.group_size < BLOCK:
            return self
        group_size = min(MAX_THREADS, max(BLOCK, power_of_two(ceil_div(self.length, 2 * BATCH))))
        return self._replace(group_size=group_size, threads=group_size)

    def in_one_block(self) -> Self:
        """If they fit: joining the sums of several blocks would take longer than all the rest."""
        threads = power_of_two(self.count * self.group_size)
        return self._replace(threads=threads) if self.threads < threads <= MAX_THREADS else self

    def passes(
        self,
        kernel: str,
        constants: tuple[Any, ...],
        args: tuple[Any, ...],
        element_bytes: int,
        arch: Arch,
    ) -> Launch:
        """A kernel of several passes, whose last constants are kHeld and the index type."""
        shared = self.held_bytes(self.width * element_bytes)
        held = shared + _STATIC_SHARED <= arch.shared_per_block
        index = arch.index_type(self.count * self.length * self.width, self.count)
        constants, args = (*constants, held, index), (self.argument, *args)
        return launch(kernel, constants, args, (self.blocks,), self.threads, shared * held)

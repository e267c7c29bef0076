"""Keeps a GPU's freed memory for reuse, as asking the driver is slow and waits for the GPU."""

from bisect import bisect_left
from typing import Any

from pycnn.backends.cuda.arch import KIB, MIB
from pycnn.backends.cuda.streams import using

# CuPy splits the smallest free block that fits, and the driver gets a block back only whole. Sizes
# on different sides of these bounds never share a block, so a small tensor cannot pin a large one.
_SIZE_CLASSES = 32 * KIB, MIB, 32 * MIB


class Pool:
    """The GPU must be current in every call.

    It is apart from CuPy's default pool, which could hand a block that we still use to work outside
    our order.
    """

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._pools = [cuda.MemoryPool() for _ in range(len(_SIZE_CLASSES) + 1)]

    def malloc(self, nbytes: int) -> Any:
        malloc = self._pools[bisect_left(_SIZE_CLASSES, nbytes)].malloc
        if not self._cuda.get_current_stream().ptr:
            return malloc(nbytes)
        # CuPy keeps a free list for each stream. Our work has one order, so one list serves all.
        with using(self._cuda, self._cuda.Stream.null):
            return malloc(nbytes)

    def release(self) -> None:
        """Gives the unused blocks back to the driver."""
        for pool in self._pools:
            pool.free_all_blocks()

    def used_bytes(self) -> int:
        return sum(pool.used_bytes() for pool in self._pools)

    def total_bytes(self) -> int:
        return sum(pool.total_bytes() for pool in self._pools)

"""Split-K reduction trees; mirrors kernels/cuda/conv/reduction_tree.cuh."""

from typing import Any, NamedTuple

from pycnn.backends.cuda.launch import TICKETS
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.dtypes import uint8
from pycnn.problems import Operand

MAX_FAN_IN = 16
# In place of a fan-in: each split of wgrad stores a copy of dw, and another kernel adds them up.
TWO_PASS = 0


class ReductionTrees(NamedTuple):
    """`trees` results, each merged from `leaves` partial ones of `leaf_bytes`."""

    trees: int = 0
    leaves: int = 1
    leaf_bytes: int = 0
    fan_in: int = 1

    @classmethod
    def shallow(cls, trees: int, leaves: int, leaf_bytes: int) -> "ReductionTrees":
        """With as few levels as can be, which suits small results."""
        return cls(trees, leaves, leaf_bytes, MAX_FAN_IN if leaves > 1 else 1)

    @property
    def levels(self) -> list[int]:
        """The number of nodes at each height above the leaves."""
        counts = [self.leaves]
        while self.fan_in != TWO_PASS and counts[-1] > 1:
            counts.append(ceil_div(counts[-1], self.fan_in))
        return counts[1:]

    @property
    def tickets(self) -> int:
        return self.trees * sum(self.levels)

    @property
    def nbytes(self) -> int:
        slots = self.leaves + sum(self.levels) if self.leaves > 1 else 0
        return self.trees * slots * self.leaf_bytes

    def scratch(self, name: str) -> tuple[Operand, ...]:
        return (Operand(name, (self.nbytes,), uint8),) if self.levels else ()

    def argument(self, name: str, first_ticket: int = 0) -> tuple[Any, ...]:
        if not self.levels:
            return None, None, 1, 0
        return Pointer(name), TICKETS._replace(offset=first_ticket), self.leaves, sum(self.levels)

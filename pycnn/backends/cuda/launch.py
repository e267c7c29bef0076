"""A CUDA launch as data: which kernel, specialised how, on what grid."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pycnn import dtypes
from pycnn.backends import plan
from pycnn.problems import Operand

C_TYPES = {
    dtypes.bool_: "bool",
    dtypes.uint8: "unsigned char",
    dtypes.int8: "signed char",
    dtypes.int16: "short",
    dtypes.int32: "int",
    dtypes.int64: "long long",
    dtypes.float16: "half",
    dtypes.bfloat16: "bfloat16",
    dtypes.float32: "float",
    dtypes.float64: "double",
}

# Counters for `last_block_done`, which any launch may point to. They are zero between kernels.
TICKET_COUNTERS = Operand("tickets", (16384,), dtypes.int32, "update")
TICKETS = plan.Pointer(TICKET_COUNTERS.name)


def cpp(constant: Any) -> str:
    """A template argument as C++. A string is C++ already; a NamedTuple is the struct so named."""
    if isinstance(constant, np.dtype):
        return C_TYPES[constant]
    if isinstance(constant, bool):
        return str(constant).lower()
    if hasattr(constant, "_fields"):
        fields = ", ".join(f".{name} = {cpp(value)}" for name, value in constant._asdict().items())
        return f"{type(constant).__name__}{{{fields}}}"
    if isinstance(constant, tuple):
        return f"{{{', '.join(map(cpp, constant))}}}"
    return str(constant)


class Kernel(NamedTuple):
    """One unit of compilation."""

    source: str  # a file under kernels/cuda
    instance: str  # a C++ expression, such as "max_pool<float, 4>"
    definitions: str = ""  # generated C++ that follows the source
    releases_early: bool = False


@dataclass(frozen=True)
class Launch(plan.Launch):
    """`kernel<constants><<<grid, block, shared>>>(args)`. An empty grid launches nothing.

    Arguments are converted to the types that the kernel declares: a Pointer or None for a pointer,
    a number for a scalar, and for a struct a tuple with one item for each member.
    """

    source: str
    constants: tuple[Any, ...]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int = 0  # bytes of dynamic shared memory
    overlap: bool = False  # may start early, as it opens with `wait_for_earlier_kernels()`
    min_registers: int = 0  # a thread; with fewer, its `setmaxnreg` would wait for ever
    mma_terms: int = 0  # the longest sum that a tensor core accumulates, truncating as it goes
    definitions: str = ""  # of the functions that kernels/cuda/expression.cuh declares
    releases_early: bool = False  # the next kernel may start, and wait, as soon as this one runs

    @property
    def unit(self) -> Kernel:
        constants = f"<{', '.join(map(cpp, self.constants))}>" if self.constants else ""
        return Kernel(self.source, self.kernel + constants, self.definitions, self.releases_early)


Plan = plan.Plan[Launch]

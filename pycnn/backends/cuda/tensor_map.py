"""The argument from which Hopper's tensor memory accelerator (TMA) learns a tensor's layout."""

from math import prod
from typing import NamedTuple

from pycnn.backends.plan import Pointer
from pycnn.dtypes import DType
from pycnn.problems import Operand

TENSOR_MAP_BYTES = 128
# In the order of the driver's CUtensorMapSwizzle.
SWIZZLES = (0, 32, 64, 128)
# With what its steps pass over. cuda.h gives no limit, but libcu++ holds a box to shared memory.
MAX_BOX_BYTES = 227 * 1024


class TensorMap(NamedTuple):
    """For a `const __grid_constant__` parameter. Dimensions go innermost first; outside is zero."""

    pointer: Pointer
    dtype: DType
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of every dimension but the first
    box: tuple[int, ...]
    steps: tuple[int, ...]  # a copy takes every so many elements of the box
    swizzle: int = 0  # its span in bytes

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        outer = zip(self.dims[1:], self.strides, strict=False)
        return self.dims[0] * self.dtype.itemsize + sum((dim - 1) * stride for dim, stride in outer)

    def broken_rules(self, buffer: Operand) -> list[str]:
        """Of those that cuda.h gives for cuTensorMapEncodeTiled, and of the buffer's bounds."""
        rank, size = len(self.dims), self.dtype.itemsize
        if not (rank <= 5 and rank == len(self.box) == len(self.steps) == len(self.strides) + 1):
            return ["have 1 to 5 dimensions, each with a box, a step and, but the first, a stride"]
        start, row = self.pointer.offset * size, self.box[0] * size
        rules = {
            "have its buffer's type": self.dtype == buffer.dtype,
            "start at a multiple of 16 bytes": start % 16 == 0,
            "lie within its buffer": start + self.span <= buffer.nbytes,
            "have dimensions from 1 to 2^32": all(1 <= dim <= 2**32 for dim in self.dims),
            "have strides that are multiples of 16 below 2^40": all(
                0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides
            ),
            "have a box of 1 to 256 each way": all(1 <= extent <= 256 for extent in self.box),
            f"have a box of at most {MAX_BOX_BYTES} bytes": prod(self.box) * size <= MAX_BOX_BYTES,
            "have steps from 1 to 8": all(1 <= step <= 8 for step in self.steps),
            "have box rows of a multiple of 16 bytes": row % 16 == 0,
            f"have a swizzle among {SWIZZLES}": self.swizzle in SWIZZLES,
            "have box rows within the swizzle's span": row <= (self.swizzle or row),
        }
        return [rule for rule, holds in rules.items() if not holds]

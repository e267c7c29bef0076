"""Packs a launch's arguments into the kernel's parameter space."""

from collections.abc import Sequence

import numpy as np

from pycnn.sim.allocation import Allocation, Storage
from pycnn.sim.linker import Linked

Argument = np.ndarray | np.generic | Allocation | None


class Arguments:
    """The parameter bytes. While this lives, so do the device addresses of array arguments."""

    def __init__(self, linked: Linked, args: Sequence[Argument]) -> None:
        name, layout = linked.kernel.name, linked.parameters
        if len(args) != len(layout.offsets):
            raise ValueError(
                f"launch: {name} takes {len(layout.offsets)} arguments, got {len(args)}."
            )
        self._buffers: dict[tuple[int, int], Allocation] = {}
        packed = bytearray(layout.nbytes)
        for position, (parameter, offset) in enumerate(layout.offsets.items()):
            what = f"launch: argument {position} of {name}"
            value = self._encode(args[position], what)
            if len(value) != parameter.nbytes:
                raise ValueError(
                    f"{what} has {len(value)} bytes, but must have {parameter.nbytes}."
                )
            packed[offset : offset + len(value)] = value
        self.storage = Storage.over(np.frombuffer(packed, np.uint8), writable=False)

    def _encode(self, argument: Argument, what: str) -> bytes:
        if isinstance(argument, np.generic):
            return argument.tobytes()
        if isinstance(argument, np.ndarray):
            if not argument.flags.c_contiguous:
                raise ValueError(f"{what} is not C-contiguous: its strides are {argument.strides}.")
            argument = self._buffer(argument)
        if argument is None or isinstance(argument, Allocation):
            return np.uint64(argument.address if argument else 0).tobytes()
        raise TypeError(
            f"{what} is a {type(argument).__name__}, which has no definite layout. Pass a NumPy "
            "array, a NumPy scalar such as np.int32(3), an Allocation or None."
        )

    def _buffer(self, array: np.ndarray) -> Allocation:
        """Views of one array alias on the device too, and keep their offset's alignment."""
        base = array.base
        is_view = isinstance(base, np.ndarray) and base.flags.c_contiguous and array.size > 0
        whole = base if is_view and base is not None else array
        key = whole.ctypes.data, whole.nbytes
        if key not in self._buffers:
            data, writable = whole.reshape(-1).view(np.uint8), whole.flags.writeable
            storage = Storage.over(data if writable else data.copy(), writable)
            self._buffers[key] = Allocation.within(storage, 0, whole.nbytes)
        start = array.ctypes.data - key[0]
        return self._buffers[key][start : start + array.nbytes]

"""Converts a launch's arguments to the types that its kernel declares, or says why it cannot."""

import struct
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pycnn.backends.plan import Pointer
from pycnn.backends.signature import Address, CType, Scalar, Struct
from pycnn.dtypes import FLOATS, DType, bool_, float64
from pycnn.problems import Operand


class LaunchError(ValueError):
    """A launch does not fit its kernel or its device."""


class Patch(NamedTuple):
    """The parameter bytes from `at` on stand for the address `offset` bytes into a buffer."""

    at: int
    buffer: int
    offset: int


class Packer:
    """Fills `packed`, but for the addresses, which `pointers` lists."""

    def __init__(self, buffers: Sequence[Operand], size: int = 0) -> None:
        self.packed = bytearray(size)
        self.pointers: list[Patch] = []
        self._buffers = buffers
        self._numbers = {buffer.name: number for number, buffer in enumerate(buffers)}

    def pack(self, kind: CType, at: int, value: Any, path: str) -> None:
        """`path` names the value in errors."""
        if type(kind) is Scalar:
            self._pack_scalar(kind.dtype, at, value, path)
        elif type(kind) is Address:
            if value is not None:
                self._pack_pointer(kind, at, value, path)
        else:
            assert isinstance(kind, Struct)
            self.pack_struct(kind, at, value, path)

    def pack_struct(self, kind: Struct, at: int, value: Any, path: str) -> None:
        count = len(kind.members)
        if not isinstance(value, tuple) or isinstance(value, Pointer) or len(value) != count:
            raise LaunchError(f"{path} must be a tuple of {count}")
        for index, member in enumerate(kind.members):
            self.pack(member, at + kind.offsets[index], value[index], f"{path}[{index}]")

    def locate(self, at: int, pointer: Any, path: str) -> tuple[Patch, Operand]:
        if not isinstance(pointer, Pointer):
            raise LaunchError(f"{path} must be a Pointer or None, not {pointer!r}")
        if (number := self._numbers.get(pointer.name)) is None:
            raise LaunchError(f"{path} points to no buffer: {pointer.name!r}")
        buffer = self._buffers[number]
        if not 0 <= pointer.offset <= buffer.size:
            raise LaunchError(f"{path} points outside {buffer.name!r}")
        return Patch(at, number, int(pointer.offset) * buffer.dtype.itemsize), buffer

    def _pack_pointer(self, kind: Address, at: int, pointer: Any, path: str) -> None:
        patch, buffer = self.locate(at, pointer, path)
        if kind.pointee is not None and not _alike(kind.pointee, buffer.dtype):
            raise LaunchError(
                f"{path} points to {kind.pointee}, but {buffer.name!r} holds {buffer.dtype}"
            )
        if buffer.access == "read" and not kind.const:
            raise LaunchError(f"{path} must point to const, as {buffer.name!r} is only read")
        self.pointers.append(patch)

    def _pack_scalar(self, dtype: DType, at: int, value: Any, path: str) -> None:
        try:
            if dtype.kind in "iu" or dtype == float64:
                struct.pack_into(dtype.char, self.packed, at, value)
                return
            if value in (0, 1) if dtype == bool_ else isinstance(value, Real):
                with np.errstate(over="ignore"):
                    self.packed[at : at + dtype.itemsize] = np.array(value, dtype).tobytes()
                return
        except struct.error:
            pass
        raise LaunchError(f"{path} is of type {dtype}, which cannot hold {value!r}")


def _alike(a: DType, b: DType) -> bool:
    """Integers of one size may differ in sign."""
    return a == b or (a.itemsize == b.itemsize and a not in FLOATS and b not in FLOATS)

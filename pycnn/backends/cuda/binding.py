"""The one validator. The driver checks no argument, so every launcher starts from a Binding."""

import struct
from collections.abc import Callable, Sequence
from math import prod
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from pycnn.backends.cuda import arch as limits
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.compiler import Compiled
from pycnn.backends.cuda.launch import Launch
from pycnn.backends.cuda.signature import Signature, read_signature
from pycnn.backends.cuda.tensor_map import TENSOR_MAP_BYTES, TensorMap
from pycnn.backends.plan import Pointer
from pycnn.dtypes import FLOATS, DType
from pycnn.problems import Operand

# Makes the 128 bytes of a tensor map, given the address of its tensor.
Encoder = Callable[[TensorMap, int], bytes]


class LaunchError(ValueError):
    """A launch does not fit its kernel or its GPU."""


class Patch(NamedTuple):
    """The parameter bytes from `at` on stand for the address `offset` bytes into a buffer."""

    at: int
    buffer: int
    offset: int


class Binding:
    """A launch that has been checked, with its arguments packed but for the buffers' addresses."""

    def __init__(
        self, launch: Launch, compiled: Compiled, buffers: Sequence[Operand], arch: Arch
    ) -> None:
        self.launch, self.compiled = launch, compiled
        self.grid, self.block = ((*extent, 1, 1)[:3] for extent in (launch.grid, launch.block))
        self.overlap = launch.overlap and arch.capability >= 90
        self.pointers: list[Patch] = []
        self.tensor_maps: list[tuple[Patch, TensorMap]] = []
        self._buffers = {buffer.name: (index, buffer) for index, buffer in enumerate(buffers)}
        signature = read_signature(compiled.ptx)
        self.packed = bytearray(signature.parameters.itemsize)
        try:
            self._check_resources(signature, arch)
            self._pack(signature.parameters, 0, launch.args, "args")
        except LaunchError as error:
            raise LaunchError(f"Cannot launch {launch.unit.instance}: {error}.") from None
        members = _members(signature.parameters)
        self.offsets = [at for _, at in members]
        # As launchers take them: a struct is so many bytes.
        formats = [f"V{kind.itemsize}" if kind.fields else kind.str for kind, _ in members]
        names = [f"p{index}" for index in range(len(members))]
        self._record = np.dtype({"names": names, "formats": formats, "offsets": self.offsets})

    def arguments(self, addresses: Sequence[int], encode: Encoder) -> tuple[np.generic, ...]:
        """One NumPy scalar for each parameter, of just its size."""
        packed = self.packed.copy()
        for at, buffer, offset in self.pointers:
            struct.pack_into("Q", packed, at, addresses[buffer] + offset)
        for (at, buffer, offset), tensor_map in self.tensor_maps:
            packed[at : at + TENSOR_MAP_BYTES] = encode(tensor_map, addresses[buffer] + offset)
        return tuple(np.frombuffer(packed, self._record, 1)[0]) if packed else ()

    def _check_resources(self, signature: Signature, arch: Arch) -> None:
        launch, compiled, threads = self.launch, self.compiled, prod(self.block)
        for name, extent, most in (
            ("grid", launch.grid, limits.MAX_GRID),
            ("block", launch.block, limits.MAX_BLOCK),
        ):
            fits = all(1 <= size <= limit for size, limit in zip(extent, most, strict=False))
            _require(fits and len(extent) <= 3, f"the {name} {extent} is not within {most}")
        most_threads = min(signature.max_threads, limits.MAX_THREADS)
        _require(threads <= most_threads, f"{threads} threads are over its bound of {most_threads}")
        shared = compiled.static_shared + launch.shared
        _require(
            launch.shared >= 0 and shared <= arch.shared_per_block,
            f"{shared} bytes of shared memory are over {arch.name}'s {arch.shared_per_block}",
        )
        _require(
            arch.resident_blocks(threads, max(1, compiled.registers)) > 0,
            f"{threads} threads of {compiled.registers} registers do not fit in one SM",
        )
        _require(
            not compiled.cubin or compiled.registers >= launch.min_registers,
            f"it was compiled to {compiled.registers} registers, and would hang with fewer than "
            f"{launch.min_registers}",
        )
        _require(
            signature.waits or not self.overlap,
            "to overlap, it must open with wait_for_earlier_kernels and use no __restrict__",
        )
        sizes = tuple(kind.itemsize for kind, _ in _members(signature.parameters))
        _require(sizes == signature.sizes, "a struct among its parameters has hidden padding")
        _require(
            len(self.packed) <= limits.MAX_PARAMETER_BYTES,
            f"its parameters take more than {limits.MAX_PARAMETER_BYTES} bytes",
        )

    def _pack(self, kind: DType, at: int, value: Any, path: str) -> None:
        if isinstance(value, TensorMap):
            _require(kind.itemsize == TENSOR_MAP_BYTES, f"{path} is not a tensor map parameter")
            patch, buffer = self._locate(at, value.pointer, path)
            broken = value.broken_rules(buffer)
            _require(not broken, f"the tensor map {path} must {' and '.join(broken)}")
            self.tensor_maps.append((patch, value))
        elif kind.fields is not None:
            members = _members(kind)
            fits = isinstance(value, tuple) and not isinstance(value, Pointer)
            _require(
                fits and len(value) == len(members), f"{path} must be a tuple of {len(members)}"
            )
            for index, (member, offset) in enumerate(members):
                self._pack(member, at + offset, value[index], f"{path}[{index}]")
        elif kind.metadata:
            if value is not None:
                self._pack_pointer(at, value, path, **kind.metadata)
        else:
            self.packed[at : at + kind.itemsize] = _scalar(kind, value, path)

    def _locate(self, at: int, pointer: Any, path: str) -> tuple[Patch, Operand]:
        _require(isinstance(pointer, Pointer), f"{path} must be a Pointer or None, not {pointer!r}")
        _require(pointer.name in self._buffers, f"{path} points to no buffer: {pointer.name!r}")
        index, buffer = self._buffers[pointer.name]
        _require(0 <= pointer.offset <= buffer.size, f"{path} points outside {buffer.name!r}")
        return Patch(at, index, int(pointer.offset) * buffer.dtype.itemsize), buffer

    def _pack_pointer(
        self, at: int, pointer: Any, path: str, const: bool, pointee: DType | None
    ) -> None:
        patch, buffer = self._locate(at, pointer, path)
        _require(
            pointee is None or _alike(pointee, buffer.dtype),
            f"{path} points to {pointee}, but {buffer.name!r} holds {buffer.dtype}",
        )
        _require(
            const or buffer.access != "read",
            f"{path} must point to const, as {buffer.name!r} is only read",
        )
        self.pointers.append(patch)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise LaunchError(otherwise)


def _members(kind: DType) -> list[tuple[DType, int]]:
    return [field[:2] for field in (kind.fields or {}).values()]


def _alike(a: DType, b: DType) -> bool:
    """Integers of one size may differ in sign."""
    return a == b or (a.itemsize == b.itemsize and a not in FLOATS and b not in FLOATS)


def _scalar(kind: DType, value: Any, path: str) -> bytes:
    if kind in FLOATS:
        fits = isinstance(value, Real)
    else:
        low, high = (0, 1) if kind == np.bool_ else (np.iinfo(kind).min, np.iinfo(kind).max)
        fits = isinstance(value, Integral | np.bool_) and low <= int(value) <= high
    _require(fits, f"{path} is of type {kind}, which cannot hold {value!r}")
    with np.errstate(over="ignore"):
        return np.array(value, kind).tobytes()

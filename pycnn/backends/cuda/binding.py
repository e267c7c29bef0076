"""The validator. The driver checks no argument, so every launcher starts from a Binding."""

import struct
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from pycnn.backends.arguments import LaunchError, Packer, Patch
from pycnn.backends.cuda import arch as limits
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.compiler import Compiled
from pycnn.backends.cuda.launch import Launch
from pycnn.backends.cuda.signature import Signature, read_signature
from pycnn.backends.cuda.tensor_map import TENSOR_MAP_BYTES, TensorMap
from pycnn.backends.signature import Address, CType, Scalar
from pycnn.problems import Operand

# Makes the 128 bytes of a tensor map, given the address of its tensor.
Encoder = Callable[[TensorMap, int], bytes]


class Binding(Packer):
    """A launch that has been checked, with its arguments packed but for the buffers' addresses."""

    def __init__(
        self, launch: Launch, compiled: Compiled, buffers: Sequence[Operand], arch: Arch
    ) -> None:
        self.launch, self.compiled = launch, compiled
        self.grid, self.block = ((*extent, 1, 1)[:3] for extent in (launch.grid, launch.block))
        self.overlap = launch.overlap and arch.capability >= 90
        self.tensor_maps: list[tuple[Patch, TensorMap]] = []
        signature = read_signature(compiled.ptx)
        super().__init__(buffers, signature.parameters.size)
        try:
            self._check_resources(signature, arch)
            self.pack(signature.parameters, 0, launch.args, "args")
        except LaunchError as error:
            raise LaunchError(f"Cannot launch {launch.unit.instance}: {error}.") from None
        members, self.offsets = signature.parameters.members, list(signature.parameters.offsets)
        formats = list(map(_format, members))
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
        sizes = tuple(kind.size for kind in signature.parameters.members)
        _require(sizes == signature.sizes, "a struct among its parameters has hidden padding")
        _require(
            len(self.packed) <= limits.MAX_PARAMETER_BYTES,
            f"its parameters take more than {limits.MAX_PARAMETER_BYTES} bytes",
        )

    def pack(self, kind: CType, at: int, value: Any, path: str) -> None:
        if not isinstance(value, TensorMap):
            return super().pack(kind, at, value, path)
        _require(kind.size == TENSOR_MAP_BYTES, f"{path} is not a tensor map parameter")
        patch, buffer = self.locate(at, value.pointer, path)
        broken = value.broken_rules(buffer)
        _require(not broken, f"the tensor map {path} must {' and '.join(broken)}")
        self.tensor_maps.append((patch, value))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise LaunchError(otherwise)


def _format(kind: CType) -> str:
    """A parameter as launchers take it: a struct is so many bytes."""
    if isinstance(kind, Scalar):
        return kind.dtype.str
    return "u8" if isinstance(kind, Address) else f"V{kind.size}"

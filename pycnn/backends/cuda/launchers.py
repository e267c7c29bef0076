"""The two routes by which a cubin reaches a GPU: CuPy's RawKernel, and our C++ extension."""

import atexit
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pycnn import _native
from pycnn.backends.cuda.binding import Binding
from pycnn.backends.cuda.compiler import Compiled
from pycnn.backends.cuda.device import Launcher, LoadedPlan
from pycnn.backends.cuda.tensor_map import SWIZZLES, TensorMap
from pycnn.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8

DRIVER = "libcuda.so.1"

# The driver's CUtensorMapDataType.
_MAP_TYPES = {uint8: 0, int32: 3, int64: 5, float16: 6, float32: 7, float64: 8, bfloat16: 9}


@cache
def primary_context(ordinal: int) -> Any:
    """The GPU's primary context, which is CuPy's too."""
    return _native.cuda.Context(DRIVER, ordinal)


@cache
def _layout(tensor_map: TensorMap) -> Any:
    _, dtype, dims, strides, box, bound, swizzle = tensor_map
    return _native.cuda.TensorLayout(
        _MAP_TYPES[dtype], dims, strides, box, bound, SWIZZLES.index(swizzle), tensor_map.span
    )


@cache
def _cubin_folder() -> Path:
    """CuPy loads a cubin only from a file, and the disk cache may be read-only."""
    folder = Path(tempfile.mkdtemp(prefix="pycnn-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class CupyLauncher:
    """One Python call for each kernel. CuPy has no launch attributes, so kernels never overlap."""

    name = "cupy"
    readdresses = overlaps = False
    _loading = threading.Lock()  # or one thread could load a cubin that another is still writing

    def __init__(self, ordinal: int) -> None:
        import cupy

        self._cupy, self._ordinal, self._current = cupy, ordinal, cupy.cuda.Device(ordinal)

    def load(self, bindings: Sequence[Binding]) -> LoadedPlan:
        with self._loading, self._current:
            kernels = [self._kernel(each.compiled, each.launch.shared) for each in bindings]

        def loaded(addresses: Sequence[int], stream: int) -> None:
            on = SimpleNamespace(ptr=stream)  # all that CuPy reads of a stream
            with self._current:
                for kernel, each in zip(kernels, bindings, strict=True):
                    arguments = each.arguments(addresses, self._encode)
                    kernel(
                        each.grid, each.block, arguments, shared_mem=each.launch.shared, stream=on
                    )

        return loaded

    def _kernel(self, compiled: Compiled, shared: int) -> Any:
        path = _cubin_folder() / f"{compiled.key}.cubin"  # CuPy remembers modules by path
        if not path.exists():
            path.write_bytes(compiled.cubin)
        kernel = self._cupy.RawModule(path=str(path)).get_function(compiled.entry)
        # Other launches of this kernel may have asked for more, so the limit only ever rises.
        if shared > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = shared
        return kernel

    def _encode(self, tensor_map: TensorMap, address: int) -> bytes:
        return primary_context(self._ordinal).encode(_layout(tensor_map), address)


class NativeLauncher:
    """One call into C++ for a whole plan, with launch attributes."""

    name = "native"
    readdresses = overlaps = True

    def __init__(self, ordinal: int) -> None:
        self._context = primary_context(ordinal)

    def load(self, bindings: Sequence[Binding]) -> LoadedPlan:
        launches = _native.cuda.LaunchList(self._context)
        for each in bindings:
            compiled = each.compiled
            launches.add(
                function=self._context.function(compiled.key, compiled.cubin, compiled.entry),
                grid=each.grid,
                block=each.block,
                shared=each.launch.shared,
                overlap=each.overlap,
                packed=bytes(each.packed),
                offsets=each.offsets,
                pointers=each.pointers,
                tensor_maps=[(patch, _layout(layout)) for patch, layout in each.tensor_maps],
            )
        return launches


# The default comes first. A build that found no CUDA headers has no launcher of its own.
LAUNCHERS: dict[str, Callable[[int], Launcher]] = {
    **({"native": NativeLauncher} if hasattr(_native, "cuda") else {}),
    "cupy": CupyLauncher,
}

"""A real GPU. CuPy owns its memory, streams, events and graphs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pycnn.backends import DeviceUnavailable
from pycnn.backends.cuda import compiler
from pycnn.backends.cuda.arch import MIB, Arch, Rates
from pycnn.backends.cuda.branches import Place
from pycnn.backends.cuda.device import BoundCall, CudaDevice, LoadedPlan, MemoryUse, Scratch
from pycnn.backends.cuda.graphs import Graph, Race
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.launchers import LAUNCHERS
from pycnn.backends.cuda.pool import Pool
from pycnn.backends.cuda.settings import choice, whole_number
from pycnn.backends.cuda.streams import ForeignStream, StreamOrder, using
from pycnn.backends.device import Slots
from pycnn.dtypes import Array

# A call that moves no more than this takes about as long as a few launches.
_SHORT_BYTES, _MIN_SHORT_CALLS = 16 * MIB, 6
# A typical share in each cycle, for a driver that reports no memory clock, as Jetson Thor's does.
_DRAM_BYTES_PER_SM = 10
_OLDEST_CAPABILITY = 75
_OLDEST_CUPY = "14.1.0"  # earlier ones refuse a kernel argument of 64 bytes or more
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class GpuMemory:
    """Bytes of an allocation, which lasts as long as its `owner` does."""

    __slots__ = ("__weakref__", "address", "nbytes", "owner")

    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        self.owner, self.address, self.nbytes = owner, address, nbytes

    def __getitem__(self, span: slice, /) -> Self:
        start, stop, _ = span.indices(self.nbytes)
        return type(self)(self.owner, self.address + start, max(0, stop - start))


class Gpu(CudaDevice):
    needs_cubins = True
    launchers = tuple(LAUNCHERS)

    def __init__(self, ordinal: int) -> None:
        self._cupy, self._properties = _find(ordinal)
        self._cuda = cuda = self._cupy.cuda
        self.ordinal, self._current = ordinal, cuda.Device(ordinal)
        self._pooled = choice("PYCNN_POOL", ("on", "off")) == "on"
        self._pools = self._pool, self._temporary_pool = Pool(cuda), Pool(cuda)
        self._thread = threading.local()  # has a `pool` inside temporary_memory
        self._peak = 0
        self._order = StreamOrder(cuda, ordinal)
        launcher = LAUNCHERS[choice("PYCNN_LAUNCHER", self.launchers)](ordinal)
        candidates = max(1, whole_number("PYCNN_TUNE", 8))
        super().__init__(f"cuda:{ordinal}", _arch(self._properties), launcher, candidates)

    def use_launcher(self, name: str) -> None:
        """Sends later work through "native" or "cupy"; recorded sequences stay as they are."""
        if name not in LAUNCHERS:
            raise ValueError(f"The launcher is one of {self.launchers}, not {name!r}.")
        self.launcher = LAUNCHERS[name](self.ordinal)
        self.forget_plans()

    @contextmanager
    def stream(self) -> Iterator[Any]:
        """Selects the GPU and gives a CuPy stream. Work put there is in order with ours."""
        with self._order.lock, self._current:
            yield self._order.follow()

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        """Sends this thread's work to another library's stream, which must never be destroyed."""
        with (
            self._current,
            using(self._cuda, self._cuda.Stream.from_external(ForeignStream(handle))),
        ):
            yield

    def allocate(self, nbytes: int) -> GpuMemory:
        with self._order.lock:
            self._order.follow()  # the caller's own kernel may be the first to use the memory
            if self._cuda.runtime.getDevice() == self.ordinal:  # selecting costs more than malloc
                block = self._malloc(nbytes)
            else:
                with self._current:
                    block = self._malloc(nbytes)
        return GpuMemory(block, block.ptr, nbytes)

    @contextmanager
    def temporary_memory(self) -> Iterator[None]:
        outer = getattr(self._thread, "pool", self._pool)
        self._thread.pool = self._temporary_pool
        try:
            yield
        finally:
            self._thread.pool = outer
            # A kernel's fault comes up again at the next call. Here it would hide its first report.
            with suppress(self._cuda.runtime.CUDARuntimeError):
                self._release(self._temporary_pool)

    def empty_cache(self) -> None:
        self._release(*self._pools)

    def write(self, memory: Any, array: Array) -> None:
        if array.nbytes != memory.nbytes:
            raise ValueError(f"Cannot write {array.nbytes} bytes to a buffer of {memory.nbytes}.")
        # The driver takes pageable bytes before it returns, so a private copy needs no wait. The
        # caller's own array might be pinned, and be read later.
        private = array.nbytes <= MIB
        host = np.array(array, order="C", copy=private or None)
        kind = self._cuda.runtime.memcpyHostToDevice
        self._copy(memory.address, host.ctypes.data, host.nbytes, kind, wait=not private)

    def fetch(self, memory: Any) -> Array:
        host = np.empty(memory.nbytes, np.uint8)
        kind = self._cuda.runtime.memcpyDeviceToHost
        self._copy(host.ctypes.data, memory.address, host.nbytes, kind, wait=True)
        return host

    def synchronize(self) -> None:
        self._mark().synchronize()
        super().synchronize()

    def seconds(self, work: Callable[[], object]) -> float:
        start = self._mark()
        work()
        end = self._mark()
        end.synchronize()
        return self._cuda.get_elapsed_time(start, end) / 1000

    def memory_use(self) -> MemoryUse:
        """The peak is of what the pool has taken from the driver, without temporary memory."""
        with self._current:
            self._peak = max(self._peak, self._pool.total_bytes())
            return MemoryUse(sum(pool.used_bytes() for pool in self._pools), self._peak)

    def trusts_wgmma(self) -> bool:
        from pycnn.backends.cuda.conv import self_test

        return choice("PYCNN_WGMMA", ("on", "off")) == "on" and self_test.passed(self)

    def describe(self) -> dict[str, Any]:
        driver = self._cuda.runtime.driverGetVersion()
        return {
            "name": self._properties["name"].decode(),
            "memory_bytes": self._properties["totalGlobalMem"],
            "driver": f"{driver // 1000}.{driver % 1000 // 10}",
            "cupy": self._cupy.__version__,
        } | super().describe()

    def _malloc(self, nbytes: int) -> Any:
        if self._pooled:
            pool = getattr(self._thread, "pool", self._pool)
            try:
                return pool.malloc(nbytes)
            except MemoryError:
                self.empty_cache()  # CuPy has freed only the blocks of this pool and size class
            return pool.malloc(nbytes)
        try:
            return self._cuda.Memory(nbytes)
        except self._cuda.runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"Out of memory allocating {nbytes:,} bytes on {self}.") from error

    def _release(self, *pools: Pool) -> None:
        with self.stream() as stream:
            stream.synchronize()  # queued work may still use a block that has been freed
            self.memory_use()  # notes the peak
            for pool in pools:
                pool.release()

    def _mark(self) -> Any:
        """An event that follows all work so far."""
        with self.stream() as stream:
            return stream.record()

    def _copy(self, target: int, source: int, nbytes: int, kind: int, wait: bool) -> None:
        with self.stream() as stream:
            if nbytes:
                self._cuda.runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)
            if wait:
                stream.synchronize()

    def _start(self, loaded: LoadedPlan, addresses: Sequence[int]) -> None:
        with self._order.lock:
            loaded(addresses, self._order.follow().ptr)

    def _scratch(self, plans: Sequence[Plan]) -> Scratch:
        nbytes = max((plan.workspace for plan in plans), default=0)
        spans = [[(at, buffer.nbytes) for buffer, at in plan.scratch_offsets()] for plan in plans]

        def allocate() -> list[list[GpuMemory]]:
            whole = self.allocate(nbytes)
            return [
                [GpuMemory(whole, whole.address + at, size) for at, size in each] for each in spans
            ]

        return allocate

    def _record(
        self, bound: Sequence[BoundCall], movable: Sequence[Slots], raced: bool
    ) -> Callable[..., None]:
        forms = [bound]
        if raced and (hastened := self._releasing_early(bound)):
            forms.append(hastened)
        # Branches cost the driver more, and kernels side by side can slow each other.
        if any(call.place.branch for call in bound):
            forms += [[call._replace(place=Place()) for call in form] for form in forms]
        with self._current:
            race = Race(self._cuda, [Graph(self._cuda, form, movable) for form in forms])

        def replay(*moved: GpuMemory) -> None:
            with self._order.lock, self._current:
                race.launch(self._order.follow(), moved)

        return replay

    def _releasing_early(self, bound: Sequence[BoundCall]) -> list[BoundCall] | None:
        """With short kernels that release the next at once, if that is worth a second compile."""
        if self.arch.capability < 90 or not self.launcher.overlaps or self.tuner.candidates == 1:
            return None
        short = [call for call in bound if call.problem.traffic <= _SHORT_BYTES]
        if len(short) < max(_MIN_SHORT_CALLS, len(bound) / 2):
            return None
        plans = {}
        for call in short:
            launches = tuple(replace(each, releases_early=True) for each in call.plan.launches)
            plans[call.problem] = replace(call.plan, launches=launches)
        self.compile(plans.values())
        loaded = {problem: self._load(problem, plan) for problem, plan in plans.items()}
        return [call._replace(loaded=loaded.get(call.problem, call.loaded)) for call in bound]


def _find(ordinal: int) -> tuple[Any, dict[str, Any]]:
    """CuPy and the GPU's properties, or else the reason why our kernels cannot run there."""

    def unavailable(reason: str) -> DeviceUnavailable:
        return DeviceUnavailable(f"The device cuda:{ordinal} is unavailable: {reason}")

    try:
        import cupy
    except (ImportError, OSError) as error:
        raise unavailable(f"CuPy fails to load. {error}") from error
    if np.lib.NumpyVersion(cupy.__version__) < _OLDEST_CUPY:
        raise unavailable(f"CuPy is {cupy.__version__}. Upgrade it to {_OLDEST_CUPY} or later.")
    runtime = cupy.cuda.runtime
    try:
        driver = runtime.driverGetVersion() // 1000
        if not driver:
            raise unavailable("there is no NVIDIA driver. Install one, or use 'cpu' or 'sim'.")
        if driver < compiler.version()[0]:
            raise unavailable(
                f"the driver supports CUDA {driver}, but NVRTC is {compiler.version()[0]}. Update "
                "the driver, or install 'pycnn[cuda12]' in an environment without CUDA 13."
            )
        if ordinal >= (count := runtime.getDeviceCount()):
            raise unavailable(f"the machine shows {count} GPU(s), numbered from 0.")
        properties = runtime.getDeviceProperties(ordinal)
        for name in ("ClockRate", "MemoryClockRate", "GlobalMemoryBusWidth"):
            attribute = getattr(runtime, f"cudaDevAttr{name}")
            properties[name] = runtime.deviceGetAttribute(attribute, ordinal)
        with cupy.cuda.Device(ordinal):
            cupy.cuda.Event()  # needs a context, which a busy or full GPU refuses
    except runtime.CUDARuntimeError as error:
        raise unavailable(f"{error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.") from error
    capability = _arch(properties).capability
    if capability < _OLDEST_CAPABILITY:
        raise unavailable(f"it is sm_{capability}, and the kernels need sm_75 or later.")
    if capability not in compiler.capabilities():
        raise unavailable(f"this NVRTC does not know sm_{capability}. Install a newer one.")
    return cupy, properties


def _arch(properties: dict[str, Any]) -> Arch:
    name = "sm_{major}{minor}".format(**properties)
    # Memory transfers twice a clock, and the width of its bus is in bits.
    dram_rate = 2 * properties["MemoryClockRate"] * properties["GlobalMemoryBusWidth"] // 8
    return Arch(
        name + "a" if name == "sm_90" else name,  # only sm_90a has wgmma
        properties["multiProcessorCount"],
        properties["sharedMemPerBlockOptin"],
        properties["sharedMemPerMultiprocessor"],
        properties["maxThreadsPerMultiProcessor"],
        properties["maxBlocksPerMultiProcessor"],
        properties["l2CacheSize"],
        dram_rate // properties["ClockRate"]
        or _DRAM_BYTES_PER_SM * properties["multiProcessorCount"],
        Rates.of(10 * properties["major"] + properties["minor"], properties["name"].decode()),
    )

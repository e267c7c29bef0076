"""A stand-in for CuPy, over two imaginary GPUs that run on the simulator.

It offers only what pycnn uses, with the behaviour of CuPy 14.2, and is stricter where the real one
would fail silently. Freed memory is unmapped, so any later use is a fault. Work runs at once, but
is refused unless its stream has been ordered after all earlier work on that GPU.
"""

import ctypes
import itertools
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pycnn import sim
from pycnn.backends.cuda.compiler import Compiled


class CUDARuntimeError(RuntimeError):
    pass


@dataclass
class Function:
    compiled: Compiled
    ordinal: int
    shared_limit: int


class Machine:
    """What CuPy and the driver share. Its clock ticks a nanosecond for each instruction."""

    def __init__(self, arch):
        self.arch, self.driver_version, self.memory_limit = arch, 13000, 2**30
        self.cubins = {}
        self.launches = []  # (kernel's name, route, overlap), as they are issued
        self.graph_launches = self.nanoseconds = 0
        self.captures = {}  # for each capturing stream, its work so far
        self.thread = threading.local()
        self.streams = []  # the stream of each launch, copy and replay
        self.issued = Counter()  # for each GPU, how many of those it has had
        self.follows = Counter()  # for each GPU and stream, how many its next work comes after

    @property
    def context(self):
        """The current GPU of this thread, or None before one is chosen."""
        return getattr(self.thread, "context", None)

    @context.setter
    def context(self, ordinal):
        self.thread.context = ordinal

    def outside_capture(self, what):
        if self.captures:
            raise RuntimeError(f"{what} is not allowed during a capture")

    def issue(self, stream):
        gpu = self.context or 0
        assert self.follows[gpu, stream] == self.issued[gpu], "it may overtake earlier work"
        self.follows[gpu, stream] = self.issued[gpu] = self.issued[gpu] + 1
        self.streams.append(stream)

    def load(self, cubin, name):
        self.outside_capture("loading a module")
        compiled = self.cubins[cubin]
        assert compiled.entry == name
        return Function(compiled, self.context or 0, 48 * 1024 - compiled.static_shared)

    def allow_shared(self, function, nbytes):
        if nbytes + function.compiled.static_shared > self.arch.shared_per_block:
            raise CUDARuntimeError("CUDA_ERROR_INVALID_VALUE")
        function.shared_limit = nbytes

    def launch(self, route, function, grid, block, parameters, shared, stream, overlap=False):
        """The parameters are bytes: a graph freezes them, and keeps no memory alive."""
        if shared > function.shared_limit or function.ordinal != (self.context or 0):
            raise CUDARuntimeError("CUDA_ERROR_INVALID_VALUE")
        ptx, entry = function.compiled.ptx, function.compiled.entry
        self.launches.append((entry, route, overlap))

        def work():
            arguments = [np.void(parameter) for parameter in parameters]
            self.nanoseconds += sim.launch(ptx, entry, grid, block, arguments, shared).instructions

        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            self.outside_capture("a launch on another stream")
            self.issue(stream)
            work()


def _parameter_bytes(argument):
    """As CuPy packs an argument, knowing nothing of the kernel."""
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if argument is None or isinstance(argument, bool | int | float):
        return np.array(argument or 0).tobytes()
    raise TypeError(f"Unsupported type {type(argument)}")


def _kernel_classes(machine):
    class RawKernel:
        def __init__(self, function):
            self.function = function

        @property
        def max_dynamic_shared_size_bytes(self):
            return self.function.shared_limit

        @max_dynamic_shared_size_bytes.setter
        def max_dynamic_shared_size_bytes(self, nbytes):
            machine.allow_shared(self.function, nbytes)

        def __call__(self, grid, block, args, *, shared_mem, stream):
            assert isinstance(grid, tuple) and isinstance(block, tuple)
            grid = tuple(max(1, extent) for extent in grid)
            parameters = [*map(_parameter_bytes, args)]
            machine.launch("cupy", self.function, grid, block, parameters, shared_mem, stream.ptr)

    class RawModule:
        loaded = {}  # noqa: RUF012 (by path and GPU, whatever the file holds later)

        def __init__(self, *, path):
            self.path = path

        def get_function(self, name):
            key = self.path, machine.context or 0
            if key not in self.loaded:
                self.loaded[key] = machine.load(Path(self.path).read_bytes(), name)
            return RawKernel(self.loaded[key])

    return {"RawModule": RawModule}


def _memory_classes(machine):
    class Memory:
        def __init__(self, nbytes):
            machine.outside_capture("allocating")
            if nbytes > machine.memory_limit:
                raise MemoryError(f"Out of memory allocating {nbytes:,} bytes")
            self.allocation = sim.Allocation(nbytes)
            self.ptr = self.allocation.address if nbytes else 0

    class MemoryPool:
        def __init__(self):
            self.used = self.peak = 0

        def malloc(self, nbytes):
            return PooledMemory(self, -(-nbytes // 512) * 512)

        def used_bytes(self):
            return self.used

        def total_bytes(self):
            return self.peak

    class PooledMemory(Memory):
        nbytes = 0

        def __init__(self, pool, nbytes):
            self.pool = pool
            super().__init__(nbytes)
            self.nbytes = nbytes
            pool.used += nbytes
            pool.peak = max(pool.peak, pool.used)

        def __del__(self):
            self.pool.used -= self.nbytes

    return {"Memory": Memory, "MemoryPool": MemoryPool}


def _stream_classes(machine):
    handles = itertools.count(0x100)

    class Device:
        def __init__(self, ordinal):
            self.id = ordinal

        def __enter__(self):
            stack = vars(machine.thread).setdefault("devices", [])
            stack.append(machine.context or 0)
            if stack[-1] != self.id:
                machine.context = self.id

        def __exit__(self, *error):
            machine.context = machine.thread.devices.pop()

    class Graph:
        def __init__(self, nodes):
            self.nodes, self.ordinal = nodes, machine.context or 0

        def launch(self, stream):
            machine.outside_capture("launching a graph")
            assert self.ordinal == (machine.context or 0)
            machine.issue(stream.ptr)
            machine.graph_launches += 1
            for work in self.nodes:
                work()

    def current_streams():
        return vars(machine.thread).setdefault("streams", {})

    class Stream:
        def __init__(self, non_blocking=False, ptr=None):
            self.ptr = next(handles) if ptr is None else ptr
            self.gpu = (machine.context or 0) if ptr is None else None

        @property
        def key(self):
            assert self.gpu in (None, machine.context or 0)
            return machine.context or 0, self.ptr

        def use(self):
            current_streams()[self.key[0]] = self
            return self

        def begin_capture(self):
            if not self.ptr:
                raise RuntimeError("cannot capture on the default (legacy) stream")
            machine.outside_capture("another capture")
            machine.captures[self.ptr] = []

        def is_capturing(self):
            return self.ptr in machine.captures

        def end_capture(self):
            if (nodes := machine.captures.pop(self.ptr, None)) is None:
                raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated")
            return Graph(nodes)

        def record(self):
            event = Event()
            event.record(self)
            return event

        def wait_event(self, event):
            machine.follows[self.key] = max(machine.follows[self.key], event.follows)

        def synchronize(self):
            self.record().synchronize()

    class Event:
        done = False

        def __init__(self, disable_timing=False):
            self.gpu = machine.context or 0

        def record(self, stream):
            machine.outside_capture("an event")
            assert self.gpu == stream.key[0]
            self.nanoseconds, self.follows = machine.nanoseconds, machine.follows[stream.key]
            self.follows_all = self.follows == machine.issued[self.gpu]

        def synchronize(self):
            assert self.follows_all, "the wait leaves earlier work running"
            self.done = True

    def get_elapsed_time(start, end):
        if not end.done:
            raise CUDARuntimeError("cudaErrorNotReady")
        return (end.nanoseconds - start.nanoseconds) / 1e6

    Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)
    return {
        "Device": Device,
        "Stream": Stream,
        "Event": Event,
        "get_current_stream": lambda gpu: current_streams().get(gpu, Stream.null),
        "get_elapsed_time": get_elapsed_time,
    }


def _runtime(machine):
    def copy(target, source, nbytes, kind, stream):
        machine.outside_capture("a copy to or from the host")
        machine.issue(stream)
        if kind == 1:
            host = np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)
            sim.Allocation.spanning(target, nbytes).write(host)
        else:
            ctypes.memmove(target, sim.Allocation.spanning(source, nbytes).read().tobytes(), nbytes)

    def properties(ordinal):
        arch = machine.arch
        return {
            "name": b"Imaginary GPU",
            "totalGlobalMem": machine.memory_limit,
            "major": arch.capability // 10,
            "minor": arch.capability % 10,
            "multiProcessorCount": arch.sms,
            "sharedMemPerBlockOptin": arch.shared_per_block,
            "sharedMemPerMultiprocessor": arch.shared_per_sm,
            "maxThreadsPerMultiProcessor": arch.threads_per_sm,
            "maxBlocksPerMultiProcessor": arch.blocks_per_sm,
            "l2CacheSize": arch.l2_bytes,
        }

    return SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: machine.driver_version,
        getDevice=lambda: machine.context or 0,
        getDeviceCount=lambda: 2,
        getDeviceProperties=properties,
        memcpyAsync=copy,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    )


def cupy_module(machine):
    classes = _memory_classes(machine) | _stream_classes(machine)
    cuda = SimpleNamespace(runtime=_runtime(machine), **classes)
    return SimpleNamespace(
        __version__="14.2.0", __spec__=True, cuda=cuda, **_kernel_classes(machine)
    )

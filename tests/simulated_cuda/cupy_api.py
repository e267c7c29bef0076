"""A machine's answers to the functions of cupy_backends.cuda.api, under their own names."""

import ctypes
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.api.runtime import CUDARuntimeError

from pycnn import sim
from pycnn.backends.cuda.compiler import Compiled
from simulated_cuda.driver import MAX_DYNAMIC_SHARED_SIZE_BYTES
from simulated_cuda.machine import Graph

NOT_READY, CAPTURE_INVALIDATED, CAPTURE_UNJOINED = 600, 901, 904
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
CLOCK, MEMORY_CLOCK, BUS_WIDTH = 13, 36, 37
INVALID_DEVICE = -2

# Handles and addresses are never used twice, even by different machines.
_handles = itertools.count(0x100)
_objects = {}


def _handle(value):
    _objects[handle := next(_handles)] = value
    return handle


def graph_of(handle):
    return _objects[handle][1]


def release(handle, objects=_objects):  # bound now, as destructors outlast the module's globals
    objects.pop(handle, None)


def _queue(machine, stream):
    """The machine's name for a stream, which must be of the current GPU."""
    if stream in (0, runtime.streamLegacy):
        return 0
    assert stream == runtime.streamPerThread or _objects[stream] == machine.gpu
    return stream


@dataclass
class Event:
    gpu: int
    nanoseconds: int = 0
    follows: int = 0
    follows_all: bool = False
    done: bool = False
    captured: tuple | None = None  # the Graph, and its kernels that the event follows


class CupyApi:
    def __init__(self, machine):
        self.machine = machine

    def driverGetVersion(self):
        return self.machine.driver_version

    def getDeviceCount(self):
        return len(self.machine.pci_addresses)

    def getDevice(self):
        return self.machine.context or 0

    def setDevice(self, ordinal):
        self.machine.context = ordinal

    def _ensure_context(self):
        self.machine.context = self.machine.gpu

    def getDeviceProperties(self, ordinal):
        arch = self.machine.arch
        return {
            "name": b"Imaginary GeForce" if arch.rates.mma == 256 else b"Imaginary GPU",
            "totalGlobalMem": self.machine.memory_limit,
            "major": arch.capability // 10,
            "minor": arch.capability % 10,
            "multiProcessorCount": arch.sms,
            "sharedMemPerBlockOptin": arch.shared_per_block,
            "sharedMemPerMultiprocessor": arch.shared_per_sm,
            "maxThreadsPerMultiProcessor": arch.threads_per_sm,
            "maxBlocksPerMultiProcessor": arch.blocks_per_sm,
            "l2CacheSize": arch.l2_bytes,
        }

    def deviceGetAttribute(self, attribute, ordinal):
        major, minor = divmod(self.machine.arch.capability, 10)
        memory_clock = self.machine.arch.dram_bytes_per_cycle * 1000
        clocks = {CLOCK: 1_000_000, MEMORY_CLOCK: memory_clock, BUS_WIDTH: 4000}
        return {CAPABILITY_MAJOR: major, CAPABILITY_MINOR: minor, **clocks}[attribute]

    def deviceGetPCIBusId(self, ordinal):
        return self.machine.pci_addresses[ordinal]

    def malloc(self, nbytes):
        block = self.machine.allocate(nbytes)
        _objects[block.address] = block
        return block.address

    def pointerGetMemoryType(self, address):
        return runtime.memoryTypeDevice if address else runtime.memoryTypeUnregistered

    def pointerGetAttributes(self, address):
        gpu = self.machine.blocks[sim.Allocation.at(address)] if address else INVALID_DEVICE
        return runtime.PointerAttributes(gpu, address, 0, self.pointerGetMemoryType(address))

    def memcpyAsync(self, target, source, nbytes, kind, stream):
        self.machine.outside_capture("a copy")
        self.machine.issue(_queue(self.machine, stream))
        if kind == runtime.memcpyHostToDevice:
            data = np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)
        else:
            data = sim.Allocation.spanning(source, nbytes).read()
        if kind == runtime.memcpyDeviceToHost:
            ctypes.memmove(target, data.ctypes.data, nbytes)
        else:
            sim.Allocation.spanning(target, nbytes).write(data)

    def streamCreateWithPriority(self, flags, priority):
        return _handle(self.machine.gpu)

    def streamWaitEvent(self, stream, event):
        if _objects[event].captured:
            graph, ends = _objects[event].captured
            assert self.machine.captures.setdefault(stream, graph) is graph
            graph.ends[stream] = graph.ends.get(stream, set()) | ends
            return
        follows, key = self.machine.follows, (self.machine.gpu, _queue(self.machine, stream))
        follows[key] = max(follows[key], _objects[event].follows)

    def streamSynchronize(self, stream):
        self.eventRecord(event := self.eventCreateWithFlags(0), stream)
        self.eventSynchronize(event)
        release(event)

    def streamIsCapturing(self, stream):
        return stream in self.machine.captures

    def streamBeginCapture(self, stream):
        self.machine.outside_capture("another capture")
        self.machine.captures[stream] = graph = Graph()
        graph.ends[stream] = set()

    def streamEndCapture(self, stream):
        graph = self.machine.captures.get(stream)
        self.machine.captures.clear()
        if graph is None:
            raise CUDARuntimeError(CAPTURE_INVALIDATED)
        if not graph.is_joined(stream):
            raise CUDARuntimeError(CAPTURE_UNJOINED)
        graph.handle = _handle((self.machine.gpu, graph))
        return graph.handle

    def graphInstantiate(self, graph):
        return _handle(_objects[graph])

    def graphLaunch(self, graph, stream):
        gpu, graph = _objects[graph]
        self.machine.outside_capture("launching a graph")
        assert gpu == self.machine.gpu
        self.machine.issue(_queue(self.machine, stream))
        self.machine.replays.append(graph)
        graph.run()

    def eventCreateWithFlags(self, flags):
        return _handle(Event(self.machine.gpu))

    def eventRecord(self, event, stream):
        machine, gpu = self.machine, _objects[event].gpu
        if graph := machine.captures.get(stream):
            _objects[event] = Event(gpu, captured=(graph, graph.ends[stream]))
            return
        machine.outside_capture("an event")
        assert gpu == machine.gpu
        follows = machine.follows[gpu, _queue(machine, stream)]
        _objects[event] = Event(gpu, machine.nanoseconds, follows, follows == machine.issued[gpu])

    def eventSynchronize(self, event):
        event = _objects[event]
        assert event.follows_all, "the wait leaves earlier work running"
        event.done, self.machine.awaited[event.gpu] = True, event.follows

    def eventQuery(self, event):
        """Work runs at once, so the host finds it done."""
        self.machine.awaited[_objects[event].gpu] = _objects[event].follows
        return 0

    def eventElapsedTime(self, start, end):
        end_event = _objects[end]
        if not end_event.done and end_event.follows > self.machine.awaited[end_event.gpu]:
            raise CUDARuntimeError(NOT_READY)
        return (_objects[end].nanoseconds - _objects[start].nanoseconds) / 1e6

    def moduleLoad(self, path):
        return _handle((Path(path).read_bytes(), {}))

    def moduleLoadData(self, ptx):
        """A kernel that CuPy has compiled itself."""
        text = ptx.decode().rstrip("\0")
        (entry,) = re.findall(r"\.entry (\w+)", text)
        self.machine.cubins[ptx] = Compiled("", entry, text, b"", "")
        return _handle((ptx, {}))

    def moduleGetFunction(self, module, name):
        cubin, functions = _objects[module]
        if name not in functions:
            functions[name] = _handle(self.machine.load(cubin, name))
        return functions[name]

    def funcGetAttribute(self, attribute, function):
        assert attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES
        return _objects[function].shared_limit

    def funcSetAttribute(self, function, attribute, value):
        assert attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.machine.allow_shared(_objects[function], value)

    def launchKernel(self, function, *launch):
        *extents, shared, stream, parameters, extra = launch
        assert not extra
        pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        grid, block, stream = extents[:3], extents[3:], _queue(self.machine, stream)
        self.machine.launch("cupy", _objects[function], grid, block, pointers, shared, stream)

"""What CuPy's runtime and the driver share: GPUs whose kernels run on the simulator.

It is stricter than hardware where that would fail silently. Memory that goes back to the driver is
unmapped, so any later use is a fault. Work runs at once, but is refused unless its stream has been
ordered after all earlier work on that GPU.
"""

import ctypes
import threading
import weakref
from collections import Counter
from dataclasses import dataclass
from random import Random

import numpy as np
from cupy_backends.cuda.api.runtime import CUDARuntimeError

from pycnn import sim
from pycnn.backends.cuda.arch import SHARED_WITHOUT_OPT_IN
from pycnn.backends.cuda.compiler import Compiled
from pycnn.backends.cuda.signature import read_signature
from pycnn.backends.cuda.simulated import random_order

GPUS = 2
INVALID_VALUE, OUT_OF_MEMORY, DEVICES_UNAVAILABLE = 1, 2, 46


@dataclass
class Function:
    compiled: Compiled
    ordinal: int
    shared_limit: int


@dataclass(eq=False)
class Launch:
    """A kernel as it was issued. One in a graph runs at each replay."""

    compiled: Compiled  # has the entry's name and the PTX
    route: str  # the launcher
    overlap: bool
    runs: int = 0
    counts: sim.Counts | None = None  # of the latest run


class Graph:
    """Kernels, each with those that it waits for."""

    def __init__(self):
        self.work, self.before = [], []
        self.ends = {}  # for each stream of the capture, what its next kernel waits for
        self.handle = None  # once the capture has ended
        self._rng = Random(0)

    def add(self, stream, work):
        self.before.append(self.ends[stream])
        self.ends[stream] = {len(self.work)}
        self.work.append(work)

    def is_joined(self, origin):
        seen = set(self.ends[origin])
        for at in reversed(range(len(self.work))):
            seen |= self.before[at] if at in seen else set()
        return len(seen) == len(self.work)

    def run(self):
        for at in random_order(self.before, self._rng):
            self.work[at]()


class Machine:
    """Its clock ticks a nanosecond for each instruction."""

    def __init__(self, arch):
        self.arch, self.driver_version, self.memory_limit = arch, 13000, 2**30
        self.busy = False  # another process has the GPUs to itself
        self.pci_addresses = [f"0000:{0x17 + ordinal:02X}:00.0" for ordinal in range(GPUS)]
        self.cubins = {}
        self.launches = []
        self.replays = []  # the Graph of each
        self.nanoseconds = self.nodes_changed = 0
        self.captures = {}  # for each capturing stream, its Graph; None once it is spoilt
        self.streams = []  # the stream of each launch, copy and replay
        self.issued = Counter()  # for each GPU, how many of those it has had
        self.awaited = Counter()  # for each GPU, how many the host has waited for
        self.follows = Counter()  # for each GPU and stream, how many its next work comes after
        self.blocks = weakref.WeakKeyDictionary()  # the GPU of each allocation
        self._thread = threading.local()

    @property
    def context(self):
        """The current GPU of this thread, or None before one is chosen."""
        return getattr(self._thread, "context", None)

    @context.setter
    def context(self, ordinal):
        self._thread.context = ordinal

    @property
    def gpu(self):
        """The GPU that a call goes to."""
        if self.busy:
            raise CUDARuntimeError(DEVICES_UNAVAILABLE)
        return self.context or 0

    @property
    def graph_launches(self):
        return len(self.replays)

    @property
    def allocated(self):
        """The bytes that the driver has handed out."""
        return sum(block.nbytes for block in self.blocks)

    def outside_capture(self, what):
        if self.captures:
            raise RuntimeError(f"{what} is not allowed during a capture")

    def allocate(self, nbytes):
        self.outside_capture("allocating")
        if self.allocated + nbytes > self.memory_limit:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        block = sim.Allocation(nbytes)
        self.blocks[block] = self.gpu
        return block

    def issue(self, stream):
        gpu = self.gpu
        assert self.follows[gpu, stream] == self.issued[gpu], "it may overtake earlier work"
        self.follows[gpu, stream] = self.issued[gpu] = self.issued[gpu] + 1
        self.streams.append(stream)

    def load(self, cubin, name):
        self.outside_capture("loading a module")
        compiled = self.cubins[cubin]
        assert compiled.entry == name
        return Function(compiled, self.gpu, SHARED_WITHOUT_OPT_IN - compiled.static_shared)

    def allow_shared(self, function, nbytes):
        if nbytes + function.compiled.static_shared > self.arch.shared_per_block:
            raise CUDARuntimeError(INVALID_VALUE)
        function.shared_limit = nbytes

    def launch(self, route, function, grid, block, pointers, shared, stream, overlap=False):
        self.launches.append(launch := Launch(function.compiled, route, overlap))
        work = self.kernel(launch, function, grid, block, pointers, shared)
        if stream in self.captures:
            self.captures[stream].add(stream, work)
        else:
            self.outside_capture("a launch on another stream")
            self.issue(stream)
            work()

    def kernel(self, launch, function, grid, block, pointers, shared):
        """The parameters are copied as bytes: a graph freezes them, and keeps no memory alive."""
        if shared > function.shared_limit or function.ordinal != self.gpu:
            raise CUDARuntimeError(INVALID_VALUE)
        ptx, entry = function.compiled.ptx, function.compiled.entry
        sizes = read_signature(ptx).sizes
        arguments = [np.void(ctypes.string_at(pointers[i], size)) for i, size in enumerate(sizes)]

        def work():
            launch.counts = sim.launch(ptx, entry, grid, block, arguments, shared)
            launch.runs += 1
            self.nanoseconds += launch.counts.instructions

        work.launch = launch
        return work

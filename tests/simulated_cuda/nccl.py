"""NCCL's C library, over MPI. It takes the real one's name, so use it in a process of its own."""

import ctypes
import importlib
import os
import sys
import traceback
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from pycnn import sim
from simulated_cuda import shared_library

FLOAT32, SUM, INTERNAL_ERROR = 7, 0, 3


class Nccl:
    def __init__(self, machine, world):
        self.machine, self.world = machine, world
        self.sums = []  # the communicator's size and rank at each
        source = Path(__file__).with_suffix(".cpp").read_text()
        library = ctypes.CDLL(shared_library.build("libnccl.so.2", source))
        self.callback = CFUNCTYPE(c_int, *[c_size_t] * 3, *[c_int] * 4, c_size_t)(self._all_reduce)
        c_void_p.in_dll(library, "all_reduce").value = ctypes.cast(self.callback, c_void_p).value
        flags = sys.getdlopenflags()
        sys.setdlopenflags(os.RTLD_LAZY)  # CuPy's binding names many more functions
        importlib.import_module("cupy_backends.cuda.libs.nccl")
        sys.setdlopenflags(flags)

    def _all_reduce(self, source, target, count, dtype, op, size, rank, stream):
        try:
            assert (dtype, op) == (FLOAT32, SUM)
            self.machine.issue(stream)
            values = sim.Allocation.spanning(source, 4 * count).read().view(np.float32)
            sim.Allocation.spanning(target, 4 * count).write(self.world.allreduce(values))
        except Exception:  # it cannot pass through C
            traceback.print_exc()
            return INTERNAL_ERROR
        self.sums.append((size, rank))
        return 0

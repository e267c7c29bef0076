"""Times kernels/cpu/peak.cpp."""

import struct
import timeit

from pycnn import _native
from pycnn.backends.cpu.target import Target

_SUMS = 12  # kSums
_ROUNDS, _REPEATS = 2**22, 30


def peak_flops(target: Target) -> float:
    """The fastest run counts: a busy machine can slow this loop, but nothing can speed it up."""
    program = _native.CpuProgram([], 0, target.threads)
    program.add(f"{target.variant}/multiply_add", target.threads, struct.pack("q", _ROUNDS), [])
    seconds = min(timeit.repeat(program.run, number=1, repeat=_REPEATS))
    return 2 * target.lanes * _SUMS * _ROUNDS * target.threads / seconds

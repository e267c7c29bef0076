"""Compiles the small CUDA kernels that the simulator's tests run."""

from functools import cache

import numpy as np
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from pycnn import sim


@cache
def compile_cuda(source, arch="80", options=()):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    include = find_nvidia_header_directory("cudart")
    flags = [f"-arch=compute_{arch}", "-std=c++20", "-lineinfo", f"-I{include}", *options]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


def kernel(parameters, body, prelude="", arch="80", options=()):
    """PTX for a kernel `k`, in which t is the thread and i its index in the grid."""
    source = f"""{prelude}
extern "C" __global__ void k({parameters}) {{
  [[maybe_unused]] const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  {body}
}}"""
    return compile_cuda(source, arch, options)


def run(parameters, body, *args, grid=1, block=64, prelude="", arch="80", **options):
    return sim.launch(kernel(parameters, body, prelude, arch), "k", grid, block, args, **options)


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


def small_integers(shape, dtype, seed=0):
    """Sums of their products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def upload(array):
    memory = sim.Allocation(array.nbytes)
    memory.write(array)
    return memory

"""What the planners of the memory-bound kernels share."""

from functools import singledispatch

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.problems import Problem


@singledispatch
def plan(problem: Problem, arch: Arch) -> Plan:
    raise ValueError(f"The CUDA back end has no kernel for {type(problem).__name__}.")

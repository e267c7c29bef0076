"""Two GPUs that run on the simulator, beneath the real CuPy and our own launcher.

With `tests` on the import path, and before anything has imported CuPy:

    from simulated_cuda import simulate

    with simulate("sm_86") as machine:
        ...  # "cuda", which is also the default device, is the machine's first GPU
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

from pycnn import backends
from pycnn.backends.cuda import OPEN_GPUS, compiler, launchers
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv import self_test
from pycnn.core import random
from simulated_cuda import hooks
from simulated_cuda.cupy_api import CupyApi
from simulated_cuda.driver import Driver
from simulated_cuda.machine import GPUS, Machine

# The self-test's child process needs a machine of its own.
_SELF_TEST = """import runpy, simulated_cuda
with simulated_cuda.simulate({arch!r}):
    runpy.run_module({module!r}, run_name="__main__")
"""


@contextmanager
def simulate(arch="sm_90a"):
    """Gives the Machine, one at a time. GPUs opened inside the block are of no use after it."""
    if not hooks.install():
        raise RuntimeError(hooks.REAL_GPU)
    machine = Machine(ARCHS[arch])
    driver = Driver(machine)
    child = _SELF_TEST.format(arch=arch, module=self_test.__name__)
    with ExitStack() as stack:
        for owner, name, value in (
            (hooks, "api", CupyApi(machine)),
            (launchers, "DRIVER", driver.path),
            (launchers, "primary_context", cache(launchers.primary_context.__wrapped__)),
            (compiler, "compile_kernel", _noting_cubins(compiler.compile_kernel, machine)),
            (backends, "_open", _with_new_gpus(backends._open)),
            (backends, "_best_device", cache(backends._best_device.__wrapped__)),
            (self_test, "COMMAND", (sys.executable, "-P", "-W", "ignore", "-c", child)),
        ):
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(patch.dict(os.environ, PYCNN_DEVICE="", CUPY_CACHE_IN_MEMORY="1"))
        stack.enter_context(patch("cupy.cuda.compiler._use_ptx", True))  # for its own kernels
        stack.callback(OPEN_GPUS.clear)
        stack.enter_context(patch.dict(random._global_streams.states))  # manual_seed writes to each
        _reset_cupy()  # which also makes it count the GPUs while they are all there
        machine.context = None
        stack.callback(_reset_cupy)
        yield machine


def _noting_cubins(compile_kernel, machine):
    """The driver is given a cubin, but the simulator needs the PTX that it came from."""

    def noting(*args, **options):
        compiled = compile_kernel(*args, **options)
        machine.cubins[compiled.cubin] = compiled
        return compiled

    noting.cache_clear = compile_kernel.cache_clear
    return noting


def _with_new_gpus(open_device):
    open_gpu = cache(open_device.__wrapped__)
    return lambda name: (open_gpu if name.startswith("cuda") else open_device)(name)


def _reset_cupy():
    """Its modules, free blocks and current streams must not reach the next machine."""
    import cupy

    cupy.clear_memo()
    for ordinal in range(GPUS):
        with cupy.cuda.Device(ordinal):
            cupy.cuda.Stream.null.use()
            cupy.get_default_memory_pool().free_all_blocks()

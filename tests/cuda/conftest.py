import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in_cupy
import stand_in_driver

from pycnn.backends.cuda import compiler, launchers, open_device
from pycnn.backends.cuda.arch import ARCHS


@pytest.fixture
def edit_source(monkeypatch):
    """`edit_source(file, old, new)` changes what the compiler reads; no `old` makes a new file."""
    read, edited = compiler.read_source, {}

    def forget():
        for cached in (compiler.with_headers, compiler.key_of, compiler.compile_kernel):
            cached.cache_clear()

    def edit(name, old, new):
        text = read(name) if old else ""
        assert not old or text.count(old) == 1
        edited[name] = text.replace(old, new)
        forget()

    monkeypatch.setattr(compiler, "read_source", lambda name: edited.get(name) or read(name))
    yield edit
    forget()


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("stand_in_driver.cpp")
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-shared", "-fPIC", source, "-o", library], check=True
    )
    return str(library)


@pytest.fixture
def machine(monkeypatch, driver_library):
    """Puts the stand-ins in the place of CuPy and the driver."""
    machine = stand_in_cupy.Machine(ARCHS["sm_90a"])
    machine.driver = stand_in_driver.Driver(machine, driver_library)
    compile_kernel = compiler.compile_kernel

    def remembering(*args, **options):
        compiled = compile_kernel(*args, **options)
        machine.cubins[compiled.cubin] = compiled
        return compiled

    remembering.cache_clear = compile_kernel.cache_clear
    monkeypatch.setattr(compiler, "compile_kernel", remembering)
    monkeypatch.setitem(sys.modules, "cupy", stand_in_cupy.cupy_module(machine))
    monkeypatch.setattr(launchers, "DRIVER", driver_library)
    for setting in ("LAUNCHER", "POOL", "TUNE", "WORKSPACE_MIB"):
        monkeypatch.delenv(f"PYCNN_{setting}", raising=False)
    launchers.primary_context.cache_clear()
    yield machine
    launchers.primary_context.cache_clear()


@pytest.fixture(params=launchers.LAUNCHERS)
def gpu(request, machine, monkeypatch):
    """The second GPU, which a call that forgot to select it would miss."""
    monkeypatch.setenv("PYCNN_LAUNCHER", request.param)
    return open_device("cuda:1")

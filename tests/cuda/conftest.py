import pytest

pytest.importorskip("cuda.bindings", reason="the CUDA kernels need NVRTC")

from pycnn.backends.cuda import compiler, launchers, open_device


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


@pytest.fixture(params=launchers.LAUNCHERS)
def gpu(request, machine, monkeypatch):
    """The second GPU, which a call that forgot to select it would miss."""
    monkeypatch.setenv("PYCNN_LAUNCHER", request.param)
    return open_device("cuda:1")


@pytest.fixture(params=["on", "off"])
def pool(request, machine, monkeypatch):
    """Without the pool, an overrun or a use of freed memory is a fault. List it before `gpu`."""
    monkeypatch.setenv("PYCNN_POOL", request.param)


@pytest.fixture
def cupy(machine):
    return pytest.importorskip("cupy")

"""The torch.compile back end on a GPU. PyTorch's CPU tensors are mapped into a simulated one."""

from copy import deepcopy
from types import SimpleNamespace

import pytest

from pycnn import sim
from pycnn.backends import get_device
from pycnn.sim.allocation import Storage

torch = pytest.importorskip("torch")
from pycnn.interop import torch_memory  # noqa: E402
from pycnn.interop.dynamo import backend, report  # noqa: E402


@pytest.fixture
def streams(cupy, machine, monkeypatch):
    """Two streams of which CuPy knows nothing. The first is PyTorch's current one."""
    monkeypatch.setenv("PYCNN_TUNE", "1")
    monkeypatch.setenv("PYCNN_WGMMA", "off")
    cpu, gpu, mapped = get_device("cpu"), get_device("cuda:1"), []
    with cupy.cuda.Device(1):
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    allocate, memory_at = torch_memory.allocate, torch_memory.memory_at

    def on_gpu(device, address, nbytes):
        data = memory_at(cpu, address, nbytes)
        mapped.append(block := sim.Allocation.within(Storage.over(data), 0, nbytes))
        machine.blocks[block] = 1
        return memory_at(gpu, block.address, nbytes)

    def current_stream(ordinal):
        return SimpleNamespace(cuda_stream=streams[0].ptr)

    monkeypatch.setattr(torch_memory, "device_of", lambda device: gpu)
    monkeypatch.setattr(torch_memory, "allocate", lambda device, nbytes: allocate(cpu, nbytes))
    monkeypatch.setattr(torch_memory, "memory_at", on_gpu)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    machine.streams.clear()  # of the work of opening the GPU
    yield streams
    torch.compiler.reset()


@pytest.mark.parametrize("autocast", [False, True])
def test_both_passes_run_on_pytorchs_streams(streams, cupy, machine, autocast):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh())
    plain, batches, found = deepcopy(model), torch.randn(2, 2, 8, 4, 4), []
    for run, each in (torch.compile(model, backend=backend), model), (plain, plain):
        outputs = []
        for x in batches:  # the second call has other addresses, and so is not yet a graph
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                outputs.append(run(x))
            streams.reverse()
        (outputs[0] * outputs[1]).sum().backward()
        found.append([outputs, each.state_dict(), [p.grad for p in each.parameters()]])
    torch.testing.assert_close(*found, **{"atol": 0.1, "rtol": 0.02} if autocast else {})
    assert report().lowered == {"conv2d": 1, "batch_norm": 1, "tanh": 1}
    assert machine.graph_launches == 2
    assert set(machine.streams) == {each.ptr for each in streams}
    assert cupy.cuda.get_current_stream(1).ptr == 0 and not machine.context

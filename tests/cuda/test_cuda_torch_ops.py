"""The PyTorch ops on a GPU. PyTorch's CPU tensors are mapped into a simulated one's memory."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from pycnn import sim
from pycnn.backends import get_device
from pycnn.sim.allocation import Storage

torch = pytest.importorskip("torch")
from pycnn.interop import torch_ops  # noqa: E402

CUDA, ORDINAL = 2, 1


@pytest.fixture
def stream(cupy, machine, monkeypatch):
    """PyTorch's current stream, of which CuPy knows nothing."""
    with cupy.cuda.Device(ORDINAL):
        stream = cupy.cuda.Stream(non_blocking=True)

    def export(tensor, **options):
        nbytes = tensor.nbytes
        data = np.frombuffer((ctypes.c_char * nbytes).from_address(tensor.data_ptr()), np.uint8)
        mapped = sim.Allocation.within(Storage.over(data), 0, nbytes)
        machine.blocks[mapped] = ORDINAL
        block = cupy.cuda.UnownedMemory(mapped.address, nbytes, (mapped, tensor), ORDINAL)
        dtype = str(tensor.dtype).removeprefix("torch.")
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        array = cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(block, 0), strides)
        return array.__dlpack__(**options)

    streams = {ORDINAL: SimpleNamespace(cuda_stream=stream.ptr)}
    monkeypatch.setenv("PYCNN_TUNE", "1")
    monkeypatch.setattr(torch.Tensor, "__dlpack__", export)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda tensor: (CUDA, ORDINAL))
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    get_device(f"cuda:{ORDINAL}")
    machine.streams.clear()  # of the work of opening it
    return stream


def inputs():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 6, 6), (8, 4, 3, 3), (8,)]]


def test_both_passes_run_on_pytorchs_stream(stream, cupy, machine):
    given, functional = inputs(), torch.nn.functional
    results = (
        torch_ops.conv_relu_pool(*given),
        functional.max_pool2d(functional.conv2d(*given).relu(), 2),
    )
    dy = torch.randn_like(results[1])
    ours, theirs = ([y, *torch.autograd.grad(y, given, dy)] for y in results)
    torch.testing.assert_close(ours, theirs)
    assert set(machine.streams) == {stream.ptr}
    assert cupy.cuda.get_current_stream(ORDINAL).ptr == 0 and not machine.context


def test_a_capture_is_refused_and_left_sound(stream, machine):
    torch_ops.conv2d(*inputs())
    stream.begin_capture()
    with pytest.raises(RuntimeError, match="capturing a CUDA graph"):
        torch_ops.conv2d(*inputs())
    assert not machine.captures[stream.ptr].work


def test_a_bias_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match=r"bias must have shape \(8,\), not \(9,\)"):
        torch_ops.conv2d(*inputs()[:2], torch.zeros(9))


def test_the_result_may_be_changed_in_place():
    torch_ops.conv2d(*inputs()).relu_().sum().backward()

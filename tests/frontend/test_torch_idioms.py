"""What PyTorch scripts do around their layers: hooks, modes, schedules and hints."""

import copy
from importlib import import_module

import numpy as np
import pytest
from frontend_helpers import COPIERS, as_in_torch, assert_close, assert_same_state

import pycnn
from pycnn import nn


def leaf(m, *values):
    return m.tensor(values, dtype=m.float32, requires_grad=True)


@as_in_torch
def test_backward_hooks_see_and_change_gradients(m):
    class Pair(m.nn.Module):
        def forward(self, a, scale, b):
            return a * b * scale, a + b

    def after(module, of_inputs, of_outputs):
        seen.append((of_inputs, of_outputs))
        return tuple(each if each is None else each * 2 for each in of_inputs)

    seen, layer, a = [], Pair(), leaf(m, 1, 2)
    layer.register_full_backward_pre_hook(lambda module, given: (given[0] + 1, given[1]))
    handle = layer.register_full_backward_hook(after)
    for _ in range(2):
        sum(layer(a, 3, m.ones(2) * 5)).sum().backward()
        handle.remove()
        yield seen, a.grad.clone()


@as_in_torch
def test_a_hook_sees_the_gradients_that_are_complete(m):
    first, last, shared = (leaf(m, 1, 2) for _ in range(3))
    seen = []

    def look(gradient):
        seen.append([x.grad if x.grad is None else x.grad.clone() for x in (last, shared)])

    hidden = (first * shared).exp()
    hidden.register_hook(look)
    (hidden.tanh() * last + shared).sum().backward()
    yield seen
    a, b = leaf(m, 1), leaf(m, 2)
    a.register_hook(lambda gradient: gradient * b.grad)
    (a.exp() * b).backward()
    yield a.grad


@as_in_torch
def test_a_write_to_a_view_bypasses_its_hook(m):
    x = leaf(m, 1, 2, 3)
    y = x * 2
    view = y[1:]
    view.register_hook(lambda gradient: gradient * 10)
    view.mul_(3)
    (y.sum() + view.sum()).backward()
    yield x.grad


@as_in_torch
def test_inference_mode_outranks_enable_grad(m):
    x = leaf(m, 1)
    with m.inference_mode():
        with m.no_grad(), m.enable_grad():
            yield (x * 2).requires_grad
        with m.set_grad_enabled(True):
            yield (x * 2).requires_grad
        with m.inference_mode(False):
            yield (x * 2).requires_grad
    yield (x * 2).requires_grad


def test_a_compiled_function_tells_inference_mode_from_no_grad():
    layer = nn.Linear(2, 2)
    tracked = pycnn.compile(lambda x: pycnn.enable_grad(layer)(x).requires_grad)
    for _ in range(2):
        assert pycnn.no_grad(tracked)(pycnn.ones(1, 2))
        assert not pycnn.inference_mode(tracked)(pycnn.ones(1, 2))


def sequence(m):
    optimiser, schedules = m.optim.SGD([leaf(m, 1)], lr=0.1, foreach=True), m.optim.lr_scheduler
    parts = [
        schedules.LinearLR(optimiser, 0.1, total_iters=3),
        schedules.ConstantLR(optimiser, 0.5, 2),
        schedules.CosineAnnealingLR(optimiser, 5),
    ]
    return optimiser, schedules.SequentialLR(optimiser, parts, [3, 6])


@as_in_torch
def test_schedules_in_sequence_and_resumed(m):
    optimiser, schedule = sequence(m)
    for step in range(12):
        yield optimiser.param_groups[0]["lr"], schedule.get_last_lr()
        optimiser.step()
        schedule.step()
        if step % 4 == 0:
            states = copy.deepcopy([optimiser.state_dict(), schedule.state_dict()])
            optimiser, schedule = sequence(m)
            optimiser.load_state_dict(states[0])
            schedule.load_state_dict(states[1])


@as_in_torch
def test_memory_formats_change_only_strides(m):
    for shape, wanted in (((2, 3, 4, 5), m.channels_last), ((2, 3, 2, 2, 5), m.channels_last_3d)):
        x = m.arange(120.0).reshape(shape).requires_grad_()
        for y in (x.to(memory_format=wanted), x.contiguous(memory_format=wanted) * 2):
            yield y, y.stride(), y.is_contiguous(), y.is_contiguous(memory_format=wanted)
            yield y.contiguous(memory_format=wanted) is y, y.contiguous().stride()
            yield m.autograd.grad(y.square().sum(), x)
        yield m.zeros_like(x, memory_format=wanted).stride()
    yield m.nn.Conv2d(2, 3, 2).to(memory_format=m.channels_last).weight.shape


@as_in_torch
def test_the_oldest_constructors(m):
    yield m.Tensor(2, 3).shape, m.Tensor([[1, 2]]), m.FloatTensor(4).shape, m.LongTensor([3])


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("parametrised", [False, True])
def test_a_normed_weight_is_copied_and_removed(name, parametrised, copier):
    source = nn.utils.parametrizations if parametrised else nn.utils
    layer, x = getattr(source, name)(nn.Linear(3, 4)).eval(), pycnn.randn(2, 3)
    twin = copier(layer)
    assert_same_state(twin, layer)
    if parametrised:
        nn.utils.parametrize.remove_parametrizations(twin, "weight")
    else:
        getattr(nn.utils, f"remove_{name}")(twin)
    assert type(twin) is nn.Linear and set(twin.state_dict()) == {"weight", "bias"}
    assert_close(twin(x), layer(x))


def test_autocast_is_for_one_type_of_device():
    pytest.importorskip("cuda.bindings", reason="the simulator needs NVRTC")
    layers = {device: nn.Linear(8, 8, device=device) for device in ("cpu", "sim")}

    def types():
        return [layer(pycnn.ones(2, 8, device=name)).dtype for name, layer in layers.items()]

    with pycnn.autocast("cuda", pycnn.bfloat16):
        assert types() == [pycnn.float32, pycnn.bfloat16]
        with pycnn.autocast("cuda", enabled=False):
            assert types() == [pycnn.float32] * 2
    assert pycnn.autocast("cpu")(types)()[1] == pycnn.float32
    assert pycnn.cuda.amp.autocast()(types)() == [pycnn.float32, pycnn.float16]


@pytest.mark.parametrize(
    "name", ["jit.script", "fx.symbolic_trace", "onnx", "nn.LSTM", "nn.parallel.data_parallel"]
)
def test_other_tooling_points_to_the_back_end(name):
    module, _, attribute = f"pycnn.{name}".rpartition(".")
    with pytest.raises(AttributeError, match='backend="pycnn"'):
        getattr(import_module(module), attribute)


def test_a_whole_module_is_saved_as_its_state(tmp_path):
    layer = nn.Linear(2, 3)
    pycnn.save(layer, tmp_path / "model.pth")
    np.testing.assert_array_equal(pycnn.load(tmp_path / "model.pth")["bias"], layer.bias.detach())

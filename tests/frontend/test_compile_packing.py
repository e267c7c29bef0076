"""Compiled inference packs its weights once, and again after any change to them."""

import numpy as np
import pytest

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim
from pycnn.backends import get_device
from pycnn.backends.cpu.packing import _independent
from pycnn.compile.packing import Packed


def net():
    pycnn.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.Conv2d(16, 16, 3, padding=1, algorithm="winograd"),
        nn.BatchNorm2d(16),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.ConvTranspose2d(16, 4, 3, stride=2, algorithm="direct"),
    ).to("cpu")


def images(count=2):
    return pycnn.rand(count, 3, 15, 15, device="cpu")


@pytest.fixture
def packings(monkeypatch):
    """Each packing that is run."""
    cpu, done = get_device("cpu"), []
    run = cpu.run

    def counting(problem, *buffers):
        done.extend([problem] * (getattr(problem, "original", 0) is None))
        run(problem, *buffers)

    monkeypatch.setitem(vars(cpu), "run", counting)
    return done


def test_weights_are_packed_once_for_all_calls_and_batch_sizes(packings):
    model = pycnn.compile(net().eval())
    with pycnn.no_grad():
        for count in (2, 2, 2, 3, 3, 3, 2):
            model(images(count))
    assert len(packings) == 4
    kernels = [each.kernel for row in model.plan().rows for each in row.plan.launches]
    assert kernels and not any("pack" in name or "weights" in name for name in kernels)


def test_weights_in_training_are_not_kept_packed(monkeypatch):
    monkeypatch.delattr(Packed, "__init__")
    model = pycnn.compile(net())
    for _ in range(3):
        model(images()).sum().backward()
    assert model[0].weight.grad is not None


def trained(wrap):
    def start(model):
        optimiser, x = optim.SGD(model.parameters(), 0.1), images()

        @wrap
        def step():
            optimiser.zero_grad()
            model.train()(x).square().mean().backward()
            optimiser.step()
            model.eval()

        return pycnn.enable_grad(step)

    return start


def held_by_numpy(model):
    arrays = [each.detach().numpy() for each in model.parameters()]
    return lambda: [np.multiply(each, 1.5, out=each) for each in arrays]


def each_tensor(change):
    return lambda model: (
        lambda: [change(each) for each in (*model.parameters(), model[2].running_var)]
    )


CHANGES = {
    "in_place": each_tensor(lambda w: w.mul_(1.5)),
    "data": each_tensor(lambda w: w.data.mul_(1.5)),
    "new_data": each_tensor(lambda w: setattr(w, "data", w * 1.5)),
    "view": each_tensor(lambda w: w[1:].mul_(1.5)),
    "numpy": each_tensor(lambda w: np.copyto(w.detach().numpy(), w.detach().numpy() * 1.5)),
    "held_by_numpy": held_by_numpy,
    "statistics": lambda model: lambda: model[2].running_var.mul_(4),
    "load": lambda m: lambda: m.load_state_dict({k: v + v for k, v in m.state_dict().items()}),
    "optimiser": trained(lambda step: step),
    "compiled_step": trained(pycnn.compile),
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CHANGES)
def test_packed_weights_are_never_stale(name, precision):
    model, x = net().eval(), images()
    compiled = pycnn.compile(model)
    with pycnn.no_grad(), pycnn.precision(precision):
        for _ in range(4):
            before = compiled(x)
        change = CHANGES[name](model)
        for _ in range(4):
            change()
            expected = model(x).float()
            error = F.l1_loss(compiled(x).float(), expected).item()
            assert error < F.l1_loss(before.float(), expected).item() / 4
            assert error <= expected.abs().mean().item() * (
                1e-4 if precision == "float32" else 2e-2
            )
            before = compiled(x)


R, W = False, True
USES = {  # what each launch reads and writes, and those that may run ahead
    "chain": ([{"w": R, "a": W}, {"a": R, "b": W}, {"x": R, "b": R, "y": W}], [0, 1]),
    "scratch_used_twice": ([{"w": R, "a": W}, {"a": R, "y": W}] * 2, []),
    "scratch_changed_later": ([{"w": R, "a": W}, {"a": R, "b": W}, {"x": R, "a": W}], []),
    "made_from_images": ([{"x": R, "a": W}, {"a": R, "b": W}, {"b": R, "y": W}], []),
}


@pytest.mark.parametrize("name", USES)
def test_which_launches_may_run_ahead(name):
    uses, expected = USES[name]
    assert _independent(uses, {"w"}, {"a", "b"}) == expected

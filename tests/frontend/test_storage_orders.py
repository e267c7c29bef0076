"""Feature maps of every rank pass between layers as they lie, and still behave as PyTorch's do."""

import copy

import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state
from peers import optional

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim
from pycnn.backends import get_device
from pycnn.problems import Map, View

torch = optional("torch")


class Block(nn.Module):
    def __init__(self, conv, norm):
        super().__init__()
        self.first, self.second = conv(8, 8, 3, padding=1), conv(16, 8, 3, padding=1)
        self.norms = nn.ModuleList([norm(8), nn.GroupNorm(2, 8)])

    def forward(self, x):
        y = F.dropout(F.relu(self.norms[0](self.first(x)), inplace=True), 0.1)
        y = self.norms[1](self.second(pycnn.cat([x, y], 1)))
        y += x
        return F.silu(y) * y.mean(list(range(2, y.ndim)), keepdim=True).sigmoid()


def resnet(count):
    conv, norm, pool, last = (
        getattr(nn, f"{name}{count}d")
        for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
    )
    body = conv(1, 8, 3, padding=1), Block(conv, norm), pool(2), Block(conv, norm)
    return nn.Sequential(*body, last(1), nn.Flatten(), nn.Linear(8, 2))


def transposed_sizes(monkeypatch, work):
    """The sizes of the Maps that read or write across their innermost dimension."""
    cpu, sizes = get_device("cpu"), []

    def noted(problem, *buffers, run=cpu.run):
        if isinstance(problem, Map):
            views = [each for each in (*problem.args, problem.result) if isinstance(each, View)]
            if any(view.strides[-1] > 1 for view in views):
                sizes.append(int(np.prod(problem.shape)))
        run(problem, *buffers)

    monkeypatch.setattr(cpu, "run", noted)
    work()
    return sizes


@pytest.mark.parametrize("size", [(64,), (6, 6, 6)])
def test_a_resnet_transposes_nothing(size, monkeypatch):
    model = resnet(len(size))
    x = model[0](pycnn.randn(32, 1, *size)).detach().requires_grad_()
    model = copy.deepcopy(model[1:]).double().float()
    optimiser = optim.Adam(model.parameters())

    def step():
        model(x).sum().backward()
        optimiser.step()

    step()
    optimiser.load_state_dict(optimiser.state_dict())
    assert transposed_sizes(monkeypatch, step) == []
    assert transposed_sizes(monkeypatch, lambda: model(pycnn.randn(x.shape)))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("count", [1, 3])
def test_filters_train_as_in_torch(name, count, rng, tmp_path):
    ours, theirs = (getattr(m.nn, f"Conv{count}d")(3, 4, 2) for m in (pycnn, torch))
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    x = rng.standard_normal((2, 3, *[4] * count), np.float32)
    for m, layer in ((pycnn, ours), (torch, theirs)):
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimiser = getattr(m.optim, name)(layer.parameters(), 0.01, **options)
        for step in range(4):
            optimiser.zero_grad()
            # A retained graph gives gradients that are stored in another order.
            layer(m.tensor(x)).square().mean().backward(retain_graph=step == 2)
            m.nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
            optimiser.step()
            m.save(optimiser.state_dict(), tmp_path / "state")
            optimiser.load_state_dict(m.load(tmp_path / "state"))
    assert_same_state(ours, theirs)


def test_convnext_transposes_nothing(monkeypatch):
    model, x = pycnn.models.create("convnext_tiny").stages[0], pycnn.randn(2, 96, 5, 4)
    assert transposed_sizes(monkeypatch, lambda: model(x).sum().backward()) == []


@pytest.mark.parametrize("size", [(16,), (4, 4, 4)])
def test_a_resnet_learns_which_way_a_ramp_runs(size):
    pycnn.manual_seed(0)
    model, y = resnet(len(size)), pycnn.randint(2, (32,))
    ramp = pycnn.linspace(-2, 2, size[0]).view(-1, *[1] * len(size[1:]))
    x = pycnn.randn(32, 1, *size) * 0.3 + ramp * (2 * y - 1).view(-1, 1, *[1] * len(size))
    optimiser = optim.Adam(model.parameters(), 1e-2, fused=True)

    @pycnn.compile
    def step():
        optimiser.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimiser.step()
        return loss

    assert [step().item() for _ in range(40)][-1] < 0.1 and step.recordings == 1


def written(x, other):
    y = x * 2
    y[:, 1:].mul_(other[:, 1:])
    y.transpose(1, -1)[0] = 3
    return y


STEPS = [
    lambda m, x, other: x + other,
    lambda m, x, other: other.tanh() * x.sigmoid(),
    lambda m, x, other: m.cat([x, other], 1)[:, 1 : 1 + x.shape[1]],
    lambda m, x, other: m.nn.functional.pad(x, (1, -1)),
    lambda m, x, other: x - x.amax(1, True) + x.mean((0, -1), True) + x.sum(0),
    lambda m, x, other: x.softmax(1) + x.flip(-1),
    lambda m, x, other: x.transpose(1, -1).contiguous().transpose(1, -1),
    lambda m, x, other: x.flatten(1).roll(1, 1).reshape(x.shape),
    lambda m, x, other: x.double().clone().float().contiguous(),
    lambda m, x, other: x[:, :1].expand_as(x) * other,
    lambda m, x, other: m.nn.functional.layer_norm(x, x.shape[-1:]),
    lambda m, x, other: m.nn.functional.group_norm(x.movedim(1, -1), 1).movedim(-1, 1),
    lambda m, x, other: m.nn.functional.interpolate(x, x.shape[2:]),
    lambda m, x, other: written(x, other),
]


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (2, 4, 3, 1, 5)])
def test_any_chain_of_ops_matches_torch(shape, rng):
    for _ in range(40):
        values, dy = rng.standard_normal((2, *shape), np.float32)
        chosen, found = rng.integers(len(STEPS), size=(5, 2)), []
        for m in (pycnn, torch):
            made = [m.tensor(values, requires_grad=True)]
            for step, other in chosen:
                made.append(STEPS[step](m, made[-1], made[other % len(made)]))
            made[-1].backward(m.tensor(dy))
            found.append([*made, made[0].grad])
        for got, expected in zip(*found, strict=True):
            np.testing.assert_allclose(got.detach().numpy(), expected.detach(), 1e-3, 1e-3)
        assert_close(found[0][-2].tolist(), found[1][-2].tolist(), 1e-3)

"""Random functions whose arguments are views of each other, of their state and of arrays."""

import random

import numpy as np
import pytest

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim

CALLS = 9
VIEWS = [
    lambda x: x,
    lambda x: x[1:3],
    lambda x: x[2:4],
    lambda x: x[::2],
    lambda x: x[:2].transpose(2, 3),
    lambda x: x.detach()[:2],
]


def ops_on(outside, conv, norm):
    return [
        lambda v, a, b: v + a[:2],
        lambda v, a, b: v * b[:2],
        lambda v, a, b: v + a.sum(),
        lambda v, a, b: v - outside,
        lambda v, a, b: (a[:2].mul_(0.9), v)[1],
        lambda v, a, b: (b.add_(0.1), v)[1],
        lambda v, a, b: (outside.mul_(0.5), v)[1],
        lambda v, a, b: (outside.copy_(v.detach()), v)[1],
        lambda v, a, b: conv(v),
        lambda v, a, b: norm(v).relu(),
        lambda v, a, b: v.transpose(2, 3),
        lambda v, a, b: v.clone().mul_(2),
        lambda v, a, b: v.reshape(2, -1).tanh().reshape(v.shape),
        lambda v, a, b: F.dropout(v),
    ]


def history(seed, device, wrap):
    """All the values after each call, until an op refuses a tensor that was changed in place."""
    chance = random.Random(seed)
    pycnn.manual_seed(seed)
    array = np.random.default_rng(seed).random((4, 2, 3, 3), np.float32)
    bases = [each.to(device) for each in (*pycnn.rand(2, 4, 2, 3, 3), pycnn.from_numpy(array))]
    conv, norm = model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)).to(device)
    optimiser = optim.SGD(model.parameters(), 0.01, momentum=0.5)
    outside = chance.choice([bases[0][:2], bases[1][:2].clone(), bases[2][2:]])
    ops = chance.choices(ops_on(outside, conv, norm), k=chance.randint(1, 5))
    mode = chance.choice(["step", "accumulate", "backward outside", "no backward"])

    @wrap
    def function(a, b):
        v = a[:2] * 1
        for op in ops:
            v = op(v, a, b)
        if not v.requires_grad or "backward" in mode:
            return v
        v.square().mean().backward()
        if mode == "step":
            optimiser.step()
            optimiser.zero_grad()
        return v.detach()

    def argument():
        return chance.choice(VIEWS), chance.choice(bases)

    def swap_argument():
        arguments[chance.randrange(2)] = argument()

    arguments, seen = [argument(), argument()], []
    changes = [swap_argument, optimiser.zero_grad, model.eval, model.train, lambda: array.fill(0.5)]
    for _ in range(CALLS):
        if chance.random() < 0.5:
            chance.choice(changes)()
        try:
            y = function(*(view(base) for view, base in arguments))
            if mode == "backward outside" and y.requires_grad:
                y.sum().backward()
                optimiser.step()
        except RuntimeError:
            break
        grads = (each.grad for each in conv.parameters() if each.grad is not None)
        tensors = y, *bases, outside, conv.weight, norm.running_mean, *grads
        seen.append(np.concatenate([np.ravel(each.tolist()) for each in tensors]))
    return seen, function


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("cpu", range(120)),
        ("sim", range(120, 124)),
        pytest.param("cpu", range(1000, 3000), marks=pytest.mark.exhaustive),
    ],
)
def test_random_aliasing_matches_eager(device, seeds):
    replayed = 0
    for seed in seeds:
        expected, _ = history(seed, device, lambda function: function)
        got, function = history(seed, device, pycnn.compile)
        # A fused backward pass has copies of its arguments, and so may go on where eager stops.
        assert len(got) >= len(expected), f"seed {seed}"
        for a, b in zip(got, expected, strict=False):
            np.testing.assert_allclose(a, b, 2e-3, 2e-3, err_msg=f"seed {seed}")
        replayed += function.traces < len(got)
    assert replayed >= len(seeds) / 4

"""Gradients of gradients."""

import numpy as np
import pytest
from frontend_helpers import assert_close, assert_same_state, leaf
from peers import optional

import pycnn
from pycnn import nn
from pycnn.autograd import GradcheckError, grad, gradgradcheck
from pycnn.core import tape
from pycnn.core.primitives import activations, base, elementwise, views
from pycnn.nn.gradient_checks import GRADIENT_CHECKS, check_gradient

torch = optional("torch")


@pytest.mark.parametrize("name", GRADIENT_CHECKS)
def test_second_derivative_by_finite_differences(name):
    check_gradient(name, "cpu", order=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", GRADIENT_CHECKS)
def test_second_derivative_on_each_device(name, device):
    check_gradient(name, device, order=2)


def test_the_checks_reach_every_gradient_in_the_table(monkeypatch):
    reached, pull = set(), base.Applied.pull

    def noted(node, *args):
        reached.update([node.backward, type(node.backward), getattr(node.backward, "op", None)])
        return pull(node, *args)

    monkeypatch.setattr(base.Applied, "pull", noted)
    for name in GRADIENT_CHECKS:
        check_gradient(name, "cpu", order=2)
    kinds = {kind for kind in base.PRIMITIVES if "backward" in vars(kind)}
    table = vars(elementwise) | vars(activations)
    rows = {op for op in table.values() if isinstance(op, elementwise.Op)}
    missed = (kinds | {op for op in rows if any(op.partials)}) - reached
    # These two need a second type or device; test_autograd.py has their test.
    assert missed == {elementwise.Cast, views.Transfer}


class Exp(pycnn.Function):
    @staticmethod
    def forward(ctx, x, detached):
        y, ctx.detached = x.exp(), detached
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        return dy * (y.detach() if ctx.detached else y), None


def test_a_function_is_differentiated_through_its_backward():
    x = leaf([0.5, -1], "cpu", float)
    assert gradgradcheck(Exp.apply, (x, False))
    with pytest.raises(GradcheckError):
        gradgradcheck(Exp.apply, (x, True))


def test_a_gradient_that_cannot_be_differentiated_raises():
    x = leaf([1], "cpu")
    y = x.detach()
    y.grad_fn = tape.Node("opaque", [x], lambda dy: [dy])
    with pytest.raises(RuntimeError, match="opaque: create_graph=True"):
        grad(y, x, create_graph=True)


def test_third_derivative():
    x = leaf(2, "cpu")
    y = x**4
    for expected in (32, 48, 48):
        (y,) = grad(y, x, create_graph=True)
        assert y.item() == pytest.approx(expected)


def critic(nn, norm):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3, padding=1, bias=not norm),
        nn.BatchNorm2d(6) if norm else nn.Identity(),
        nn.LeakyReLU(0.2),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 1),
    )


def wgan_gp_step(m, model):
    optimiser = m.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

    def step(real, fake, share):
        optimiser.zero_grad()
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        scores = model(mixed)
        (slopes,) = m.autograd.grad(scores, mixed, m.ones_like(scores), create_graph=True)
        penalty = ((slopes.view(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()
        loss = model(fake).mean() - model(real).mean() + 10 * penalty
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def check_wgan_gp(norm, compiled, device, steps):
    torch.manual_seed(0)
    ours, theirs, rng = critic(nn, norm), critic(torch.nn, norm), np.random.default_rng(0)
    ours.load_state_dict({k: pycnn.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    step, their_step = wgan_gp_step(pycnn, ours.to(device)), wgan_gp_step(torch, theirs)
    step = pycnn.compile(step) if compiled else step
    for _ in range(steps):
        batch = [*rng.standard_normal((2, 4, 3, 8, 8), np.float32), rng.random((4, 1, 1, 1), "f")]
        loss = step(*(pycnn.tensor(each, device=device) for each in batch))
        assert_close(loss, their_step(*map(torch.tensor, batch)), 1e-4)
    assert_same_state(ours, theirs, 1e-4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("norm", [False, True])
def test_wgan_gp_matches_torch(norm, compiled):
    check_wgan_gp(norm, compiled, "cpu", 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("compiled", [False, True])
def test_wgan_gp_on_each_device(compiled, device):
    check_wgan_gp(True, compiled, device, 2)

import threading
import weakref

import numpy as np
import pytest
from frontend_helpers import assert_close, leaf

import pycnn
import pycnn.nn.functional as F
from pycnn import nn
from pycnn.autograd import GradcheckError, grad
from pycnn.nn.gradient_checks import GRADIENT_CHECKS, check_gradient
from pycnn.problems import ConvDgrad, ConvWgrad, Map, Scatter


@pytest.mark.parametrize("name", GRADIENT_CHECKS)
def test_gradient_by_finite_differences(name, device):
    check_gradient(name, device, fast_mode=device.type != "cpu")


class Cube(pycnn.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.save_for_backward(x)
        ctx.error = error
        return x**3

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return 3 * x * x * dy * ctx.error, None


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("error", [1.001, 0.999, np.nan])
@pytest.mark.parametrize("where", [slice(None), 5])
def test_gradcheck_finds_a_wrong_gradient(error, where, fast_mode, rng):
    x, factors = leaf(rng.uniform(1, 2, 12), "cpu", np.float64), pycnn.ones(12).double()
    before = x.numpy().copy()
    assert pycnn.gradcheck(Cube.apply, (x, factors), fast_mode=fast_mode)
    factors[where] = error
    with pytest.raises(GradcheckError, match="input 0 is wrong"):
        pycnn.gradcheck(Cube.apply, (x, factors), fast_mode=fast_mode)
    assert not pycnn.gradcheck(Cube.apply, (x, factors), raise_exception=False)
    assert x.grad is None
    assert_close(x, before, 0)


def test_gradcheck_finds_a_lost_gradient():
    assert not pycnn.gradcheck(
        lambda x: x.detach() * 2, leaf([1], "cpu", float), raise_exception=False
    )


def test_gradcheck_reaches_a_modules_parameters():
    layer, x = nn.Linear(3, 2).double(), pycnn.randn(4, 3).double()
    assert pycnn.gradcheck(lambda *_: layer(x).tanh(), list(layer.parameters()))


def test_gradcheck_needs_float64():
    with pytest.raises(ValueError, match="float64"):
        pycnn.gradcheck(pycnn.exp, leaf([1], "cpu"))


class SumAndProduct(pycnn.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a + b, a.argmax(), a * b

    @staticmethod
    def backward(ctx, of_sum, _, of_product):
        a, b = ctx.saved_tensors
        return of_sum + of_product * b, of_sum + of_product * a


def test_function_with_several_outputs():
    inputs = leaf([1, 2], "cpu", float), leaf([3, 5], "cpu", float)
    assert pycnn.gradcheck(SumAndProduct.apply, inputs)
    assert pycnn.gradcheck(lambda a, b: SumAndProduct.apply(a, b)[2], inputs)


@pytest.mark.parametrize(
    ("backward", "message"),
    [(lambda ctx, dy: (dy, dy), "returned 2 values"), (lambda ctx, dy: dy[0], r"shape \(2,\)")],
)
def test_function_with_a_misshapen_gradient(backward, message):
    methods = {"forward": staticmethod(lambda ctx, x: x), "backward": staticmethod(backward)}
    with pytest.raises(RuntimeError, match=message):
        type("Wrong", (pycnn.Function,), methods).apply(leaf([1, 2], "cpu")).sum().backward()


def test_function_notices_a_changed_input():
    x = leaf([1], "cpu")
    y = Cube.apply(x, 1)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"Cube: .* changed in place"):
        y.backward()


def test_gradients_never_share_memory():
    a, b, given = leaf([1], "cpu"), leaf([1], "cpu"), pycnn.tensor([2.0])
    ((a + b) * 1).backward(given)
    a.grad.mul_(5)
    (a + b).backward(given)
    assert (a.grad.item(), b.grad.item()) == (12, 4)

    c = leaf(1, "cpu")
    for expected in (1, 2, 3):
        c.backward()
        assert c.grad.item() == expected
    d = leaf([1], "cpu")
    d.backward(given)
    d.grad.zero_()
    assert given.item() == 2


def test_a_retained_graph_gives_the_same_gradient_again():
    x = leaf([[0, 0]], "cpu")
    loss = F.cross_entropy(x, pycnn.tensor([0]))
    for _ in range(3):
        loss.backward(retain_graph=True)
    assert_close(x.grad, [[-1.5, 1.5]])


def test_grad_of_an_intermediate_value():
    x = leaf(2, "cpu")
    h = x * 3
    assert [each.item() for each in grad(h * h + h, [h, x])] == [13, 39]
    assert x.grad is None


def test_only_the_work_asked_for_is_done(monkeypatch):
    device, problems = pycnn.device("cpu"), []
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
    loss = F.cross_entropy(model(pycnn.ones(2, 3)), pycnn.tensor([0, 1]))
    run = device.run
    monkeypatch.setattr(device, "run", lambda p, *buffers: (problems.append(p), run(p, *buffers)))
    loss.backward()
    assert [type(problem) for problem in problems] == [ConvDgrad, ConvWgrad]
    assert not any(isinstance(problem, Map) for problem in problems)


def test_backward_frees_what_was_saved():
    hidden = leaf([1, 2], "cpu").exp()
    saved, loss = weakref.ref(hidden.storage), hidden.sum()
    del hidden
    assert saved() is not None
    loss.backward()
    assert saved() is None


def test_an_unneeded_value_may_change():
    x = leaf([1], "cpu")
    h = x * 1
    y = h * 2
    h += 1
    (y + h).backward()
    assert x.grad.item() == 3


@pytest.mark.parametrize("mode", [pycnn.no_grad, pycnn.inference_mode])
def test_a_mode_decorates_with_or_without_brackets(mode):
    assert not mode(pycnn.is_grad_enabled)() and not mode()(pycnn.is_grad_enabled)()
    assert pycnn.is_grad_enabled()


def test_no_grad_holds_while_a_generator_runs():
    seen = []

    @pycnn.no_grad()
    def modes():
        try:
            seen.append((yield pycnn.is_grad_enabled()))
            yield pycnn.is_grad_enabled()
        finally:
            seen.append(pycnn.is_grad_enabled())

    generator = modes()
    assert (next(generator), pycnn.is_grad_enabled(), generator.send(7)) == (False, True, False)
    generator.close()
    assert seen == [7, False] and pycnn.is_grad_enabled()


def test_the_gradient_of_indexing_is_one_scatter_add(monkeypatch):
    device, problems, n = pycnn.device("cpu"), [], 8192
    z, labels = pycnn.zeros(n, 10, requires_grad=True), pycnn.arange(n).clamp(max=9)
    picked = z[pycnn.arange(n), labels]
    seed, run = pycnn.ones(n), device.run
    monkeypatch.setattr(device, "run", lambda p, *buffers: (problems.append(p), run(p, *buffers)))
    picked.backward(seed)
    assert [(type(each), each.accumulate) for each in problems] == [(Scatter, True)]
    assert z.grad.sum(0).tolist() == [1] * 9 + [n - 9]


def test_grad_skips_the_weights_that_it_was_not_asked_about(monkeypatch):
    device, problems, x = pycnn.device("cpu"), [], leaf([[1, 2]], "cpu")
    y, run = nn.Linear(2, 1)(x), device.run
    monkeypatch.setattr(device, "run", lambda p, *buffers: (problems.append(p), run(p, *buffers)))
    grad(y, x)
    assert ConvDgrad in map(type, problems) and ConvWgrad not in map(type, problems)


def test_a_functions_view_of_its_input_cannot_be_changed():
    methods = {"forward": staticmethod(lambda ctx, x: x), "backward": staticmethod(lambda _, g: -g)}
    reversed_gradient = type("Reversed", (pycnn.Function,), methods).apply(leaf([1], "cpu") * 1)
    with pytest.raises(RuntimeError, match="by a Function"):
        reversed_gradient.relu_()


def test_modes_belong_to_their_thread():
    x, seen = leaf([1], "cpu"), []
    with pycnn.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        assert not (x * 2).requires_grad
    assert seen == [True]
    assert not pycnn.no_grad()(lambda: x * 2)().requires_grad


def test_gradient_crosses_devices_and_types(device):
    x = leaf([1, 2], "cpu")
    (x.to(device, pycnn.float64) * 3).sum().backward()
    assert (x.grad.tolist(), x.grad.dtype, x.grad.device) == ([3, 3], x.dtype, x.device)

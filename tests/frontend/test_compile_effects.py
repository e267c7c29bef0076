"""A compiled function still does all that it does to its arguments and on the host."""

import contextlib
import io
import math
from types import SimpleNamespace

import numpy as np
import pytest
from frontend_helpers import both, leaf

import pycnn
from pycnn import optim


def test_writes_to_containers_among_the_arguments():
    def add(x, totals, history):
        totals["loss"] = totals["loss"] + x.sum()
        history.append(len(history))
        return history

    def scenario(wrap):
        step, totals, history = wrap(add), {"loss": pycnn.zeros(())}, []
        same = [step(pycnn.ones(2), totals, history) is history for _ in range(4)]
        return same, totals["loss"].item(), history

    assert both(scenario).recordings == 1


def test_an_argument_that_the_function_also_reaches():
    def scenario(wrap):
        a, b = pycnn.ones(2), pycnn.zeros(2)
        step = wrap(lambda x: x.add_(1) * a + (x is a))
        return [step(x).tolist() for x in (a, a, a, b, b, b, a, a.detach(), a.view(2), b)]

    both(scenario)


def test_each_call_returns_its_own_objects():
    step = pycnn.compile(lambda x: ([x * 2], SimpleNamespace(y=x * 3)))
    results = [step(pycnn.tensor(value)) for value in range(4)]
    assert [(a[0].item(), b.y.item()) for a, b in results] == [(0, 0), (2, 3), (4, 6), (6, 9)]


def test_memory_shared_with_numpy_is_used_in_order():
    def scenario(wrap):
        array, other = np.ones(2, np.float32), np.ones(2, np.float32)
        outside = pycnn.from_numpy(other)

        def function(x):
            first = x * outside
            array[:] += 1
            other[:] += 1
            second = x * outside
            outside.mul_(2)
            return first, second, float(other[0])

        step = wrap(function)
        return [str(step(pycnn.from_numpy(array))) for _ in range(4)]

    both(scenario)


@pytest.mark.parametrize("call", ["print(1)", "print(*[1])", "[*map(print, [1])]"])
def test_printing_is_repeated(call, capsys):
    step = pycnn.compile(eval(f"lambda x: ({call}, x * 2)[1]"))
    for _ in range(5):
        step(pycnn.ones(1))
    assert capsys.readouterr().out == "1\n" * 5


def test_a_print_that_is_switched_off_does_not_prevent_replays(capsys):
    options = SimpleNamespace(verbose=False)
    step = pycnn.compile(lambda x: (options.verbose and print("on"), x * math.sqrt(4))[1])
    for options.verbose in [False] * 4 + [True] * 3:
        step(pycnn.ones(1))
    assert capsys.readouterr().out == "on\n" * 3 and step.traces == 5


@pytest.mark.parametrize("kept", [True, False])
def test_a_hook_or_retained_gradient_on_an_argument(kept):
    def double(gradient):
        return gradient * 2

    def scenario(wrap):
        step = wrap(lambda h: (h.retain_grad() if kept else h.register_hook(double), h * 3)[1])
        w, seen = pycnn.ones(1, requires_grad=True), []
        for _ in range(5):
            step(h := w * 2).sum().backward()
            seen.append((h if kept else w).grad.item())
        return seen

    both(scenario)


HOST_ACTIONS = {
    "item": lambda loss: loss.item(),
    "branch": lambda loss: 1 if loss > 0.5 else 0,
    "print": lambda loss: print(loss, file=io.StringIO()),
    "numpy": lambda loss: loss.detach().numpy().tolist(),
    "upload": lambda loss: (loss + pycnn.tensor(np.ones(1), loss.dtype, loss.device)).tolist(),
    "other_device": lambda loss: loss.detach().to("cpu").add(1).tolist(),
    "exception": lambda loss: 1 / 0,
}


@pytest.mark.parametrize("name", HOST_ACTIONS)
@pytest.mark.parametrize("early", [False, True])
def test_what_cannot_be_recorded_just_happens(device, name, early):
    def scenario(wrap):
        w, seen = leaf([1], device), []
        optimiser = optim.SGD([w], 0.25)
        scheduler = optim.lr_scheduler.ExponentialLR(optimiser, 0.5)

        @wrap
        def step():
            optimiser.zero_grad()
            loss = (w * w).sum()
            found = early and HOST_ACTIONS[name](loss)
            loss.backward()
            optimiser.step()
            scheduler.step()
            return found if early else HOST_ACTIONS[name](loss)

        for _ in range(4):
            with contextlib.suppress(ZeroDivisionError):
                seen.append(step())
        return seen, w.item(), scheduler.get_last_lr()

    assert both(scenario).recordings <= 3

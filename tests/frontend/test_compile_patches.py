"""A compiled function follows changes to classes, to modules and to pycnn itself."""

import abc
import copy

import pytest
from frontend_helpers import Box, both

import pycnn
import pycnn.nn.functional as F
from pycnn import nn


def test_a_patch_of_pycnn_takes_effect(monkeypatch):
    model, x = pycnn.compile(nn.Sequential(nn.ReLU())), -pycnn.ones(1)
    assert [model(x).item() for _ in range(3)] == [0] * 3
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: x * 2)
    assert [model(x).item() for _ in range(3)] == [-2] * 3
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x * 3)
    assert model(x).item() == -3


PATCHES = {
    "method": (pycnn.Tensor, "sum", lambda self: self * 5),
    "operator": (pycnn.Tensor, "__mul__", lambda self, other: self + other),
    "private method": (nn.Conv2d, "_conv_forward", lambda self, x, weight, bias: x),
    "new override": (nn.Tanh, "__call__", lambda self, x: x),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_of_a_class_comes_and_goes(name, monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Tanh()), pycnn.ones(1, 1, 1, 1)

    def scenario(wrap):
        step, seen = wrap(pycnn.no_grad()(lambda x: model(x).sum() * 3)), []
        for change in (lambda: monkeypatch.setattr(*PATCHES[name]), monkeypatch.undo, list):
            seen += [round(step(x).item(), 4) for _ in range(3)]
            change()
        assert seen[2] != seen[3]
        return seen

    both(scenario)


def test_a_layer_that_changes_its_class():
    layer, x = nn.ReLU(), -pycnn.ones(1)
    step = pycnn.compile(lambda x: layer(x))
    for kind in (nn.Tanh, nn.Sigmoid, nn.Tanh):
        layer.__class__ = kind
        assert [step(x).item() for _ in range(3)] == [layer(x).item()] * 3


def test_a_class_that_is_renamed_or_registered():
    def scenario(wrap):
        kind, family = type("A", (), {}), abc.ABCMeta("Family", (), {})
        step, seen = wrap(lambda x: x * len(kind.__name__) + issubclass(kind, family)), []
        for change in (
            lambda: setattr(kind, "__name__", "AAA"),
            lambda: family.register(kind),
            list,
        ):
            seen += [step(pycnn.ones(1)).item() for _ in range(4)]
            change()
        return seen

    both(scenario)


def test_a_compiled_method_is_overridden_and_copied_as_any_other():
    def scenario(wrap):
        class Base(Box):
            @wrap
            def scaled(self, x):
                return x * self.value

        class Derived(Base):
            def scaled(self, x):
                return super().scaled(x) + 1

        class Slotted:
            __slots__ = ()
            scaled = wrap(lambda self, x: x * 7)

        first, x = Derived(2), pycnn.ones(1)
        seen = [first.scaled(x).item() for _ in range(4)]
        second = copy.copy(first)
        second.put(5)
        return seen + [each.scaled(x).item() for each in (second, first, Slotted())]

    both(scenario)


@pytest.mark.parametrize("table", ["_modules", "_parameters", "_buffers"])
def test_a_key_renamed_in_a_table(table):
    class Renamed(nn.Module):
        def forward(self, x):
            return x * (2 if hasattr(self, "first") else 3)

    model, x = Renamed(), pycnn.ones(1)
    members = getattr(model, table)
    members["first"] = nn.ReLU() if table == "_modules" else nn.Parameter(x)
    compiled = pycnn.compile(model)
    assert [compiled(x).item() for _ in range(3)] == [2] * 3
    assert compiled.traces == 2
    members["second"] = members.pop("first")
    assert compiled(x).item() == 3


@pytest.mark.parametrize("owner", [pycnn, nn.ReLU])
def test_a_value_kept_on_pycnn_and_looked_up_by_name(owner, monkeypatch):
    name, x = "gain", pycnn.ones(1)
    step = pycnn.compile(lambda x: x * getattr(owner, name))
    for gain in (2, 3):
        monkeypatch.setattr(owner, name, gain, raising=False)
        assert [step(x).item() for _ in range(3)] == [gain] * 3

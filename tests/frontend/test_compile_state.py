"""However a function reaches or changes Python's state, compiling it changes nothing."""

import abc
import collections
import contextlib
import copy
import cProfile
import dataclasses
import enum
import functools
import gc
import io
import itertools
import math
import operator
import os
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from frontend_helpers import leaf

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim
from pycnn.compile.observer import Observer

# A place holds a value. It gives a function that reads it, and one that writes it.
PLACES = {}
# Those in which no proof can be expected, so that the function's Python always runs.
OPAQUE = set()


def place(make=None, opaque=False):
    if make is None:
        return functools.partial(place, opaque=opaque)
    PLACES[make.__name__] = make
    OPAQUE.update([make.__name__] * opaque)
    return make


class Box:
    def __init__(self, value):
        self.value = value

    def put(self, value):
        self.value = value


def in_module(source, value):
    module = types.ModuleType("settings")
    module.VALUE = value
    exec(source + "\ndef write(value):\n    global VALUE\n    VALUE = value", vars(module))
    return module


@place
def closure(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


@place
def global_variable(value):
    module = in_module("def read(): return VALUE", value)
    return module.read, module.write


@place
def module_attribute(value):
    module = in_module("", value)
    return lambda: module.VALUE, module.write


@place(opaque=True)
def globals_by_name(value):
    module = in_module("def read(): return globals()['VAL' + 'UE']", value)
    return module.read, module.write


@place(opaque=True)
def evaluated(value):
    module = in_module("def read(): return eval('VALUE')", value)
    return module.read, module.write


@place
def nested_namespace(value):
    config = SimpleNamespace(loss=SimpleNamespace(weight=value))
    return lambda: config.loss.weight, lambda new: setattr(config.loss, "weight", new)


@place
def attribute(value):
    box = Box(value)
    return lambda: box.value, box.put


@place
def computed_attribute(value):
    box, name = Box(value), "VALUE".lower()
    return lambda: getattr(box, name), box.put


@place
def constant_lookup(value):
    box = Box(value)
    return lambda: getattr(box, "value", None), box.put


@place
def lookup_on_self(value):
    class Owner(Box):
        def get(self, name="VALUE"):
            return getattr(self, name.lower())

    owner = Owner(value)
    return owner.get, owner.put


@place
def lookup_on_rebound_self(value):
    def read(self=None, name="value"):
        self = box
        return getattr(self, name)

    box = Box(value)
    return read, box.put


@place(opaque=True)
def lookup_by_another_name(value):
    box, fetch = Box(value), getattr
    return lambda: fetch(box, "value"), box.put


@place
def format_field(value):
    box = Box(value)
    return lambda: float("{0.value}".format(box)), box.put  # noqa: UP030, UP032


@place
def added_attribute(value):
    owner = nn.Parameter(pycnn.ones(1))
    return lambda: getattr(owner, "gain", value), lambda new: setattr(owner, "gain", new)


@place
def item_moved_between_lists(value):
    first, second = [], [value]

    def write(new):
        source, target = (first, second) if first else (second, first)
        target.append(source.pop())

    return lambda: first[0] * 2 if first else second[0], write


@place
def instance_dict(value):
    box = Box(value)
    return lambda: vars(box)["value"], box.put


@place
def matched(value):
    def read(box=Box(value)):  # noqa: B008
        match box:
            case Box(value=found):
                return found

    return read, read.__defaults__[0].put


@place(opaque=True)
def attribute_getter(value):
    box = Box(value)
    return functools.partial(operator.attrgetter("value"), box), box.put


@place
def class_attribute(value):
    class Base:
        shared = value

    child = type("Child", (Base,), {})()
    return lambda: child.shared, lambda new: setattr(Base, "shared", new)


@place
def shadowed_class_attribute(value):
    owner = type("Owner", (), {"shared": value})()
    return lambda: owner.shared, lambda new: setattr(owner, "shared", new)


@place
def swapped_class(value):
    owner = type("Owner", (), {"shared": value})()

    def write(new):
        owner.__class__ = type("Other", (), {"shared": new})

    return lambda: owner.shared, write


@place
def swapped_base(value):
    kind = type("Derived", (type("Base", (Box,), {"gain": value}),), {})
    box = kind(None)

    def write(new):
        kind.__bases__ = (type("Base", (Box,), {"gain": new}),)

    return lambda: box.gain, write


@place
def swapped_dict(value):
    box = Box(value)
    return lambda: box.value, lambda new: setattr(box, "__dict__", {"value": new})


@place(opaque=True)
def intercepted_attribute(value):
    table = {"value": value}
    box = type("Table", (), {"__getattribute__": lambda self, name: table[name]})()
    return lambda: box.value, lambda new: table.update(value=new)


@place
def option_beside_a_path(value):
    options = {"value": value, "folder": Path("runs")}
    return lambda: options["value"], lambda new: options.update(value=new)


@place
def slot(value):
    owner = dataclasses.make_dataclass("Owner", ["field"], slots=True)(value)
    return lambda: owner.field, lambda new: setattr(owner, "field", new)


@place
def inherited_property(value):
    class Base(Box):
        @property
        def seen(self):
            return self.value

    class Child(Base):
        @property
        def seen(self):
            return super().seen

    child = Child(value)
    return lambda: child.seen, child.put


@place
def missing_attribute(value):
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(rate=value)
    return lambda: config.rate, lambda new: config.update(rate=new)


@place
def overloaded_operator(value):
    owner = type("Owner", (Box,), {"__neg__": lambda self: self.value})(value)
    return lambda: -owner, owner.put


@place
def replaced_method(value):
    kind = type("Owner", (), {"get": lambda self: value})
    owner = kind()
    return lambda: owner.get(), lambda new: setattr(kind, "get", lambda self: new)


@place
def default_argument(value):
    def read(found=value):
        return found

    return read, lambda new: setattr(read, "__defaults__", (new,))


@place
def keyword_default(value):
    def read(*, found=value):
        return found

    return read, lambda new: read.__kwdefaults__.update(found=new)


@place
def function_attribute(value):
    def read():
        return read.found

    read.found = value
    return read, lambda new: setattr(read, "found", new)


@place
def partial_keyword(value):
    read = functools.partial(lambda found: found, found=value)
    return read, lambda new: read.keywords.update(found=new)


@place
def list_in_tuple(value):
    pair = collections.namedtuple("Pair", "name items")("a", [value])
    return lambda: pair.items[0], functools.partial(pair.items.__setitem__, 0)


@place
def dict_key(value):
    table = {value: None}
    return lambda: next(iter(table)), lambda new: (table.clear(), table.update({new: None}))


@place
def ordered_dict(value):
    table = collections.OrderedDict({value: 0})

    def write(new):
        table[new] = 0
        table.move_to_end(new, last=False)

    return lambda: next(iter(table)), write


@place
def set_member(value):
    members = {value}
    return lambda: [*members][0], lambda new: (members.clear(), members.add(new))  # noqa: RUF015


@place
def bound_c_method(value):
    items = collections.deque([value], maxlen=1)
    return functools.partial(items.copy().__class__.__getitem__, items, 0), items.append


@place
def enum_member(value):
    member = enum.Enum("Mode", "FAST").FAST
    member.weight = value
    return lambda: member.weight, lambda new: setattr(member, "weight", new)


@place
def layer_attribute(value):
    layers = nn.Sequential(nn.Identity())
    layers[0].extra = [value]
    return lambda: layers[0].extra[-1], layers[0].extra.append


@place
def optimiser_option(value):
    optimiser = optim.SGD([leaf([0], "cpu")])
    optimiser.param_groups[0]["extra"] = value
    group = optimiser.param_groups[0]
    return lambda: optimiser.param_groups[0]["extra"], lambda new: group.update(extra=new)


@place
def array_element(value):
    array = np.array([value], object if isinstance(value, pycnn.Tensor) else None)
    return lambda: (array * 1)[0], lambda new: array.__setitem__(0, new)


@place(opaque=True)
def large_array_element(value):
    array = np.full(10**5, value)
    return lambda: float(array[-1]), array.fill


@place
def environment(value):
    name = f"PYCNN_TEST_{id(token := Box(0))}"
    os.environ[name] = repr(value)
    weakref.finalize(token, os.environ.pop, name)
    return lambda: token and float(os.environ[name]), lambda new: os.environ.update(
        {name: repr(new)}
    )


@place(opaque=True)
def thread_local(value):
    local = threading.local()
    local.value = value
    return lambda: local.value, lambda new: setattr(local, "value", new)


@place(opaque=True)
def weak_reference(value):
    held = weakref.ref(box := Box(value))
    return lambda: held().value, box.put


@place(opaque=True)
def cached_function(value):
    box = Box(value)
    read = functools.cache(lambda: box.value)
    return read, lambda new: (box.put(new), read.cache_clear())


@place(opaque=True)
def endless_iterator(value):
    box = Box(value)
    values = map(operator.attrgetter("value"), itertools.repeat(box))

    def read():
        for found in values:  # which calls no function that a profile function could see
            return found

    return read, box.put


@place(opaque=True)
def generator(value):
    box = Box(value)
    values = (box.value + at % 2 for at in itertools.count())
    return lambda: next(values), box.put


@place(opaque=True)
def host_random(value):
    source = random.Random(value)
    return lambda: source.randint(1, 4) / 2, source.seed


@place(opaque=True)
def numpy_random(value):
    box = Box(np.random.default_rng(0))
    return lambda: box.value.integers(1, 5) / 2, lambda new: box.put(np.random.default_rng(1))


NUMBERS_ONLY = {"array_element", "large_array_element", "environment", "format_field"}
NUMBERS_ONLY |= {"host_random", "numpy_random"}


def through_hook(read, x):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, y: y * read())
    return layer


def through_backward(read, x):
    class Scale(pycnn.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: dy * read())

    return lambda x: pycnn.autograd.grad(Scale.apply(w := x.detach().requires_grad_()), w, x)[0]


def through_super(read, x):
    class Base(nn.Module):
        def forward(self, x):
            return x * read()

    class Child(Base):
        def forward(self, x):
            return super().forward(x)

    return nn.Sequential(Child())


def through_constructor(read, x):
    class Scaled:
        def __init__(self, x):
            self.y = x * read()

    return lambda x: Scaled(x).y


def through_context(read, x):
    @contextlib.contextmanager
    def scale():
        yield read()

    def use(x):
        with scale() as found:
            return x * found

    return use


# A route makes an op on x out of a way to read a value.
ROUTES = {
    "direct": lambda read, x: lambda x: x * read(),
    "list": lambda read, x: functools.partial(lambda x, calls: x * calls[0](), calls=[read]),
    "map": lambda read, x: lambda x: x * next(map(operator.call, [read])),
    "decorated": lambda read, x: pycnn.no_grad()(lambda x: x * read()),
    "compiled": lambda read, x: (lambda inner: lambda x: inner(x))(lambda x: x * read()),
    "branch": lambda read, x: lambda x: x * 3 if read() > 1 else x - 1,
    "hook": through_hook,
    "backward": through_backward,
    "super": through_super,
    "constructor": through_constructor,
    "context": through_context,
}


def both(scenario):
    """What a scenario sees compiled, which must be what it sees eagerly; and its last function."""
    made = []
    expected = scenario(lambda function: function)
    assert scenario(lambda function: made.append(pycnn.compile(function)) or made[-1]) == expected
    return made[-1]


@pytest.mark.parametrize("name", [name for name in PLACES if "moved" not in name])
def test_a_value_changed_between_calls(name):
    def scenario(wrap):
        read, write = PLACES[name](1.0)
        step, x, seen = wrap(lambda x: x * read()), pycnn.ones(2), []
        for value in (2.0, 0.5, 2.0):
            seen += [step(x).tolist() for _ in range(4)]
            write(value)
        return seen

    step = both(scenario)
    assert step.traces == (12 if name in OPAQUE else 6), step.doubt
    assert step.recordings <= 2


def test_an_item_moved_between_lists():
    read, write = item_moved_between_lists(1)
    step = pycnn.compile(lambda: pycnn.ones(1) * read())
    for expected in (1, 2, 1, 2):
        assert [step().item() for _ in range(3)] == [expected] * 3
        write(None)


@pytest.mark.parametrize("name", PLACES)
def test_a_value_changed_by_the_function(name):
    def scenario(wrap):
        read, write = PLACES[name](1.0)
        step = wrap(lambda x: (write(float(read()) + 1), x * 2)[1])
        return [(step(pycnn.ones(1)).item(), read()) for _ in range(5)]

    both(scenario)


def random_scenario(seed, device, wrap):
    chance, x = random.Random(seed), pycnn.ones(2, device=device)
    names = [name for name in PLACES if name not in OPAQUE or chance.random() < 0.3]
    places, ops, log = [], [], []

    def fresh(is_tensor):
        value = chance.choice([0.5, 1.0, 1.5, 2.0])
        return pycnn.tensor(value, device=device) if is_tensor else value

    for name in chance.sample(names, chance.randint(1, 3)):
        is_tensor = name not in NUMBERS_ONLY and chance.random() < 0.3
        read, write = PLACES[name](fresh(is_tensor))
        places.append((read, write, is_tensor))
        ops.append(ROUTES[chance.choice(list(ROUTES))](read, x))
    read, write, is_tensor = places[0]
    constant = fresh(is_tensor)
    effects = [
        lambda y: write(constant),
        lambda y: write(read() * -1 + 3),
        lambda y: log.append(y),
        lambda y: log.append(y.sum().item()),
        lambda y: y.add_(1),
    ]
    if chance.random() < 0.4:
        effect = chance.choice(effects)
        ops.insert(chance.randint(0, len(ops)), lambda y: (effect(y), y)[1])

    def function(x):
        for op in ops:
            x = op(x)
        return x + 0

    step, seen = wrap(function), []
    for _ in range(14):
        if chance.random() < 0.25:
            read_one, write_one, holds_tensor = chance.choice(places)
            if holds_tensor and chance.random() < 0.5:
                read_one().add_(0.5)
            else:
                write_one(fresh(holds_tensor))
        given = x * chance.choice([1, 2])
        seen.append((step(given).tolist(), given.tolist(), len(log)))
    return seen, [np.asarray(each).tolist() for each in log], [float(p[0]()) for p in places]


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("cpu", range(200)),
        ("sim", range(200, 220)),
        pytest.param("cpu", range(1000, 6000), marks=pytest.mark.exhaustive),
    ],
)
def test_random_ways_of_reaching_and_changing_state(device, seeds):
    replayed = 0
    for seed in seeds:
        try:
            replayed += both(functools.partial(random_scenario, seed, device)).traces < 14
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert replayed > len(seeds) / 4  # or this would test only the tracing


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


@pytest.mark.parametrize("restores", [False, True])
def test_a_rate_set_by_the_function(restores):
    def scenario(wrap):
        w = leaf([0], "cpu")
        optimiser = optim.SGD([w], 1)

        @wrap
        def step():
            (group,) = optimiser.param_groups
            group["lr"], w.grad = 0.5, pycnn.ones(1)
            optimiser.step()
            group["lr"] = 1 if restores else 0.5

        return [(step(), w.item()) for _ in range(5)]

    assert both(scenario).traces == (5 if restores else 2)


def test_each_call_returns_its_own_objects():
    step = pycnn.compile(lambda x: ([x * 2], SimpleNamespace(y=x * 3)))
    results = [step(pycnn.tensor(value)) for value in range(4)]
    assert [(a[0].item(), b.y.item()) for a, b in results] == [(0, 0), (2, 3), (4, 6), (6, 9)]


def test_numbers_that_compare_equal_are_told_apart():
    box, x = Box(1), pycnn.tensor([1])
    by_state, by_argument = pycnn.compile(lambda: x * box.value), pycnn.compile(lambda k: x * k)
    for box.value, dtype in [(1, pycnn.int64)] * 3 + [(1.0, pycnn.float32)]:
        assert by_state().dtype == by_argument(box.value).dtype == dtype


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


def test_numpy_arithmetic_on_shapes_does_not_prevent_replays():
    step = pycnn.compile(lambda x: x / np.sqrt(np.prod(x.shape)))
    assert [step(pycnn.ones(2, 2)).sum().item() for _ in range(4)] == [2] * 4 and step.traces == 2


def test_a_proof_is_seldom_sought_after_many_failures(monkeypatch):
    box, starts, start = Box(0), [], Observer.start
    monkeypatch.setattr(Observer, "start", lambda *args: starts.append(start(*args)))
    step = pycnn.compile(lambda: box.put(min(box.value + 1, 100)))
    for _ in range(200):
        step()
    assert box.value == 100 and len(starts) < 20 and step.traces < 140


def test_the_seed_is_read_afresh():
    step = pycnn.compile(lambda: pycnn.ones(1) * pycnn.initial_seed())
    for seed in (1, 1, 1, 2):
        pycnn.manual_seed(seed)
        assert step().item() == seed


def test_a_named_tuple_of_options_does_not_prevent_replays():
    options = collections.namedtuple("Options", "gain")(2)
    step = pycnn.compile(lambda x: x[1:].expand(7, 2) * options.gain)
    assert [step(pycnn.ones(3)).sum().item() for _ in range(3)] == [28] * 3 and step.traces == 2


def test_a_local_import():
    def noisy(x):
        from random import random as draw

        return x * draw()

    def scenario(wrap):
        random.seed(0)
        step = wrap(noisy)
        return [step(pycnn.ones(1)).item() for _ in range(5)]

    both(scenario)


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


@pytest.mark.parametrize("kind", [optim.Adam, functools.partial(optim.SGD, momentum=0.9)])
def test_an_optimiser_made_by_the_function_starts_afresh(kind):
    def scenario(wrap):
        w = pycnn.ones(1, requires_grad=True)

        @wrap
        def step(x):
            (optimiser := kind([w], lr=0.1)).zero_grad()
            (w * x).sum().backward()
            optimiser.step()

        return [(step(pycnn.ones(1) * n), round(w.item(), 4)) for n in (1, 2, -3, 4, -5)]

    both(scenario)


def test_a_schedule_that_sets_what_the_function_reads():
    def scenario(wrap):
        phase = Box(0)
        optimiser = optim.SGD([pycnn.ones(1, requires_grad=True)], 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(optimiser, lambda n: phase.put(n // 5) or 1)
        step = wrap(lambda x: (scheduler.step(), x * phase.value)[1])
        return [step(pycnn.ones(1)).item() for _ in range(7)]

    both(scenario)


class Delayed(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimiser, later):
        self.later = later
        super().__init__(optimiser)

    def get_lr(self):
        if self.last_epoch > 3:
            self.later.step()
        return self.later.get_last_lr()


def note(log, n):
    log.append(n)


def extend(log, n):
    log += [n]


@pytest.mark.parametrize("change", [lambda log, n: log.append(n), note, extend])
@pytest.mark.parametrize("late", [False, True])
def test_a_schedule_that_changes_a_list_now_and_then(change, late):
    def scenario(wrap):
        log = []
        optimiser = optim.SGD([pycnn.ones(1, requires_grad=True)], 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(
            optimiser, lambda n: (n == 5 and change(log, n)) or 1
        )
        if late:
            scheduler = Delayed(optimiser, scheduler)
        step = wrap(lambda x: (scheduler.step(), x * len(log))[1])
        return [step(pycnn.ones(1)).item() for _ in range(11)]

    both(scenario)


def test_a_schedule_that_reads_what_the_function_sets_and_restores():
    def scenario(wrap):
        gain = Box(1)
        optimiser = optim.SGD([pycnn.ones(1, requires_grad=True)], 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(optimiser, lambda n: gain.value * n)

        @wrap
        def step(x):
            gain.value = 3
            scheduler.step()
            gain.value = 1
            return x + 1

        return [(step(pycnn.ones(1)).item(), scheduler.get_last_lr()) for _ in range(5)]

    both(scenario)


class Warming(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimiser, settings):
        self.settings = settings
        super().__init__(optimiser)

    def get_lr(self):
        share = min(1, self.last_epoch / self.settings.warm_up)
        return [group["initial_lr"] * share for group in self.optimizer.param_groups]


def cosine(n, *, settings, drops):
    factor = math.cos(n / 20) + np.cos(settings.epoch)
    factor *= 0.5 ** sum(n >= drop for drop in drops)
    return float(max(factor, 0.01))


@pytest.mark.parametrize("subclass", [False, True])
def test_a_schedule_that_only_works_out_a_rate_is_replayed(subclass):
    outside = Box(0)

    def scenario(wrap):
        w, settings = leaf([1], "cpu"), SimpleNamespace(warm_up=4, epoch=0, gain=2)
        optimiser, seen = optim.SGD([w], 0.1), []
        formula = functools.partial(cosine, settings=settings, drops=[3, 5])
        scheduler = (
            Warming(optimiser, settings)
            if subclass
            else optim.lr_scheduler.LambdaLR(optimiser, lambda n: formula(n) / (1 + outside.value))
        )

        @wrap
        def step():
            (w * w * settings.gain).sum().backward()
            optimiser.step()
            scheduler.step()
            optimiser.zero_grad()

        for outside.value in range(7):
            step()
            seen.append((round(w.item(), 5), scheduler.get_last_lr()))
        outside.value = 0
        return seen

    assert both(scenario).traces <= 3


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


def test_the_users_profiler_and_tracer_keep_working():
    box, lines = Box(2), []
    step, x = pycnn.compile(lambda x: x * box.value), pycnn.ones(1)
    with cProfile.Profile() as profile:
        assert [step(x).item() for box.value in (1, 1, 1, 2)] == [1, 1, 1, 2]
        Box(0)
    assert any(entry.code is Box.__init__.__code__ for entry in profile.getstats())

    def debugger(frame, event, arg):
        """Calls made from here, as from a debugger's prompt, cannot be observed."""
        if frame.f_code is Box.put.__code__:
            lines.extend(step(x).item() for box.value in (3, 3, 3, 4))

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        Box(0).put(0)
        traces = step.traces
        assert [step(x).item() for _ in range(5)] == [4] * 5 and sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert lines == [3, 3, 3, 4] and step.traces <= traces + 2


def test_the_garbage_collectors_callbacks_and_finalisers_do_not_prevent_replays():
    class Cycle:
        def __del__(self):
            times.append(time.time())

    def clock(phase, info):
        times.append(time.time())

    # So many new lists start a collection.
    step, times = pycnn.compile(lambda x: x * len([[] for _ in range(10_000)])), []
    before = list(gc.callbacks)
    gc.callbacks.append(clock)
    try:
        for _ in range(4):
            x, garbage = pycnn.ones(1), Cycle()
            garbage.itself = garbage
            del garbage
            assert step(x).item() == 10_000
    finally:
        gc.callbacks.remove(clock)
    assert times and step.traces == 2 and gc.callbacks == before


def test_a_thread_that_the_function_waits_for_sees_its_work():
    total = pycnn.zeros(())
    with ThreadPoolExecutor(1) as pool:
        step = pycnn.compile(lambda: (total.add_(1), pool.submit(total.item).result())[1])
        assert [step() for _ in range(12)] == list(range(1, 13))


def test_threads_share_a_function_and_keep_their_own_errors():
    loss, x = pycnn.compile(F.cross_entropy), pycnn.tensor([[0.0, 1.0]])

    def call(label):
        try:
            return round(loss(x, pycnn.tensor([label])).item(), 3)
        except IndexError:
            return None

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, [0, 1, 2] * 100)) == [1.313, 0.313, None] * 100


def test_a_forked_child_can_call_what_another_thread_was_in():
    step, held, done = pycnn.compile(lambda x: x * 2), threading.Event(), threading.Event()

    def hold():
        with step._programs.lock:
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(step(pycnn.ones(1)).item() != 2)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

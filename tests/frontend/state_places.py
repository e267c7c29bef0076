"""The places in which Python can keep a value, and the routes by which a function can read it."""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
import os
import random
import threading
import types
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from frontend_helpers import Box, leaf

import pycnn
from pycnn import nn, optim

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

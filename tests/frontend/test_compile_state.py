"""However a function reaches or changes Python's state, compiling it changes nothing."""

import collections
import functools
import random

import numpy as np
import pytest
from frontend_helpers import Box, both
from state_places import NUMBERS_ONLY, OPAQUE, PLACES, ROUTES, item_moved_between_lists

import pycnn
from pycnn.compile.observer import Observer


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


def test_numbers_that_compare_equal_are_told_apart():
    box, x = Box(1), pycnn.tensor([1])
    by_state, by_argument = pycnn.compile(lambda: x * box.value), pycnn.compile(lambda k: x * k)
    for box.value, dtype in [(1, pycnn.int64)] * 3 + [(1.0, pycnn.float32)]:
        assert by_state().dtype == by_argument(box.value).dtype == dtype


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

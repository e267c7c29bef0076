"""Random tensors: their distributions, their generators, and their sameness on every device."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from statistics import NormalDist

import numpy as np
import pytest

import pycnn
from pycnn.backends import default_device
from pycnn.core import random
from pycnn.dtypes import FLOATS, bfloat16, float16, float32, float64, int64, uint8

MANY = 200_000
# The chance that a true sample's CDF strays further than this is about 1e-4.
KOLMOGOROV_LIMIT = 2.2 / MANY**0.5

DRAWS = {
    "rand": lambda **given: random.rand(3, 50, **given),
    "randn": lambda **given: random.randn(3, 50, **given),
    "randint": lambda **given: random.randint(-5, 2**40, (150,), **given),
    "randperm": lambda **given: random.randperm(150, **given),
    "uniform_": lambda device, **given: random.uniform_(blank(device), -1, 3, **given),
    "normal_": lambda device, **given: random.normal_(blank(device), 1, 2, **given),
    "bernoulli_": lambda device, **given: random.bernoulli_(blank(device), 0.3, **given),
}


def blank(device):
    return pycnn.zeros(2, 3, 5, 5, device=device)


def values(tensor):
    return np.array(tensor.numpy(), np.float64)


@pytest.fixture(autouse=True)
def seed():
    with random.seeded(0):
        yield


def cdf_error(levels):
    return np.abs(np.sort(levels) - (np.arange(MANY) + 0.5) / MANY).max()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_distributions(dtype):
    rounding = {float16: 2**-11, bfloat16: 2**-8}.get(dtype, 0)
    uniform, normal = (values(draw(MANY, dtype=dtype)) for draw in (random.rand, random.randn))
    assert uniform.min() >= 0 and uniform.max() < 1
    assert cdf_error(uniform) < KOLMOGOROV_LIMIT + rounding
    assert cdf_error(list(map(NormalDist().cdf, normal))) < KOLMOGOROV_LIMIT + rounding
    assert np.mean(normal**4) == pytest.approx(3, abs=0.1)
    for a, b in (uniform, normal), (uniform[1:], uniform[:-1]), (normal[1:], normal[:-1]):
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / MANY**0.5


def test_float64_has_all_its_digits():
    for draw in random.rand, random.randn:
        numbers = values(draw(1000, dtype=float64))
        assert (numbers != numbers.astype(float32)).all()


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
def test_rounding_never_reaches_the_upper_bound(device, dtype):
    low = 1 - 2 * float(1 - np.nextafter(np.array(1, dtype), np.array(0, dtype)))
    drawn = values(random.uniform_(pycnn.zeros(300, dtype=dtype, device=device), low, 1))
    assert drawn.min() == low and low < drawn.max() < 1


def test_whole_numbers_are_evenly_spread():
    counts = np.bincount(random.randint(-3, 7, (MANY,)).numpy() + 3)
    np.testing.assert_allclose(counts, [MANY / 10] * 10, rtol=0.03)
    assert random.randint(high=3, size=(50,), dtype=uint8).numpy().max() == 2
    assert random.random_(pycnn.zeros(5000, dtype=uint8)).numpy().max() == 255
    assert values(random.bernoulli_(pycnn.zeros(MANY), 0.3)).mean() == pytest.approx(0.3, abs=0.005)
    assert random.bernoulli(pycnn.tensor([0.0, 1.0] * 50)).tolist() == [0, 1] * 50


def test_every_permutation_is_as_likely():
    orders = [tuple(random.randperm(4).tolist()) for _ in range(4800)]
    counts = np.array([orders.count(order) for order in permutations(range(4))])
    assert counts.sum() == 4800 and ((counts - 200) ** 2 / 200).sum() < 55  # chi-squared, 23 d.f.
    assert sorted(random.randperm(70_000).tolist()) == list(range(70_000))
    assert random.randperm(0).shape == (0,)


@pytest.mark.parametrize("name", DRAWS)
def test_one_seed_gives_the_same_numbers_on_every_device_eager_or_compiled(device, name):
    def draw(device):
        return DRAWS[name](device=device)

    expected = [values(draw("cpu")) for _ in range(3)]
    assert not np.array_equal(*expected[:2])
    for function in draw, pycnn.compile(draw):
        pycnn.manual_seed(0)
        for each in expected:
            np.testing.assert_allclose(values(function(device.name)), each, 0, 4e-6)


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_is_apart_from_the_default_and_can_be_restored(device, name):
    generator, before = pycnn.Generator("cpu").manual_seed(5), pycnn.get_rng_state(device)
    DRAWS[name](device=device, generator=generator)
    copies = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    restored = pycnn.Generator("cpu").set_state(generator.get_state())
    first, *rest, later = (
        values(DRAWS[name](device=device, generator=each))
        for each in (generator, *copies, restored, generator)
    )
    assert all(np.array_equal(first, each) for each in rest) and not np.array_equal(first, later)
    assert pycnn.equal(pycnn.get_rng_state(device), before)


def test_seeded_leaves_other_generators_alone_even_in_a_compiled_function():
    noise, before = pycnn.compile(lambda: random.rand(5)), pycnn.get_rng_state()
    outside = [noise().tolist() for _ in range(3)]
    pycnn.set_rng_state(before)
    with random.seeded(0), ThreadPoolExecutor(1) as other:
        assert [noise().tolist() for _ in range(3)] == outside
        pycnn.manual_seed(12345)
        assert other.submit(random.initial_seed).result() != 12345
    assert pycnn.equal(pycnn.get_rng_state(), before)


def test_threads_that_share_a_generator_never_draw_the_same_numbers():
    generator = pycnn.Generator("cpu")

    def draws(_):
        return [random.draw_key(generator.device, generator).item() for _ in range(2000)]

    with ThreadPoolExecutor(4) as threads:
        assert len({key for keys in threads.map(draws, range(4)) for key in keys}) == 8000


def test_the_default_state_covers_the_cpu_too(device):
    with default_device(device):
        state = pycnn.get_rng_state()
        drawn = [random.rand(3, device=each).tolist() for each in (None, "cpu")]
        pycnn.set_rng_state(state)
        assert drawn == [random.rand(3, device=each).tolist() for each in (None, "cpu")]


def test_a_stored_state_keeps_its_meaning():
    pycnn.set_rng_state(pycnn.tensor([7, 2, 7, 3], dtype=int64))
    assert random.host_generator().random() == np.random.default_rng([7, 3]).random()
    random.draw_key(pycnn.zeros(1).device)
    assert pycnn.get_rng_state().tolist() == [7, 3, 7, 4]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.rand(2, dtype=int64), TypeError, "floating-point"),
        (lambda: random.rand(2, generator=np.random.default_rng()), TypeError, "pycnn.Generator"),
        (lambda: random.rand(2, out=None), TypeError, "no option 'out'"),
        (lambda: random.uniform_(pycnn.zeros(2), 1, 0), ValueError, "rising range"),
        (lambda: random.uniform_(pycnn.zeros(2).half(), 0, 1e5), ValueError, "float16 holds"),
        (lambda: random.normal_(pycnn.zeros(2), 0, -1), ValueError, "std >= 0"),
        (lambda: random.bernoulli_(pycnn.zeros(2), 1.5), ValueError, "from 0 to 1"),
        (lambda: random.randint(3, 3, (2,)), ValueError, "rising range"),
        (lambda: random.randint(300, (2,), dtype=uint8), ValueError, "does not hold"),
        (lambda: random.randperm(3000, dtype=float16), ValueError, "does not hold"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()

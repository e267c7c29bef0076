"""Chains of elementwise ops become one Map, and still give the bits of eager code."""

import random

import numpy as np
import pytest
from frontend_helpers import assert_close

import pycnn
import pycnn.nn.functional as F
from pycnn.problems import Map

SHAPE = (3, 6, 4, 4)
UNARY = [
    lambda a: a.float().tanh(),
    lambda a: a * 3 + 1,
    lambda a: a.float() * -0.0,
    lambda a: a.bfloat16(),
    lambda a: (a.float() * 3e4).half().clamp(-9, 9),
    lambda a: a.double(),
    lambda a: a.float().clamp(-99, 99).to(pycnn.int8),
    lambda a: a.float().clamp(-99, 99).long(),
    lambda a: a.bool(),
    lambda a: a > 0.5,
    lambda a: a.clone(),
    lambda a: (-a.float()).relu().bfloat16(),
    lambda a: a.transpose(2, 3),
    lambda a: a.transpose(2, 3).contiguous(),
    lambda a: a[:, :1].expand(SHAPE),
    lambda a: a[1:2, :, :1].float().sigmoid().expand(SHAPE),
    lambda a: a.reshape(3, 4, 6, 4).float().sin().reshape(SHAPE),
    lambda a: a.float().flatten().abs().view(SHAPE),
    lambda a: a.float().softmax(1),
    lambda a: pycnn.full_like(a, 1),
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a == b,
    lambda a, b: (a < b) | (a != 0),
    lambda a, b: pycnn.where(a > 0, a, b),
    lambda a, b: a.float() - b[:, :, :1, :1].float().exp().clamp(max=5),
    lambda a, b: a.float().clone().mul_(b.float()).add_(a.float()),
]
UPDATES = [
    lambda state, a: state.mul_(0.5).add_(a.float()),
    lambda state, a: state[:, 1:3].copy_(a[:, :2]),
    lambda state, a: state.copy_(state.transpose(2, 3) + a),
    lambda state, a: state.zero_(),
]


def random_function(seed):
    def function(x, y, state):
        choice, values = random.Random(seed).choice, [x, y, state]
        for _ in range(14):
            a, b = choice(values[-3:]), choice(values)
            kind = choice(range(7))
            if kind == 0:
                choice(UPDATES)(state, a)
            else:
                values.append(choice(UNARY)(a) if kind < 4 else choice(BINARY)(a, b))
        return values[-1], choice(values)

    return function


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("cpu", range(150)),
        ("sim", range(1)),
        pytest.param("cpu", range(150, 3000), marks=pytest.mark.exhaustive),
        pytest.param("sim", range(1, 20), marks=pytest.mark.exhaustive),
    ],
)
def test_random_chains_give_the_bits_of_eager_code(name, seeds):
    x, y, start = (pycnn.randn(SHAPE, device=name) for _ in range(3))
    for seed in seeds:
        function, ours, theirs = random_function(seed), start.clone(), start.clone()
        got = pycnn.compile(function)(x, y.bfloat16(), ours)
        expected = function(x, y.bfloat16(), theirs)
        for a, b in zip((*got, ours), (*expected, theirs), strict=True):
            assert a.dtype == b.dtype
            np.testing.assert_array_equal(a.double().numpy(), b.double().numpy(), f"seed {seed}")


def maps_of(function, *args):
    compiled = pycnn.compile(function)
    compiled(*args)
    return [row.problem for row in compiled.plan().rows if isinstance(row.problem, Map)]


def test_casts_and_broadcasts_join_one_map():
    x = pycnn.randint(256, SHAPE).to(pycnn.uint8)
    mean, gain = pycnn.rand(6, 1, 1), pycnn.rand(3, 1, 4, 1)
    (only,) = maps_of(lambda x: ((x.float() / 255 - mean) * gain).bfloat16().relu(), x)
    assert only.traffic == x.numel() * (1 + 2) + (mean.numel() + gain.numel()) * 4


def test_an_optimiser_written_in_tensor_ops_touches_each_tensor_once():
    w, m, v, g = (pycnn.rand(100) for _ in range(4))

    def update(g):
        m.mul_(0.9).add_(g * 0.1)
        v.mul_(0.99).add_(g * g * 0.01)
        w.sub_(0.01 * m / (v.sqrt() + 1e-8))

    (only,) = maps_of(update, g)
    assert (len(only.inputs), len(only.outputs)) == (4, 3)


def test_a_value_is_not_recomputed_from_more_bytes_than_it_has():
    def function(a, b, c, d):
        total = a + b + c + d
        return (total * 2).softmax(0), (total + 1).softmax(0), total.exp().softmax(0)

    args = [pycnn.rand(100) for _ in range(4)]
    assert sum(each.traffic for each in maps_of(function, *args)) <= 400 * (4 + 1 + 3 + 2)


def test_a_chain_too_long_for_one_map_is_cut():
    def function(x):
        for step in range(100):
            x = (x * x + step / 300).tanh()
        return x

    x = pycnn.rand(37)
    assert 1 < len(maps_of(function, x)) < 12
    assert_close(pycnn.compile(function)(x), function(x), 0)


def test_a_composed_activation_keeps_only_its_input_for_the_gradient():
    def function(x):
        y = (x * F.softplus(x).tanh()).softmax(0)
        return pycnn.autograd.grad(y[0], x)

    forward, *_, backward = maps_of(function, pycnn.randn(100, requires_grad=True))
    assert (len(forward.operands), len(backward.operands)) == (2, 3)


@pytest.mark.parametrize(
    "text", ["x0 ** 2", "mix(x0)", "add(x0)", "x0 + z", "x0 < x0 < 1", "s = x0"]
)
def test_a_bad_expression_is_refused(text):
    with pytest.raises(ValueError, match=r"no elementwise op|does not end in a value"):
        Map.dense(text, 4, pycnn.float32)

"""The reference's gradients are proved by finite differences, and the checker by planted faults."""

from dataclasses import replace

import numpy as np
import pytest

from pycnn import problems as p
from pycnn.check import cases, sample
from pycnn.dtypes import float32, float64
from pycnn.problems.expression import ARITY
from pycnn.reference import relative_error, solve, tolerance
from pycnn.reference.elementwise import OPS
from pycnn.reference.registry import _FUNCTIONS

CASES = cases(float64)


def cases_of(kind):
    return [pytest.param(case, id=name) for name, case in CASES.items() if type(case) is kind]


def assert_is_gradient(function, at, gradient_of, rng):
    """Compares central differences along a random direction, under a random dy."""
    dy, direction, step = (
        rng.standard_normal(function(at).shape),
        rng.standard_normal(at.shape),
        1e-7,
    )
    change = function(at + step * direction) - function(at - step * direction)
    expected = np.sum(change * dy) / (2 * step)
    assert np.sum(gradient_of(dy) * direction) == pytest.approx(expected, rel=1e-6, abs=1e-9)


def varying(problem, values, name, output="y"):
    return lambda value: solve(problem, values | {name: value})[output]


@pytest.mark.parametrize("wgrad", cases_of(p.ConvWgrad))
def test_convolution_gradients(wgrad, rng):
    forward = p.Conv(wgrad.shape, float64, epilogue=p.Epilogue(bias=True, pool=wgrad.pooled))
    dgrad = p.ConvDgrad(wgrad.shape, float64, pooled=wgrad.pooled)
    values = sample(forward, rng)
    values |= solve(forward, values)
    for name, backward, result in [("x", dgrad, "dx"), ("w", wgrad, "dw"), ("bias", wgrad, "db")]:
        gradient = varying(backward, values, "dy", result)
        assert_is_gradient(varying(forward, values, name), values[name], gradient, rng)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        pytest.param(case, CASES[name.replace("-", "Grad-")], id=name)
        for name, case in CASES.items()
        if isinstance(case, p.MaxPool | p.AvgPool | p.Softmax | p.LocalResponse)
        and "keyed" not in name
    ],
)
def test_input_gradient(forward, backward, rng):
    values = sample(forward, rng)
    values |= solve(forward, values)
    gradient = varying(backward, values, "dy", "dx")
    assert_is_gradient(varying(forward, values, "x"), values["x"], gradient, rng)


@pytest.mark.parametrize("backward", cases_of(p.BatchNormGrad))
@pytest.mark.parametrize("name", ["x", "gamma", "beta"])
def test_batch_norm_gradients(backward, name, rng):
    forward = p.BatchNorm(backward.shape, float64, pool=backward.pooled)

    def normalised(values):
        if not backward.frozen:
            values = values | solve(p.Moments(backward.shape, float64), values)
        return values | solve(forward, values)

    values = normalised(sample(forward, rng))
    gradient = varying(backward, values, "dy", f"d{name}")
    assert_is_gradient(lambda at: normalised(values | {name: at})["y"], values[name], gradient, rng)


@pytest.mark.parametrize("loss", cases_of(p.CrossEntropy))
def test_cross_entropy_gradient(loss, rng):
    values = sample(loss, rng)
    dx = solve(loss, values)["dx"]
    function = varying(loss, values, "x", "loss")
    assert_is_gradient(function, values["x"], lambda dy: dy[..., None] * dx, rng)


@pytest.mark.parametrize("op", [op for op in ARITY if f"{op}_grad" in ARITY])
def test_activation_gradient(op, rng):
    x, *rest = 4 * rng.standard_normal((ARITY[op], 100))
    saved = OPS[op](x) if op in ("relu", "relu6", "tanh", "sigmoid") else x
    assert_is_gradient(
        lambda at: OPS[op](at, *rest), x, lambda dy: OPS[f"{op}_grad"](dy, saved, *rest), rng
    )


def test_take_is_the_gradient_of_scatter(rng):
    scatter = p.Scatter(2, 3, 12, 7, float64)
    values = sample(scatter, rng) | {"indices": rng.random((2, 12, 3)).argsort(1)[:, :7]}
    gradient = varying(p.Take(2, 3, 12, 7, float64), values, "x")
    assert_is_gradient(varying(scatter, values, "x"), values["x"], gradient, rng)


@pytest.mark.parametrize("scatter", [case for case in cases_of(p.Scatter) if "sums" in case.id])
def test_an_accumulating_scatter_is_the_gradient_of_take(scatter, rng):
    extent = scatter.n, scatter.c, scatter.size, scatter.count
    take = p.Take(*extent, float64, scatter.shared, wraps=scatter.wraps)
    values = sample(take, rng)
    assert_is_gradient(varying(take, values, "x"), values["x"], varying(scatter, values, "x"), rng)


def test_one_activation_grad_serves_relu_and_dropout(rng):
    shape = p.ConvShape.dense(5, 30, 4)
    layer, drop = p.Conv(shape, float64), p.Dropout(150, float64, 0.25)
    values = sample(layer, rng) | {"key": np.array(7)}

    def activated(z):
        return values | {"x": solve(drop, values | {"x": np.maximum(z, 0)})["y"]}

    fused = p.ActivationGrad(f"relu_grad(x0, x1) * {drop.scale}")
    dgrad = p.ConvDgrad(shape, float64, activation_grad=fused)
    gradient = varying(dgrad, values | {"x1": activated(values["x"])["x"]}, "dy", "dx")
    assert_is_gradient(lambda z: solve(layer, activated(z))["y"], values["x"], gradient, rng)


def test_dropout_masks_are_uniform_and_independent():
    drop, generator, masks = p.Dropout(100_000, float64, 0.3), np.array([0, 0]), []
    for _ in range(2):
        drawn = solve(p.Draw(), {"generator": generator})
        generator = drawn["generator"]
        masks.append(solve(drop, drawn | {"x": np.ones(drop.size)})["y"] == 0)
    assert masks[0].mean() == pytest.approx(0.3, abs=0.005)
    assert (masks[0] & masks[1]).mean() == pytest.approx(0.09, abs=0.005)
    assert (masks[0][1:] & masks[0][:-1]).mean() == pytest.approx(0.09, abs=0.005)


def test_every_problem_has_a_case():
    assert {type(case) for case in cases(float32).values()} == set(_FUNCTIONS)


@pytest.mark.parametrize("wrong", [[1.001, 0.5], [np.nan, 0.5], [1, np.inf], [1]])
def test_small_errors_and_nans_exceed_the_tolerance(wrong):
    conv = replace(CASES["Conv-dense"], dtype=float32)
    assert relative_error(np.array(wrong), np.array([1, 0.5])) > tolerance(conv, float32)

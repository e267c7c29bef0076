"""Winograd multiplies directly wherever its transforms or its integers would be inexact."""

from dataclasses import replace

import numpy as np
import pytest

from pycnn import _native
from pycnn import problems as p
from pycnn.backends.cpu import CpuDevice
from pycnn.check import execute, sample, verify
from pycnn.dtypes import bfloat16, float32, float64
from pycnn.reference import solve, tolerance

PASSES = [p.Conv, p.ConvDgrad, p.ConvWgrad]
needs_bfloat16 = pytest.mark.skipif(
    not CpuDevice().target.has_bfloat16, reason="needs a processor with 16-bit products"
)


def layer(kind, dtype, taps=3, channels=20, size=(9, 14)):
    x, w = (3, channels, *size), (35, channels, taps, taps)
    shape = p.ConvShape.checked(x, w, padding=(taps // 2, taps // 2))
    return kind(shape, dtype, "winograd")


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_cells_that_hang_over_by_any_amount(kind, taps, dtype):
    for size in (1, 1), (3, 8), (8, 3), (5, 6), (7, 7), (13, 27):
        verify(CpuDevice(threads=2), layer(kind, dtype, taps, size=size))


def images_of(problem):
    return "dy" if isinstance(problem, p.ConvDgrad) else "x"


def assert_close_where_unchanged(device, problem, clean, spoilt):
    """Results that do not read the change are held to the scale that they have without it."""
    name = problem.outputs[0].name
    with np.errstate(all="ignore"):
        before, expected = (solve(problem, values)[name] for values in (clean, spoilt))
    got = execute(device, problem, spoilt)[name].astype(np.float64)
    unchanged = np.isclose(expected, before, rtol=1e-9, atol=0)
    assert 0 < unchanged.sum() < unchanged.size
    allowed = tolerance(problem, problem.dtype) * np.abs(before).max()
    assert np.abs(got[unchanged] - expected[unchanged]).max() <= allowed
    np.testing.assert_array_equal(got[~np.isfinite(expected)], expected[~np.isfinite(expected)])


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -1e20, 1e5])
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_an_outlier_stays_in_the_windows_that_read_it(instruction_set, kind, taps, outlier, rng):
    device = CpuDevice(instruction_set, 2)
    problem = layer(kind, bfloat16 if device.target.has_bfloat16 else float32, taps)
    clean = sample(problem, rng)
    images = clean[images_of(problem)].copy()
    images[0, 0, 0, 1] = images[1, 5, 6, 19] = images[2, 8, 13, 7] = outlier
    assert_close_where_unchanged(device, problem, clean, clean | {images_of(problem): images})


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_zeros_around_a_huge_value_stay_zero(dtype, rng):
    problem = layer(p.Conv, dtype)
    values = sample(problem, rng)
    values["x"][:] = 0
    values["x"][0, 5, 6, 3] = 1e6
    y = execute(CpuDevice(), problem, values)["y"]
    assert y[0, 4:7, 5:8].all() and np.count_nonzero(y) == y[0, 4:7, 5:8].size


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_a_region_of_no_data_that_the_loss_ignores(dtype, rng):
    """It fills whole bands, so nothing in them stands out."""
    problem = layer(p.ConvWgrad, dtype)
    values = sample(problem, rng)
    values["x"][0], values["dy"][0] = -9999, 0
    verify(CpuDevice(threads=1), problem, values=values)


@needs_bfloat16
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    "scales",
    [
        (1e-30, 1),
        (1, 1e-25),
        (1e12, 1e-12),
        (1e-9, 1e15),
        (1, 0),
        (1e-33, 1e4),
        (1e4, 1e-32),
        (1e-17, 1e-17),
    ],
)
def test_any_scale_of_either_factor(kind, scales, rng):
    problem = layer(kind, bfloat16)
    pairs = zip(sample(problem, rng).items(), scales, strict=True)
    values = {name: (each * float32.type(scale)).astype(bfloat16) for (name, each), scale in pairs}
    verify(CpuDevice(), problem, values=values)


@needs_bfloat16
def test_small_channels_with_large_weights(rng):
    problem = layer(p.Conv, bfloat16)
    values, sizes = sample(problem, rng), np.geomspace(1e-3, 1e3, 20)
    x, w = values["x"] * sizes, values["w"] / sizes
    verify(CpuDevice(), problem, values={"x": x.astype(bfloat16), "w": w.astype(bfloat16)})


@needs_bfloat16
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (1, 1, -1, -1)], ids=str)
def test_integer_sums_cannot_overflow(kind, taps, signs):
    """Factors that line up, at the frequencies that the transforms amplify most."""
    problem, values = layer(kind, bfloat16, taps, channels=64), {}
    for operand in problem.operands[:2]:
        down, across = (np.resize(signs, size) for size in operand.shape[1:3])
        pattern = np.outer(down, across)[None, :, :, None]
        values[operand.name] = np.broadcast_to(pattern, operand.shape).astype(bfloat16)
    verify(CpuDevice(), problem, values=values)


@needs_bfloat16
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("size", [(9, 14), (2, 1100)], ids=str)
def test_ordinary_values_are_transformed_and_lose_little(kind, size, rng):
    device, problem = CpuDevice(), layer(kind, bfloat16, size=size)
    values, name = sample(problem, rng), problem.outputs[0].name
    got, direct = (
        execute(device, each, values)[name].astype(float32)
        for each in (problem, replace(problem, algorithm="direct"))
    )
    assert 3e-4 < (got - direct).std() / direct.std() < 4e-3


@needs_bfloat16
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("cause", ["a huge weight on a dead channel", "only small channels"])
def test_one_filter_is_not_lost_in_the_noise(taps, cause, rng):
    problem = layer(p.Conv, bfloat16, taps)
    values = sample(problem, rng)
    x, w = values["x"], values["w"]
    if cause == "only small channels":
        x[..., :10] *= 1e-3
        w[33, ..., 10:] = 0
    else:
        x[..., 0], w[33, 1, 1, 0] = 0, 1e4 * w.astype(float32).std()
    got, direct = (
        execute(CpuDevice(), each, values)["y"].astype(float32)[..., 33]
        for each in (problem, replace(problem, algorithm="direct"))
    )
    assert (got - direct).std() < 0.01 * direct.std()


@needs_bfloat16
@pytest.mark.parametrize("taps", [3, 5])
def test_filters_that_cancel_on_the_mean_of_their_input_are_still_transformed(taps, rng):
    """Such is the input of every deep layer of a new net without batch norm."""
    shape = p.ConvShape.checked((2, 192, 12, 12), (64, 192, taps, taps), padding=(taps // 2,) * 2)
    x = rng.random(192) + 0.05 * rng.standard_normal(shape.x)
    values = {"x": x.astype(bfloat16), "w": rng.standard_normal(shape.w).astype(bfloat16)}
    got, direct = (
        execute(CpuDevice(), p.Conv(shape, bfloat16, algorithm), values)["y"].astype(np.float64)
        for algorithm in ("winograd", "direct")
    )
    assert (got != direct).any((0, 1, 2)).all()
    squares = {name: each.astype(np.float64) ** 2 for name, each in values.items()}
    terms = solve(p.Conv(shape, float64), squares)["y"].sum((0, 1, 2))
    assert (((got - direct) ** 2).sum((0, 1, 2)) < 0.01**2 * terms).all()


def assert_each_part_is_close(problem, values, threads=1):
    """Each channel, filter and image is within the bound for bfloat16 of its own size."""
    values, name = {k: v.astype(bfloat16) for k, v in values.items()}, problem.outputs[0].name
    got = execute(CpuDevice(threads=threads), problem, values)[name].astype(np.float64)
    expected = solve(problem, values)[name]
    for axes in (0, 1, 2), (1, 2, 3):
        errors, sizes = (np.sqrt((each**2).sum(axes)) for each in (got - expected, expected))
        assert (errors <= 2e-2 * sizes).all()


def with_huge_value(values, rng, size):
    values.flat[rng.integers(values.size)] = size
    return values


EXTREMES = {
    "sparse": lambda v, rng: v * (rng.random(v.shape) < 0.02),
    "huge value": lambda v, rng: with_huge_value(v, rng, 10 ** rng.uniform(2, 5)),
    "heavy tails": lambda v, rng: v * np.exp(3 * rng.standard_normal(v.shape)),
    "uneven channels": lambda v, rng: v * 10 ** rng.uniform(-4, 4, v.shape[-1]),
    "uneven images or filters": lambda v, rng: v * 10 ** rng.uniform(-4, 4, (len(v), 1, 1, 1)),
}


@needs_bfloat16
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("first", EXTREMES)
def test_two_extreme_factors_spoil_no_channel_filter_or_image(kind, taps, first, rng):
    problem = layer(kind, bfloat16, taps, size=(7, 4))
    for second in list(EXTREMES) * 6:
        values = {
            operand.name: EXTREMES[how](rng.standard_normal(operand.shape), rng)
            for operand, how in zip(problem.operands, (first, second), strict=False)
        }
        assert_each_part_is_close(problem, values)


@needs_bfloat16
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("factor", [0, 1])
def test_an_even_background_is_not_rounded_all_one_way(kind, taps, factor, rng):
    shape = p.ConvShape.checked((1, 192, 6, 6), (192, 192, taps, taps), padding=(1, 1))
    problem = kind(shape, bfloat16, "winograd")
    for size in 1e3, 3e3, 1e4:
        values = {operand.name: np.ones(operand.shape) for operand in problem.operands[:2]}
        with_huge_value(list(values.values())[factor], rng, size)
        assert_each_part_is_close(problem, values)


@needs_bfloat16
@pytest.mark.parametrize("contrast", [0.01, 0.03, 0.1])
def test_an_edge_filter_on_equal_channels(contrast, rng):
    shape = p.ConvShape.checked((4, 128, 10, 10), (16, 128, 3, 3))
    x = np.broadcast_to(1 + contrast * rng.standard_normal((4, 10, 10, 1)), shape.x)
    w = np.broadcast_to(np.outer([1, 2, 1], [1, 0, -1])[..., None], shape.w)
    assert_each_part_is_close(p.Conv(shape, bfloat16, "winograd"), {"x": x, "w": w})


@needs_bfloat16
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("pooled", [False, True])
def test_images_whose_gradients_nearly_cancel(threads, groups, pooled, rng):
    """Each run of cells is accurate by itself, and only their sum is not."""
    shape = p.ConvShape.checked((2, 40, 48, 48), (140, 40 // groups, 3, 3), groups=groups)
    problem = p.ConvWgrad(shape, bfloat16, "winograd", pooled=pooled)
    values = sample(problem, rng)
    for each in values.values():
        each[1] = each[0]
    values["x"][1, 7, 9] *= 2
    values["dy"][1] *= -1
    got = execute(CpuDevice(threads=threads), problem, values)["dw"]
    expected = solve(problem, values)["dw"]
    assert np.abs(got - expected).max() < 1e-3 * np.abs(expected).max()


@needs_bfloat16
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("taps", [3, 5])
def test_one_filter_and_one_channel_that_are_large_where_nothing_reads(threads, taps, rng):
    problem = layer(p.ConvWgrad, bfloat16, taps, size=(30, 40))
    x, dy = (rng.standard_normal(shape) for shape in (problem.shape.x, problem.shape.y))
    x[0, :12], dy[0, :6, :, 33] = 0, 1e3
    dy[1, :12], x[1, :6, :, 17] = 0, 200 * rng.standard_normal((6, 40))
    assert_each_part_is_close(problem, {"x": x, "dy": dy}, threads)

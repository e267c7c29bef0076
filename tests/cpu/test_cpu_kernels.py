"""The CPU kernels under each instruction set that this machine runs, and with many threads."""

from dataclasses import replace

import numpy as np
import pytest

from pycnn import _native
from pycnn import problems as p
from pycnn.backends.arguments import LaunchError
from pycnn.backends.cpu import CpuDevice, target
from pycnn.backends.cpu.conv import im2col, sparse
from pycnn.backends.cpu.structs import Strides
from pycnn.backends.plan import Pointer
from pycnn.check import cases, check_case, execute, sample, variants, verify
from pycnn.dtypes import HALVES, bfloat16, float32, float64, uint8
from pycnn.problems.fusion import transposition
from pycnn.reference.elementwise import OPS


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    return request.param


def type_for(device):
    """In float32, a processor with 16-bit products runs the same kernels as one without."""
    return bfloat16 if device.target.has_bfloat16 else float32


@pytest.fixture
def eager_threads(monkeypatch):
    """Even the smallest problem is shared out, so small shapes reach the threaded paths."""
    monkeypatch.setattr(target, "_WORK_PER_THREAD", 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_case(instruction_set, threads, eager_threads):
    device = CpuDevice(instruction_set, threads)
    outcomes = [
        each for case in cases(type_for(device)).items() for each in check_case(device, *case)
    ]
    assert [outcome for outcome in outcomes if outcome.error] == []


def random_shape(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    groups, c, k = pick(1, 1, 1, 2, 3), pick(1, 2, 3, 7, 16, 17, 37), pick(1, 6, 16, 35, 70)
    if rng.random() < 0.15:
        groups, c, k = pick(7, 16, 37, 80), 1, 1
    kernel = pick((1, 1), (3, 3), (3, 3), (5, 5), tuple(rng.integers(1, 6, 2).tolist()))
    stride = pick((1, 1), (1, 1), (2, 2), tuple(rng.integers(1, 5, 2).tolist()))
    dilation = pick((1, 1), (1, 1), (1, 1), (2, 2), (3, 1))
    padding = pick("same", (0, 0), tuple(rng.integers(0, 5, 2).tolist()))
    image = [
        (taps - 1) * gap + step + int(rng.integers(1, 20))
        for taps, gap, step in zip(kernel, dilation, stride, strict=True)
    ]
    x, w = (pick(1, 2, 5, 13), groups * c, *image), (groups * k, c, *kernel)
    return p.ConvShape.checked(x, w, stride, padding, dilation, groups)


def random_passes(rng, dtype):
    shape = random_shape(rng)
    bias, pool, activate, dropout, statistics = (rng.random(5) < (0.5, 0.5, 0.5, 0.2, 0.3)).tolist()
    epilogue = p.Epilogue(bias, pool, "relu" if activate else None, 0.25 * dropout, statistics)
    return (
        p.Conv(shape, dtype, epilogue=epilogue),
        p.ConvDgrad(
            shape,
            dtype,
            pooled=pool,
            activation_grad=p.ActivationGrad("relu_grad(x0, x1) * 2") if activate else None,
        ),
        p.ConvWgrad(shape, dtype, pooled=pool, bias=bias),
    )


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(60, 1000))]
)
def test_random_convolutions(seed, eager_threads):
    rng, sets = np.random.default_rng(seed), _native.instruction_sets()
    device = CpuDevice(sets[seed % len(sets)], threads=(1, 2, 3, 8, 64)[seed % 5])
    for problem in random_passes(rng, float64 if seed % 7 == 0 else type_for(device)):
        for variant in variants(device, problem).values():
            verify(device, variant)


@pytest.mark.parametrize("seed", range(30))
def test_sparse_gradients_even_where_they_would_not_be_chosen(seed, eager_threads):
    rng, sets = np.random.default_rng(seed), _native.instruction_sets()
    device = CpuDevice(sets[seed % len(sets)], threads=1 + seed % 4)
    while not sparse.applies(shape := random_shape(rng)):
        pass
    dgrad = p.ConvDgrad(
        shape, type_for(device), pooled=True, activation_grad=p.ActivationGrad("relu_grad")
    )
    wgrad = p.ConvWgrad(shape, type_for(device), pooled=True)
    for problem, planner in [(dgrad, sparse.plan), (wgrad, sparse.plan_wgrad)]:
        values = sample(problem, rng)
        values["dy"] = np.maximum(values["dy"], 0)
        verify(
            device, problem, planner(problem, device.target._replace(stored=problem.dtype)), values
        )


@pytest.mark.parametrize("kind", [p.Conv, p.ConvDgrad, p.ConvWgrad])
def test_im2col_keeps_to_its_workspace_by_chunking(kind, monkeypatch):
    monkeypatch.setattr(im2col, "WORKSPACE_CAP", 8192)
    shape = p.ConvShape.checked((3, 4, 11, 9), (5, 4, 3, 3), padding=(1, 1))
    device, problem = CpuDevice(), kind(shape, float32, "im2col")
    assert 0 < device.plan(problem).workspace <= 8192
    verify(device, problem)


@pytest.mark.parametrize("kind", [p.Conv, p.ConvDgrad, p.ConvWgrad])
@pytest.mark.parametrize(
    "shape",
    [
        p.ConvShape.dense(501, 301, 131),
        p.ConvShape.checked((1, 70, 3, 500), (5, 70, 3, 3), padding=(1, 1)),
    ],
    ids=["tall_dense", "wide_deep_image"],
)
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_sizes_beyond_one_cache_block(kind, shape, dtype):
    device = CpuDevice(threads=1)
    for variant in variants(device, kind(shape, dtype)).values():
        verify(device, variant)


@pytest.mark.parametrize(
    ("groups", "c", "k", "stride"), [(11, 4, 4, 1), (5, 8, 8, 2), (9, 1, 2, 1), (6, 2, 4, 2)]
)
def test_small_groups_share_a_vector_but_no_values(instruction_set, groups, c, k, stride, rng):
    x, w = (3, groups * c, 9, 10), (groups * k, c, 3, 3)
    shape = p.ConvShape.checked(x, w, (stride, stride), groups=groups)
    device = CpuDevice(instruction_set, 2)
    for kind in (p.Conv, p.ConvDgrad, p.ConvWgrad):
        problem = kind(shape, type_for(device), "direct")
        values = sample(problem, rng)
        values["dy" if kind is p.ConvDgrad else "x"][1, 2, 2, 5] = np.nan
        verify(device, problem, values=values)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("kind", [p.Conv, p.ConvDgrad, p.ConvWgrad])
@pytest.mark.parametrize(("c", "taps", "groups"), [(1, 3, 1), (3, 5, 1), (7, 1, 1), (3, 3, 2)])
def test_a_16_bit_factor_without_a_partner_takes_none_from_elsewhere(
    c, taps, groups, kind, value, rng
):
    x, w = (3, c * groups, 9, 9), (5 * groups, c, taps, taps)
    device, problem = CpuDevice(), kind(p.ConvShape.checked(x, w, groups=groups), bfloat16)
    values = sample(problem, rng)
    images = values["dy" if kind is p.ConvDgrad else "x"]
    images[0, 4, 4, 0] = images[1, 0, 3, -1] = images[2, 2, 2, c // 2] = value
    with np.errstate(invalid="ignore"):
        for variant in variants(device, problem).values():
            verify(device, variant, values=values)


@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (3, 2), (8, 1)])
def test_a_dense_layer_on_a_few_rows(instruction_set, rows, groups, eager_threads):
    device, epilogue = (
        CpuDevice(instruction_set, 3),
        p.Epilogue(True, False, "relu", 0.25, rows > 1),
    )
    problem = p.Conv(
        p.ConvShape.dense(rows, 37 * groups, 71 * groups, groups), float32, epilogue=epilogue
    )
    assert device.plan(problem).launches[0].kernel == "dots"
    verify(device, problem)


def test_a_band_larger_than_a_threads_scratch():
    shape = p.ConvShape.checked((1, 16, 2, 100_000), (1, 16, 3, 1), padding=(1, 0))
    verify(CpuDevice(threads=1), p.Conv(shape, float32, "direct"))


def test_results_repeat_bit_for_bit(eager_threads, rng):
    device = CpuDevice(threads=3)
    problem = replace(cases(float32)["ConvWgrad-whole_tiles"], algorithm="direct")
    values = sample(problem, rng)
    first, second = (execute(device, problem, values)["dw"] for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("op", ["exp", "log", "tanh", "sigmoid", "sqrt"])
def test_elementary_functions_are_accurate_over_their_whole_range(instruction_set, op):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 4000), np.linspace(0, 110, 4000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    got = execute(CpuDevice(instruction_set), p.Map.dense(op, x.size, float32), {"x0": x})["y"]
    with np.errstate(all="ignore"):
        expected = OPS[op](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-38)


def test_gelu_is_accurate_and_its_tails_are_exact(instruction_set):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 10, 20_000)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    got = execute(CpuDevice(instruction_set), p.Map.dense("gelu", x.size, float32), {"x0": x})["y"]
    error = np.abs(got - OPS["gelu"](x.astype(np.float64)))
    assert (error[:-1] <= 3e-7 * np.abs(x[:-1])).all() and np.isnan(got[-1])
    np.testing.assert_array_equal(got[np.abs(x) > 6.5], np.maximum(x, 0)[np.abs(x) > 6.5])


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("rows", "length"), [(1, 2), (37, 10), (50, 129)])
def test_short_softmax_rows_keep_to_themselves(instruction_set, rows, length, log, rng):
    device, problem = CpuDevice(instruction_set), p.Softmax(rows, length, 1, float32, log=log)
    assert device.plan(problem).name == "softmax_short"
    x = rng.standard_normal(problem.shape).astype(np.float32) * 30
    x[::3, 0], x[1::7, 1] = -np.inf, np.nan
    verify(device, problem, values={"x": x})


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("kernel", [(1, 2), (3, 3), (4, 5), (7, 7)], ids=str)
def test_depthwise_windows_of_several_patches(instruction_set, kernel, stride, eager_threads):
    """Rows longer than a run, more channels than a tile, and outputs that see only padding."""
    x, w = (2, 69, 19, 37 * stride), (69, 1, *kernel)
    shape = p.ConvShape.checked(x, w, (stride, stride), (4, 2), groups=69)
    device = CpuDevice(instruction_set, 1 + 2 * (stride > 1))
    for kind in (p.Conv, p.ConvDgrad, p.ConvWgrad):
        assert device.plan(kind(shape, float32)).name == "direct, depthwise"
        verify(device, kind(shape, float32))


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 37, 64, 131])
def test_batch_norm_over_many_cycles_of_channels(instruction_set, channels, pooled, eager_threads):
    device, shape = CpuDevice(instruction_set, 3), (7, 43, 45, channels)
    pool = p.PoolShape.two_by_two(1, shape[1:3], 1).window if pooled else None
    verify(device, p.BatchNorm(shape, float32, pool=pool, activation="relu(x0 + x1)"))
    verify(device, p.BatchNormGrad(shape, float32, pooled=pool))


@pytest.mark.parametrize("long", [1, 16, 29, 1100])
@pytest.mark.parametrize("short", [2, 3, 4, 5])
def test_transposes_with_a_short_side(instruction_set, short, long, eager_threads):
    device = CpuDevice(instruction_set, 2)
    for rows, columns in ((short, long), (long, short)):
        verify(device, transposition(3 * short * long, rows, columns, type_for(device)))


@pytest.mark.parametrize(
    ("kernel", "stride", "pad"),
    [((3, 3), (1, 1), (1, 1)), ((3, 3), (2, 2), (1, 0)), ((1, 2), (1, 3), (0, 1))],
    ids=str,
)
def test_a_max_pools_gradient_is_gathered(instruction_set, kernel, stride, pad, eager_threads):
    device = CpuDevice(instruction_set, 3)
    window = p.Window.checked("pool", (8, 11), kernel, stride, pad, ceil_mode=True)
    problem = p.MaxPoolGrad(p.PoolShape(2, 71, window), type_for(device))
    assert device.plan(problem).name == "max_pool_grad_gather" or device.target.lanes < 8
    verify(device, problem)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(("taps", "stride", "pad", "groups"), [(1, 1, 0, 1), (4, 2, 1, 2)])
@pytest.mark.parametrize("channels", [(256, 256), (256, 252), (252, 256)], ids=str)
def test_a_wide_weight_gradient_spreads_its_bands(
    instruction_set, channels, taps, stride, pad, groups, pooled, monkeypatch
):
    monkeypatch.setattr(sparse, "applies", lambda shape: False)
    device, (c, k) = CpuDevice(instruction_set, 1), channels
    x, w = (3, c, 12, 9), (k, c // groups, taps, taps)
    shape = p.ConvShape.checked(x, w, (stride, stride), (pad, pad), groups=groups)
    problem = p.ConvWgrad(shape, type_for(device), "direct", pooled=pooled)
    (launch,) = (each for each in device.plan(problem).launches if each.kernel == "direct_wgrad")
    assert launch.args[-1] == (instruction_set != "avx512")
    verify(device, problem)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_a_mask_holds_every_byte_in_whole_and_partial_vectors(instruction_set, dtype):
    device = CpuDevice(instruction_set)
    window = p.Window.checked("pool", (16, 16), (16, 16), (1, 1), (0, 0))
    for channels in range(256, 272):
        shape, taps = p.PoolShape(1, channels, window), np.arange(channels) * 7 % 256
        x = (np.arange(256)[:, None] == taps).astype(dtype).reshape(shape.x)
        mask = execute(device, p.MaxPool(shape, dtype), {"x": x})["mask"]
        assert mask.dtype == uint8 and mask.ravel().tolist() == taps.tolist()
    window = p.PoolShape.two_by_two(1, (4, 4), 1).window  # whose gradient loads masks by vectors
    for channels in range(64, 80):
        verify(device, p.MaxPoolGrad(p.PoolShape(1, channels, window), dtype))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(5, 4), (9, 21), (12, 30)], ids=str)
def test_crops_that_hang_over_or_miss_the_image(instruction_set, size, channels):
    augment = p.Augment(flip=0.5, shift=14, anchor=None)
    problem = p.GatherBatch(9, 200, channels, (9, 21), size, uint8, float32, augment)
    verify(CpuDevice(instruction_set), problem)


def test_an_input_gradient_is_costed_by_its_inputs():
    """Here they outnumber the outputs five to one, so sliding over them is mostly padding."""
    shape = p.ConvShape.checked((64, 64, 7, 7), (64, 64, 5, 5))
    assert CpuDevice().plan(p.ConvDgrad(shape, float32)).name == "im2col"


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_16_bit_conversions_are_exact(instruction_set, half):
    device = CpuDevice(instruction_set)

    def converted(x, dtype):
        return execute(device, p.Map.dense("copy", x.size, x.dtype, dtype), {"x0": x})["y"]

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(converted(every, float32), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, ties, *(np.nextafter(ties, far) for far in (-np.inf, np.inf))])
        np.testing.assert_array_equal(
            converted(x, half).astype(float32), x.astype(half).astype(float32)
        )


def test_a_missing_instruction_set_is_named():
    with pytest.raises(ValueError, match="not 'vax'"):
        CpuDevice("vax")


def test_a_short_buffer_is_refused():
    device = CpuDevice()
    with pytest.raises(ValueError, match="Buffer 1 must be 400 contiguous bytes"):
        device.run(p.Map.dense("relu", 100, float32), device.allocate(400), device.allocate(396))


def test_running_out_of_memory_is_an_error_that_gives_the_size():
    with pytest.raises(MemoryError, match=str(2**60)):
        CpuDevice().allocate(2**60)


_X, _Y, _KEY = map(Pointer, ("x", "y", "key"))
BAD_ARGUMENTS = {
    "takes 6 arguments, not 5": ("drop_out", _X, _KEY, _Y, 8, 0),
    "int32, which cannot hold 2147483648": ("drop_out", _X, _KEY, _Y, 8, 2**31, 1.0),
    r"int64, which cannot hold 8\.0": ("drop_out", _X, _KEY, _Y, 8.0, 0, 1.0),
    "points to float32, but 'key' holds int64": ("drop_out", _KEY, _KEY, _Y, 8, 0, 1.0),
    "must point to const": ("drop_out", _X, _KEY, _X, 8, 0, 1.0),
    "must be a NamedTuple": ("softmax", _X, _Y, (1, 8, 1), False),
    "must be a tuple of 3": ("softmax", _X, _Y, Strides(8, 1), False),
}


@pytest.mark.parametrize("reason", BAD_ARGUMENTS)
def test_arguments_are_checked_against_the_kernels_types(reason):
    device = CpuDevice()
    with pytest.raises(LaunchError, match=reason):
        device.prepare(p.Dropout(8, float32, 0.5), device.target.single(*BAD_ARGUMENTS[reason]))

"""Small cases of every problem, each named for what it could break."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pycnn.dtypes import ALL, DType, bfloat16, bool_, float32, int64, uint8
from pycnn.problems import (
    ActivationGrad,
    Augment,
    AvgPool,
    AvgPoolGrad,
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    Conv,
    ConvDgrad,
    ConvShape,
    ConvWgrad,
    CrossEntropy,
    Draw,
    Dropout,
    Epilogue,
    GatherBatch,
    GroupNorm,
    GroupNormGrad,
    LocalResponse,
    LocalResponseGrad,
    Map,
    MaxPool,
    MaxPoolGrad,
    Moments,
    PoolIndices,
    PoolShape,
    Problem,
    Random,
    RandomIntegers,
    Reduce,
    Resample,
    Scatter,
    Softmax,
    SoftmaxGrad,
    Sort,
    Take,
    Update,
    View,
    Window,
)
from pycnn.problems.expression import ARITY
from pycnn.problems.optimiser import MOMENTS
from pycnn.problems.random import Cast

Named = Iterator[tuple[str, Problem]]

CONV_SHAPES = {
    "whole_tiles": ConvShape.checked((2, 32, 8, 8), (64, 32, 3, 3), padding=(1, 1)),
    "rgb_oblong_filter": ConvShape.checked((3, 3, 9, 7), (10, 3, 5, 3), padding=(2, 1)),
    "last_row_unread": ConvShape.checked((2, 7, 8, 7), (17, 7, 3, 3), stride=(2, 2)),
    "stride_above_kernel": ConvShape.checked((2, 5, 7, 9), (3, 5, 1, 2), (2, 3), (1, 0)),
    "dilated_groups": ConvShape.checked((2, 6, 9, 8), (10, 3, 2, 3), (1, 2), "same", (3, 2), 2),
    "depthwise": ConvShape.checked((2, 20, 7, 6), (20, 1, 3, 3), (2, 1), (1, 1), groups=20),
    "dense": ConvShape.dense(19, 70, 37),
    "empty_batch": ConvShape.checked((0, 3, 8, 8), (4, 3, 3, 3)),
}

_WINDOWS = {
    "two_by_two": Window.checked("pool", (7, 6), (2, 2), (2, 2)),
    "overlap_ceil": Window.checked("pool", (8, 9), (3, 3), (2, 2), (1, 1), ceil_mode=True),
    "adaptive": Window.adaptive("pool", (5, 7), (3, 4)),
}
_SILU = "silu(x0)"


def cases(dtype: DType, wide: bool = False) -> dict[str, Problem]:
    """The cases in one floating-point type. Those that have no such type come with float32.

    `wide` adds a layer that is slow to simulate, but is offered the tiles that real models use.
    """
    tables = [_convolution, _fused, _pooling, _indexing, _rows, _normalisation, _maps]
    tables += [_group_norm, _resampling, _sampling, _random, _updates]
    named = [case for table in tables for case in table(dtype)]
    if dtype == float32:
        named += _untyped()
    if wide:
        named += _wide(dtype)
    return {f"{type(problem).__name__}-{name}": problem for name, problem in named}


def _convolution(dtype: DType) -> Named:
    for name, shape in CONV_SHAPES.items():
        yield name, Conv(shape, dtype, epilogue=Epilogue(bias=True))
        yield name, ConvDgrad(shape, dtype)
        yield name, ConvWgrad(shape, dtype, bias=True)


def _wide(dtype: DType) -> Named:
    # Planners drop a tile that is half empty, so the largest need over 128 rows and columns.
    shape = ConvShape.checked((3, 136, 13, 9), (136, 136, 3, 2), (2, 1), (1, 0))
    yield "wide", Conv(shape, dtype)
    yield "wide_statistics", Conv(shape, dtype, epilogue=Epilogue(statistics=True))
    yield "wide", ConvDgrad(shape, dtype)
    summed = ActivationGrad("relu_grad(x0 + x1, z)", 1e-5)
    yield "wide_sums", ConvDgrad(shape, dtype, activation_grad=summed)
    yield "wide", ConvWgrad(shape, dtype)


def _fused(dtype: DType) -> Named:
    odd = ConvShape.checked((3, 16, 7, 9), (24, 16, 3, 3), padding=(1, 1))
    dense = CONV_SHAPES["dense"]
    yield "block", Conv(odd, dtype, epilogue=Epilogue(True, pool=True, activation="relu"))
    yield "statistics", Conv(odd, dtype, epilogue=Epilogue(statistics=True))
    yield "dropout", Conv(dense, dtype, epilogue=Epilogue(True, activation="tanh", dropout=0.3))
    yield "pooled", ConvDgrad(odd, dtype, pooled=True, activation_grad=ActivationGrad("relu_grad"))
    yield (
        "activation_grad",
        ConvDgrad(dense, dtype, activation_grad=ActivationGrad("relu_grad(x0, x1) * 2")),
    )
    summed = ActivationGrad("tanh_grad(x0, tanh(z))", 1e-5)
    yield "pooled_sums", ConvDgrad(odd, dtype, pooled=True, activation_grad=summed)
    yield "dropout", ConvDgrad(odd, dtype, activation_grad=ActivationGrad("gelu_grad"), dropout=0.3)
    keyed = Epilogue(True, True, f"{_SILU}, x0", pool_key=_SILU)
    yield "keyed_pool", Conv(odd, dtype, epilogue=keyed)
    yield "residual", Conv(odd, dtype, epilogue=Epilogue(True, activation="relu(x0 + x1)"))
    for name, (shape, gradient) in {
        "sums": (odd, "gelu_grad(x0, z)"),
        "residual_sums": (CONV_SHAPES["stride_above_kernel"], "relu_grad(x0 + x1, x2)"),
        "depthwise_sums": (CONV_SHAPES["depthwise"], "relu6_grad(x0, z)"),
        "grouped_sums": (CONV_SHAPES["dilated_groups"], "copy"),
    }.items():
        yield name, ConvDgrad(shape, dtype, activation_grad=ActivationGrad(gradient, 1e-5))
    yield "flattened", Conv(odd, dtype, epilogue=Epilogue(True, True, "relu"), transposed=(12, 24))
    yield "unflattened", ConvDgrad(dense, dtype, transposed=(10, 7))
    yield "pooled", ConvWgrad(odd, dtype, pooled=True, bias=True)


def _pooling(dtype: DType) -> Named:
    max_windows = _WINDOWS | {
        "dilated": Window.checked("pool", (7, 8), (2, 3), (1, 2), (1, 1), (2, 2)),
        "wide_mask": Window.checked("pool", (17, 18), (17, 17)),
    }
    for (name, window), channels in zip(max_windows.items(), (32, 7, 17, 1, 2), strict=True):
        shape = PoolShape.checked("pool", 2, channels, window)
        yield name, MaxPool(shape, dtype)
        yield name, MaxPoolGrad(shape, dtype)
        if dtype == float32:
            yield name, PoolIndices(shape)
    for name in ("overlap_ceil", "adaptive"):
        yield f"keyed_{name}", MaxPool(PoolShape(2, 20, _WINDOWS[name]), dtype, "abs")
    averages: list[tuple[str, Any]] = [("two_by_two", 1), ("adaptive", "padded")]
    averages += [("overlap_ceil", "padded"), ("overlap_ceil", "pixels")]
    for name, divisor in averages:
        shape = PoolShape.checked("pool", 2, 20, _WINDOWS[name])
        yield f"{name}_{divisor}", AvgPool(shape, dtype, divisor)
        yield f"{name}_{divisor}", AvgPoolGrad(shape, dtype, divisor)


def _indexing(dtype: DType) -> Named:
    yield "repeats", Take(2, 5, 12, 7, dtype)
    yield "shared", Take(2, 24, 12, 7, dtype, shared=True, wraps=True)
    yield "clashes", Scatter(2, 5, 12, 7, dtype)
    yield "shared", Scatter(2, 24, 12, 7, dtype, shared=True, wraps=True)
    yield "top", Sort(2, 70, 3, dtype, descending=True, first=5)
    yield "in_place", Scatter(2, 24, 12, 7, dtype, shared=True, in_place=True)
    yield "added_in_place", Scatter(1, 5, 12, 19, dtype, accumulate=True, in_place=True)
    yield "sums", Scatter(2, 5, 12, 19, dtype, accumulate=True, wraps=True)
    yield "shared_sums", Scatter(2, 136, 9, 100, dtype, shared=True, accumulate=True)


def _rows(dtype: DType) -> Named:
    extents = {"short": (37, 10, 1), "long": (2, 5003, 1), "strided": (3, 37, 19)}
    for name, extent in extents.items():
        for op in ("sum", "argmax"):
            yield f"{op}_{name}", Reduce(*extent, dtype, op)
        yield name, Sort(*extent, dtype, descending=name == "strided")
        for log in (False, True):
            yield f"{name}{'_log' * log}", Softmax(*extent, dtype, log)
            yield f"{name}{'_log' * log}", SoftmaxGrad(*extent, dtype, log)
    yield "mean_all", Reduce(1, 70_001, 1, dtype, "mean")
    yield "squares", Reduce(2, 300, 1, dtype, "sum_squares")
    yield "max_tall", Reduce(1, 3000, 5, dtype, "max")
    yield "sum_nothing", Reduce(3, 0, 2, dtype, "sum")
    yield "mean", CrossEntropy(50, 10, dtype)
    yield "narrow", CrossEntropy(19, 12, dtype, narrow=True)
    yield "many_rows", CrossEntropy(1100, 3, dtype, "sum")
    yield "smoothed_weighted", CrossEntropy(9, 1003, dtype, smoothing=0.1, weighted=True)
    yield "nll_unreduced", CrossEntropy(9, 17, dtype, "none", 2, weighted=True, logits=False)


def _normalisation(dtype: DType) -> Named:
    for name, shape in {"image": (3, 13, 11, 24), "matrix": (5, 1, 1, 37)}.items():
        yield name, Moments(shape, dtype)
        yield name, BatchNorm(shape, dtype, momentum=0.1)
        yield name, BatchNormGrad(shape, dtype)
    odd = (2, 5, 7, 20)
    yield "residual", BatchNorm(odd, dtype, momentum=0.1, activation="relu(x0 + x1)", counted=True)
    yield "two_results", BatchNorm(odd, dtype, activation="s = x0 + x1; gelu(s) * x2, s")
    for name, window in _WINDOWS.items():
        shape = (2, *window.image, 24)
        yield name, BatchNorm(shape, dtype, pool=window, activation="relu")
        keyed = BatchNorm(shape, dtype, pool=window, pool_key=_SILU, activation=f"{_SILU}, x0")
        yield f"keyed_{name}", keyed
        if window.rows.stride:
            yield name, BatchNormGrad(shape, dtype, pooled=window)
    yield "plain", BatchNormSums(odd, dtype)
    yield "residual", BatchNormSums(odd, dtype, activation_grad="relu_grad(x0 + x1, x2)")
    yield "recomputed", BatchNormSums(odd, dtype, activation_grad="gelu_grad(x0, z + x1)")
    yield "frozen", BatchNormGrad(odd, dtype, frozen=True)
    yield "endless", LocalResponse((1, 2, 1, 6), dtype, 2**40, 2.0**40)
    yield "endless", LocalResponseGrad((1, 2, 1, 6), dtype, 2**40, 2.0**40)
    for size in (4, 5):
        yield f"size{size}", LocalResponse((2, 3, 2, 37), dtype, size, 0.8, 0.75, 2.0)
        yield f"size{size}", LocalResponseGrad((2, 3, 2, 37), dtype, size, 0.8, 0.75, 2.0)


def _group_norm(dtype: DType) -> Named:
    extents = {"groups": (3, 143, 24, 4), "instances": (2, 35, 7, 7), "one_group": (1, 9, 37, 1)}
    extents |= {"rows": (37, 1, 40, 1), "long_rows": (3, 1, 2503, 1)}
    for name, extent in extents.items():
        yield name, GroupNorm(*extent, dtype)
        yield name, GroupNormGrad(*extent, dtype)


def _resampling(dtype: DType) -> Named:
    yield "larger", Resample(2, 24, (5, 5), (9, 11), 40, dtype)
    yield "smaller", Resample(3, 3, (9, 12), (4, 3), 29, dtype)


def _maps(dtype: DType) -> Named:
    for op in ARITY:
        yield op, Map.dense(op, 1037, dtype)
    shape, dense = (3, 37, 41), View(dtype, 3 * 37 * 41, (37 * 41, 41, 1))
    row, column = View(dtype, 41, (0, 0, 1)), View(dtype, 37, (0, 1, 0))
    yield "broadcast", Map.strided("muladd", shape, (dense, row, column), dense)
    chain = "s = sigmoid(x0 * x1); where(x0 < 0.5, -inf, s), x0, s * (1 - s) + x2"
    others = dense._replace(dtype=float32), dense
    yield "chain", Map.strided(chain, shape, (dense, row, 3.0), dense, *others)
    yield "constant", Map.strided("sub", shape, (1.5, dense), dense)
    yield (
        "transpose",
        Map.strided("copy", shape, (dense._replace(strides=(37 * 41, 1, 37)),), dense),
    )
    yield "fill_slice", Map.strided("copy", (3, 9, 20), (7.0,), dense._replace(offset=45))
    yield "checked", replace(Map.dense("add", 37, dtype), checked=True)
    yield "compare", Map.dense("lt", 100, dtype, bool_)
    yield "empty", Map.dense("add", 0, dtype)
    yield "empty_slice", Map.strided("copy", (3, 0, 20), (7.0,), dense)


def _sampling(dtype: DType) -> Named:
    yield "some", Dropout(1037, dtype, 0.3)
    yield "all", Dropout(17, dtype, 1.0)
    yield "plain", GatherBatch(9, 5, 1, (7, 6), (7, 6), uint8, dtype)
    yield (
        "corner",
        GatherBatch(9, 5, 3, (9, 8), (5, 6), float32, dtype, Augment(1.0, anchor=(2, 0))),
    )
    yield "shifted", GatherBatch(9, 12, 3, (7, 6), (7, 6), uint8, dtype, Augment(0.5, shift=2))
    jitter = Augment(0.5, zoom=(0.6, 1.5), anchor=None)
    yield "zoomed", GatherBatch(9, 12, 2, (11, 12), (8, 6), uint8, dtype, jitter)
    turned = Augment(0.5, 1, (0.6, 1.5), None, rotate=180)
    yield "rotated", GatherBatch(9, 6, 2, (11, 12), (8, 6), uint8, dtype, turned)
    colours = Augment(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.5)
    yield "recoloured", GatherBatch(9, 2, 3, (47, 45), (47, 45), uint8, dtype, colours)
    both = colours._replace(flip=0.5, rotate=30)
    yield "distorted", GatherBatch(9, 6, 3, (7, 9), (5, 7), float32, dtype, both, (-1.0, 2.0))
    yield "grey_contrast", GatherBatch(9, 6, 1, (7, 6), (7, 6), uint8, dtype, Augment(contrast=1.5))


def _random(dtype: DType) -> Named:
    yield "uniform", Random.uniform(1037, dtype, -1.0, 3.0)
    yield "normal", Random.normal(1037, dtype, 0.5, 2.0)


def _updates(dtype: DType) -> Named:
    for rule in MOMENTS:
        yield (
            rule,
            Update(rule, (1037, 1, 64), dtype, guarded=rule == "adamw", checked=rule == "adam"),
        )


def _untyped() -> Named:
    yield "next", Draw()
    yield "with_cast", Draw(3, Cast(1037, float32, bfloat16))
    yield "copied", Update("adam", (64, 37), float32, weight_copy=bfloat16, copied=(1,))
    yield "integers", Map.dense("muladd", 37, int64)
    yield "whole_remainders", Map.dense("fmod(x0, x1) * 3", 37, int64)
    yield "count", Reduce(2, 300, 1, int64, "sum")
    yield "integers", Sort(2, 300, 1, int64, descending=True)
    yield "integers", Take(2, 5, 12, 7, int64)
    yield "integers", Scatter(1, 1, 12, 40, int64, accumulate=True)
    yield "few", RandomIntegers(1037, -3, 7)
    yield "nearly_all", RandomIntegers(37, -(2**63), 2**63 - 12345)
    for other in ALL:
        yield f"from_{other}", Map.dense("copy", 37, other, float32)
        yield f"to_{other}", Map.dense("abs", 37, float32, other)

"""The memory-bound problems on one batch of images, by the name of their row."""

from math import gcd

from pycnn.dtypes import DType, float32, uint8
from pycnn.problems import (
    Augment,
    AvgPool,
    AvgPoolGrad,
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    CrossEntropy,
    Draw,
    Dropout,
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
)

Rows = dict[str, Problem]

_STORED_IMAGES = 16


def pool(shape: PoolShape, dtype: DType) -> Rows:
    return {"forward": MaxPool(shape, dtype), "backward": MaxPoolGrad(shape, dtype)}


def relu(shape: PoolShape, dtype: DType) -> Rows:
    size = shape.n * _plane(shape) * shape.c
    return {
        "forward": Map.dense("relu", size, dtype),
        "backward": Map.dense("relu_grad", size, dtype),
    }


def softmax(shape: PoolShape, dtype: DType) -> Rows:
    """Over the channels of each pixel."""
    extent = shape.n * _plane(shape), shape.c, 1
    return {"forward": Softmax(*extent, dtype), "backward": SoftmaxGrad(*extent, dtype)}


def others(shape: PoolShape, dtype: DType) -> Rows:
    tables = _elementwise, _pooling, _normalisation, _rows, _training
    return {name: problem for table in tables for name, problem in table(shape, dtype).items()}


def _plane(shape: PoolShape) -> int:
    return shape.window.rows.size * shape.window.cols.size


def _elementwise(shape: PoolShape, dtype: DType) -> Rows:
    extent = n, plane, c = shape.n, _plane(shape), shape.c
    size = n * plane * c
    activations = ("relu6", "tanh", "sigmoid", "gelu")
    ops = ("copy", "add", "mul", "bce", *(a + end for a in activations for end in ("", "_grad")))
    image = View(dtype, size, (plane * c, c, 1))
    flat = View(dtype, size, (plane * c, 1, plane))
    joined = View(dtype, 2 * size, (2 * plane * c, 2 * c, 1))
    return {op: Map.dense(op, size, dtype) for op in ops} | {
        "flatten": Map.strided("copy", extent, (image,), flat),
        "concatenate": Map.strided("copy", extent, (image,), joined),
    }


def _pooling(shape: PoolShape, dtype: DType) -> Rows:
    indexed = shape.n, shape.c, _plane(shape), _plane(shape) // 4, dtype
    height, width = image = shape.window.image
    return {
        # Twice the size, with as many taps as bilinear has.
        "resample": Resample(
            shape.n, shape.c, image, (2 * height, 2 * width), 4 * sum(image), dtype
        ),
        "avg_pool": AvgPool(shape, dtype),
        "avg_pool_grad": AvgPoolGrad(shape, dtype),
        "pool_indices": PoolIndices(shape),
        "unpool": Scatter(*indexed),
        "unpool_grad": Take(*indexed),
        "scatter_add": Scatter(*indexed, accumulate=True),
    }


def _normalisation(shape: PoolShape, dtype: DType) -> Rows:
    groups = shape.n, _plane(shape), shape.c, gcd(shape.c, 8), dtype
    rows = shape.n * _plane(shape), 1, shape.c, 1, dtype
    return {
        "group_norm": GroupNorm(*groups),
        "group_norm_grad": GroupNormGrad(*groups),
        "layer_norm": GroupNorm(*rows),
        "layer_norm_grad": GroupNormGrad(*rows),
        "moments": Moments(shape.x, dtype),
        "batch_norm": BatchNorm(shape.x, dtype),
        "batch_norm_grad": BatchNormGrad(shape.x, dtype),
        "batch_norm_sums": BatchNormSums(shape.x, dtype),
        "lrn": LocalResponse(shape.x, dtype, 5, alpha=0.5),
        "lrn_grad": LocalResponseGrad(shape.x, dtype, 5, alpha=0.5),
    }


def _rows(shape: PoolShape, dtype: DType) -> Rows:
    pixels = shape.n * _plane(shape)
    return {
        "sum": Reduce(shape.n, _plane(shape) * shape.c, 1, dtype, "sum"),
        "global_pool": Reduce(shape.n, _plane(shape), shape.c, dtype, "mean"),
        "argmax": Reduce(pixels, shape.c, 1, dtype, "argmax"),
        "sort": Sort(pixels, shape.c, 1, dtype),
        "log_softmax": Softmax(pixels, shape.c, 1, dtype, log=True),
        "log_softmax_grad": SoftmaxGrad(pixels, shape.c, 1, dtype, log=True),
        "cross_entropy": CrossEntropy(pixels, shape.c, dtype, "sum"),
    }


def _training(shape: PoolShape, dtype: DType) -> Rows:
    size, image = shape.n * _plane(shape) * shape.c, shape.window.image
    augment = Augment(flip=0.5, shift=2)
    return {
        "draw": Draw(),
        "dropout": Dropout(size, dtype, 0.5),
        "rand": Random.uniform(size, dtype),
        "randn": Random.normal(size, dtype),
        "randint": RandomIntegers(size, 0, 10),
        "batch": GatherBatch(_STORED_IMAGES, shape.n, 3, image, image, uint8, dtype, augment),
        # Parameters are float32 at every precision.
        "momentum": Update("momentum", (size,), float32),
        "adam": Update("adam", (size,), float32),
    }

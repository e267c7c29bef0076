"""Problems that reach the branches of the CUDA planners which the common cases leave out."""

from pycnn.dtypes import bfloat16, float16, float32, float64, int64, uint8
from pycnn.problems import (
    Augment,
    AvgPool,
    AvgPoolGrad,
    BatchNorm,
    BatchNormGrad,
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

_DISTORTED = Augment(0.5, rotate=20, contrast=0.3, hue=0.1)


def two_by_two(shape):
    return PoolShape.two_by_two(1, shape[1:3], 1).window


def pool(n, c, image, *geometry, **options):
    return PoolShape.checked("pool", n, c, Window.checked("pool", image, *geometry, **options))


def transpose(batch, rows, columns, dtype, result=None):
    size = batch * rows * columns
    x = View(dtype, size, (rows * columns, 1, rows))
    y = View(dtype if result is None else result, size, (rows * columns, columns, 1))
    return Map.strided("copy", (batch, rows, columns), (x,), y)


def each_kernel(n):
    """One problem, of a batch of n, for every kernel."""
    small, wide = pool(n, 8, (7, 6), (3, 3), (2, 2), (1, 1)), pool(n, 4, (9, 8), (4, 3), (2, 2))
    image, rows = (n, 5, 7, 8), View(float16, n * 40, (8, 1))
    return {
        "map": Map("add", (n * 5, 8), (rows, View(float16, 8, (0, 1))), rows),
        "transpose": transpose(n, 72, 68, bfloat16, float32),
        "reduce": Reduce(n, 37, 4, float32, "argmax"),
        "softmax": Softmax(n, 40, 1, bfloat16),
        "softmax_backward": SoftmaxGrad(n, 9, 6, float64),
        "cross_entropy": CrossEntropy(n * 1100, 4, float32, weighted=True),
        "small_pool": MaxPool(small, bfloat16),
        "small_pool_backward": AvgPoolGrad(small, float16, "pixels"),
        "max_pool": MaxPool(wide, float32),
        "max_pool_backward": MaxPoolGrad(wide, float64),
        "avg_pool": AvgPool(wide, float16),
        "avg_pool_backward": AvgPoolGrad(wide, float32),
        "pool_indices": PoolIndices(small),
        "take": Take(n, 5, 12, 7, bfloat16),
        "scatter": Scatter(n, 5, 12, 7, float16),
        "scatter_add": Scatter(n, 8, 5, 7, bfloat16, accumulate=True, wraps=True),
        "sort": Sort(n, 1030, 1, float16, descending=True),
        "random_reals": Random.normal(n * 37, bfloat16),
        "random_integers": RandomIntegers(n * 37, 0, 10),
        "moments": Moments(image, float32),
        "normalise": BatchNorm(image, float32, pool=two_by_two(image), activation="relu"),
        "normalise_backward": BatchNormGrad(image, float64, pooled=two_by_two(image)),
        "local_response": LocalResponse(image, bfloat16, 5),
        "local_response_backward": LocalResponseGrad(image, float32, 3),
        "group_norm": GroupNorm(n, 35, 12, 2, float16),
        "group_norm_backward": GroupNormGrad(n, 35, 36, 3, float32),
        "layer_norm": GroupNorm(n, 1, 40, 1, bfloat16),
        "layer_norm_backward": GroupNormGrad(n, 1, 36, 1, float64),
        "resample": Resample(n, 4, (3, 4), (5, 6), 20, bfloat16),
        "drop": Dropout(n * 37, float16, 0.5),
        "gather_batch": GatherBatch(9, n, 3, (6, 4), (6, 4), uint8, float32, Augment(0.5, 1)),
        "distort_batch": GatherBatch(9, n, 3, (6, 4), (6, 4), uint8, float16, _DISTORTED),
        "update": Update("momentum", (n * 37, 5), float32),
        "draw": Draw(),
    }


_ODD = View(float32, 200, (1,), 3)
BRANCHES = {
    "unaligned_view": Map("neg", (100,), (_ODD,), _ODD._replace(offset=8)),
    "reversed_view": Map("neg", (100,), (View(float32, 100, (-1,), 99),), _ODD),
    "one_value_broadcast": Map(
        "mul", (99,), (View(float32, 1, (0,)), -2.5), View(float32, 99, (1,))
    ),
    "ragged_transpose": transpose(2, 65, 131, float64),
    "split_rows": Reduce(3, 17_000, 1, float32, "argmax"),
    "split_columns": Reduce(2, 700, 72, bfloat16, "sum"),
    "split_more_ways_than_members": Reduce(1, 1200, 33, float32, "max"),
    "one_position": Reduce(300, 1, 3, int64, "max"),
    "wide_strided_softmax": Softmax(2, 50, 16, bfloat16, log=True),
    "wide_block": Softmax(2, 20_000, 1, float32),
    "row_too_long_to_hold": Softmax(1, 44_000, 1, float32),
    "gradient_too_long_to_hold": SoftmaxGrad(1, 22_000, 1, float32),
    "classes_too_many_to_hold": CrossEntropy(2, 44_000, float32, "none"),
    "one_class": CrossEntropy(5, 1, float32),
    "global_average": AvgPool(pool(3, 24, (7, 9), (7, 9)), bfloat16),
    "pool_skips_pixels": MaxPoolGrad(pool(2, 4, (8, 9), (2, 1), (3, 2)), float32),
    "pool_of_stride_one": MaxPoolGrad(pool(2, 4, (4, 5), (3, 3), (1, 1), (1, 1)), float32),
    "split_moments": Moments((4, 20, 20, 40), float32),
    "split_gradient_sums": BatchNormGrad(
        (22, 21, 19, 8), float32, pooled=two_by_two((22, 21, 19, 8))
    ),
    "split_group_sums": GroupNormGrad(1, 2500, 8, 2, float32),
    "layer_too_long_to_hold": GroupNorm(1, 1, 44_000, 1, float32),
    "one_channel": BatchNorm((3, 9, 9, 1), float32, momentum=0.1, activation="add"),
    "packed_response": LocalResponseGrad((2, 3, 2, 24), bfloat16, 4, 0.8, 0.75, 2.0),
    "window_over_several_packs": LocalResponseGrad((1, 3, 2, 12), float64, 7, 0.8, 0.75, 0.0),
    "window_wider_than_channels": LocalResponseGrad((1, 3, 2, 8), float32, 21, 0.8),
    "many_parameters": Update("adam", (3, 0, 2100, *range(1, 70)), float32),
}

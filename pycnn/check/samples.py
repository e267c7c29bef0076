"""Random inputs that are valid for a problem."""

import numpy as np

from pycnn.dtypes import FLOATS, Array, bool_, uint8
from pycnn.problems import (
    BatchNormGrad,
    Conv,
    CrossEntropy,
    GatherBatch,
    Map,
    MaxPool,
    MaxPoolGrad,
    Moments,
    Operand,
    PoolIndices,
    PoolShape,
    Problem,
    Reduce,
    Resample,
    Scatter,
    Settings,
    Sort,
    Take,
)
from pycnn.reference import Values, solve

_SETTINGS = Settings(rate=0.1, weight_decay=0.05, beta1=0.9, beta2=0.75, eps=1e-3)
_POSITIVE = ("var", "running_var", "v", "weights")


def sample(problem: Problem, rng: np.random.Generator) -> Values:
    """An array of the right shape and type for each operand that the problem reads or updates."""
    return {
        operand.name: np.asarray(_sample(problem, operand, rng)).astype(operand.dtype)
        for operand in problem.inputs
    }


def _mask(shape: PoolShape, rng: np.random.Generator) -> Array:
    """Pooling one image gives taps that avoid the padding."""
    pool = MaxPool(shape._replace(n=1), FLOATS[-1])
    return np.broadcast_to(solve(pool, sample(pool, rng))["mask"], shape.y)


def _sample(problem: Problem, operand: Operand, rng: np.random.Generator) -> Array:
    name, shape = operand.name.rstrip("0123456789"), operand.shape
    match name, problem:
        case "fault", _:
            return np.zeros(shape)
        case "settings", _:
            return np.array(_SETTINGS)
        case "key" | "generator", _:
            return rng.integers(-(2**63), 2**63 - 1, shape)
        case "steps", _:
            return rng.integers(0, 3, shape)
        case "mask", MaxPoolGrad() | PoolIndices():
            return _mask(problem.shape, rng)
        case "mask", BatchNormGrad() if problem.pooled:
            return _mask(problem.pool_shape(problem.pooled), rng)
        case "mask", _:
            return rng.integers(0, 4, shape, np.uint8)
        case "labels", CrossEntropy():
            labels = rng.integers(0, problem.classes, shape)
            labels[3::4] = problem.ignored
            return labels
        case "indices", Scatter() | Take():
            return rng.integers(problem.lowest, problem.size, shape)
        case "starts", Resample():  # lines of any length, none included
            return np.sort(rng.integers(0, problem.taps + 1, shape))
        case "sources", Resample():
            return rng.integers(0, min(problem.image), shape)
        case "indices", GatherBatch():
            return rng.integers(0, problem.count, shape)
    if operand.dtype not in FLOATS:
        low, high = {bool_: (0, 2), uint8: (0, 256)}.get(operand.dtype, (-9, 10))
        return rng.integers(low, high, shape)
    if isinstance(problem, Sort):  # many ties, and every special value
        special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        return np.where(rng.random(shape) < 0.1, special, rng.standard_normal(shape).round(2))
    if name in _POSITIVE or (
        isinstance(problem, Map) and problem.op in ("log", "log1p", "sqrt", "pow")
    ):
        return rng.uniform(0.1, 2, shape)
    values = rng.standard_normal(shape, np.float64 if operand.dtype.itemsize == 8 else np.float32)
    if isinstance(problem, CrossEntropy) and not problem.logits:
        return -np.abs(values)  # log-probabilities
    if isinstance(problem, Reduce | Moments):
        return values + 1  # a sum that cancels would have no relative accuracy
    if isinstance(problem, Conv) and name == "w" and problem.epilogue.activation:
        return values * 3 / np.sqrt(values[0].size)  # or the activation would saturate everywhere
    return rng.uniform(-8, 8, shape) if isinstance(problem, Map) else values

"""Batch norm and local response norm."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import (
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    LocalResponse,
    LocalResponseGrad,
    Moments,
)
from pycnn.reference.registry import Values, reference_for

_PIXELS = (0, 1, 2)


@reference_for(Moments)
def moments(problem: Moments, x: Array) -> Values:
    return {"mean": x.mean(_PIXELS), "var": x.var(_PIXELS)}


@reference_for(BatchNorm)
def batch_norm(
    problem: BatchNorm,
    x: Array,
    mean: Array,
    var: Array,
    gamma: Array,
    beta: Array,
    **running: Array,
) -> Values:
    results = {"y": (x - mean) / np.sqrt(var + problem.eps) * gamma + beta}
    if problem.counted:
        results["count"] = running["count"] + 1
    if problem.momentum is not None:
        unbiased = var * problem.rows / (problem.rows - 1)
        for name, latest in (("running_mean", mean), ("running_var", unbiased)):
            results[name] = running[name] + problem.momentum * (latest - running[name])
    return results


@reference_for(BatchNormSums)
def batch_norm_sums(problem: BatchNormSums, dy: Array, x: Array, mean: Array, var: Array) -> Values:
    normalised = (x - mean) / np.sqrt(var + problem.eps)
    return {"dgamma": (dy * normalised).sum(_PIXELS), "dbeta": dy.sum(_PIXELS)}


@reference_for(BatchNormGrad)
def batch_norm_grad(
    problem: BatchNormGrad,
    dy: Array,
    x: Array,
    mean: Array,
    var: Array,
    gamma: Array,
    **sums: Array,
) -> Values:
    deviation = np.sqrt(var + problem.eps)
    if not problem.frozen:
        dy = dy - (sums["dbeta"] + (x - mean) / deviation * sums["dgamma"]) / problem.rows
    return {"dx": dy * gamma / deviation}


def _neighbour_sums(x: Array, before: int, after: int) -> Array:
    before, after = min(before, x.shape[3]), min(after, x.shape[3])
    padded = np.pad(x, [(0, 0)] * 3 + [(before, after)])
    return np.lib.stride_tricks.sliding_window_view(padded, before + after + 1, axis=3).sum(-1)


def _base(problem: LocalResponse | LocalResponseGrad, x: Array) -> Array:
    squares = _neighbour_sums(x * x, problem.size // 2, (problem.size - 1) // 2)
    return problem.k + problem.alpha / problem.size * squares


@reference_for(LocalResponse)
def local_response(problem: LocalResponse, x: Array) -> Values:
    return {"y": x / _base(problem, x) ** problem.beta}


@reference_for(LocalResponseGrad)
def local_response_grad(problem: LocalResponseGrad, dy: Array, x: Array) -> Values:
    base = _base(problem, x)
    dbase = -problem.beta * dy * x / base ** (problem.beta + 1)
    dsquares = _neighbour_sums(dbase, (problem.size - 1) // 2, problem.size // 2)
    return {"dx": dy / base**problem.beta + 2 * x * problem.alpha / problem.size * dsquares}

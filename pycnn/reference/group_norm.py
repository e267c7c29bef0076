"""Group norm."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import GroupNorm, GroupNormGrad
from pycnn.reference.registry import Values, reference_for

_GROUP = (1, 3)


def _grouped(problem: GroupNorm | GroupNormGrad, x: Array) -> Array:
    return x.reshape(
        problem.images, problem.pixels, problem.groups, problem.channels // problem.groups
    )


@reference_for(GroupNorm)
def group_norm(problem: GroupNorm, x: Array, gamma: Array, beta: Array) -> Values:
    x = _grouped(problem, x)
    mean, var = x.mean(_GROUP, keepdims=True), x.var(_GROUP, keepdims=True)
    normal = (x - mean) / np.sqrt(var + problem.eps)
    return {"y": normal.reshape(problem.shape) * gamma + beta, "mean": mean, "var": var}


@reference_for(GroupNormGrad)
def group_norm_grad(
    problem: GroupNormGrad, dy: Array, x: Array, mean: Array, var: Array, gamma: Array
) -> Values:
    deviation = np.sqrt(var + problem.eps)[:, None, :, None]
    normal = (_grouped(problem, x) - mean[:, None, :, None]) / deviation
    dnormal = _grouped(problem, dy * gamma)
    along = (dnormal * normal).mean(_GROUP, keepdims=True)
    return {
        "dx": (dnormal - dnormal.mean(_GROUP, keepdims=True) - normal * along) / deviation,
        "dgamma": (dy * normal.reshape(problem.shape)).sum((0, 1)),
        "dbeta": dy.sum((0, 1)),
    }

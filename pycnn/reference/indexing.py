"""Reading and writing by index."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import Scatter, Take
from pycnn.reference.registry import Values, reference_for


def checked_indices(indices: Array, bound: int, fault: Array) -> tuple[Array, Array]:
    """Which indices are in range, and the fault record after meeting them."""
    valid = (indices >= 0) & (indices < bound)
    return valid, fault if fault[0] or valid.all() else np.array([bound, indices[~valid][0]])


def _wrapped(problem: Take | Scatter, indices: Array) -> Array:
    return np.where((problem.lowest <= indices) & (indices < 0), indices + problem.size, indices)


@reference_for(Take)
def take(problem: Take, x: Array, indices: Array, fault: Array) -> Values:
    indices = _wrapped(problem, indices)
    valid, fault = checked_indices(indices, problem.size, fault)
    return {"y": np.where(valid, np.take_along_axis(x, indices * valid, 1), 0), "fault": fault}


@reference_for(Scatter)
def scatter(problem: Scatter, x: Array, indices: Array, fault: Array) -> Values:
    indices = np.broadcast_to(_wrapped(problem, indices), x.shape)
    valid, fault = checked_indices(indices, problem.size, fault)
    y = np.zeros((problem.n, problem.size, problem.c), x.dtype)
    for j in range(problem.count):
        n, c = np.nonzero(valid[:, j])
        places = n, indices[n, j, c], c
        y[places] = y[places] + x[n, j, c] if problem.accumulate else x[n, j, c]
    return {"y": y, "fault": fault}

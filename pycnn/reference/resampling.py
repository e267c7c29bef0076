"""Resampling."""

from itertools import pairwise

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import Resample
from pycnn.reference.registry import Values, reference_for


@reference_for(Resample)
def resample(problem: Resample, x: Array, starts: Array, sources: Array, weights: Array) -> Values:
    lines = [(sources[start:end], weights[start:end]) for start, end in pairwise(starts)]
    rows, columns = lines[: problem.out[0]], lines[problem.out[0] :]
    x = np.stack([np.einsum("niwc,i->nwc", x[:, at], w) for at, w in rows], 1)
    return {"y": np.stack([np.einsum("npjc,j->npc", x[:, :, at], w) for at, w in columns], 2)}

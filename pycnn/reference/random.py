"""Random fills."""

import numpy as np

from pycnn.dtypes import Array, float64
from pycnn.problems import Draw, Random, RandomIntegers
from pycnn.reference.registry import Values, reference_for
from pycnn.reference.sampling import _scramble, draw


def _words(key: Array, stream: int, count: int) -> Array:
    """The first 32-bit numbers of one of a key's streams; `count` is at most 2^32."""
    low, high = draw(Draw(), np.array([key, stream]))["key"].view(np.uint32)
    return _scramble(_scramble(np.arange(count, dtype=np.uint32) + low) ^ high).astype(np.uint64)


def _bits(key: Array, number: int, count: int) -> Array:
    return _words(key, 2 * number, count) << 32 | _words(key, 2 * number + 1, count)


@reference_for(Random)
def random(problem: Random, key: Array) -> Values:
    digits = 53 if problem.dtype == float64 else 24
    z, turn = ((_bits(key, number, problem.size) >> 64 - digits) / 2**digits for number in (0, 1))
    if problem.is_normal:
        z = np.sqrt(-2 * np.log(1 - z)) * np.sin(np.pi * (turn - 0.5 + 0.5**digits / 2))
    shift, scale, limit = problem.scaling
    return {"y": np.minimum(shift + scale * z, limit)}


@reference_for(RandomIntegers)
def random_integers(problem: RandomIntegers, key: Array) -> Values:
    bits = _bits(key, 0, problem.size).astype(object)
    return {"y": (problem.low + (bits * (problem.high - problem.low) >> 64)).astype(np.int64)}

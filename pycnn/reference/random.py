"""The counter-based generator, dropout and random fills."""

import numpy as np

from pycnn.dtypes import Array, float64
from pycnn.problems import Draw, Dropout, Random, RandomIntegers
from pycnn.reference.registry import Values, reference_for


def _scramble(bits: Array) -> Array:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def _random32(key: Array, count: int) -> Array:
    """The first `count` numbers of a key's stream."""
    low, high = key.reshape(1).view(np.uint32)
    return _scramble(_scramble(np.arange(count, dtype=np.uint32) + low) ^ high)


def random24(key: Array, count: int) -> Array:
    return (_random32(key, count) >> 8).astype(int)


def draw_key(seed: Array, count: Array) -> Array:
    bits = seed.view(np.uint64) + (count.view(np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return (bits ^ bits >> 31).view(np.int64)


@reference_for(Draw)
def draw(problem: Draw, generator: Array) -> Values:
    return {"key": draw_key(*generator.reshape(2, 1)), "generator": np.add(generator, (0, 1))}


@reference_for(Dropout)
def dropout(problem: Dropout, x: Array, key: Array) -> Values:
    return {"y": x * problem.scale * (random24(key, problem.size) >= problem.threshold)}


def _bits(key: Array, number: int, count: int) -> Array:
    """One of the two 64-bit numbers of each of at most 2^32 elements."""
    high, low = (_random32(each, count) for each in draw_key(key, 2 * number + np.arange(2)))
    return high.astype(np.uint64) << 32 | low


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

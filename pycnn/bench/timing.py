"""The one timing routine: implementations take turns, and each gets a median and a spread."""

import time
from collections.abc import Callable, Hashable, Mapping
from math import ceil
from typing import NamedTuple, TypeVar

import numpy as np

# The seconds that so many calls take, one after another.
Timer = Callable[[int], float]
K = TypeVar("K", bound=Hashable)

_SAMPLE_SECONDS = 0.01
# A call this long hides the cost of waking threads and refilling caches.
_LONG_CALL_SECONDS = 0.2
_WARM_UP_CALLS = 2
# The kernel counts other threads' time at its ticks, which may be 10 ms apart.
_TICK_SECONDS = 0.01
_MAX_SPIN_SECONDS = 10


class Timing(NamedTuple):
    seconds: float  # the median call
    spread: float  # the interquartile range of the samples, over their median


def race(timers: Mapping[K, Timer], rounds: int) -> dict[K, Timing]:
    """Each round gives every timer a turn, so that drift in the machine falls on all alike."""
    estimates = {key: _warm_up(timer) for key, timer in timers.items()}
    samples: dict[K, list[float]] = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            samples[key] += _turn(timer, estimates[key])
    return {key: _summary(each) for key, each in samples.items()}


def settle() -> None:
    """Waits for this process's threads to sleep: OpenMP's and BLAS's spin after their work."""
    for _ in range(round(_MAX_SPIN_SECONDS / _TICK_SECONDS)):
        before = time.process_time()
        time.sleep(_TICK_SECONDS)
        if time.process_time() - before < _TICK_SECONDS / 10:
            return
    raise RuntimeError(
        "Idle threads keep spinning, which would slow the other implementations. "
        "Unset OMP_WAIT_POLICY and GOMP_SPINCOUNT."
    )


def _warm_up(timer: Timer) -> float:
    """Roughly what one call takes."""
    return min(timer(1) for _ in range(_WARM_UP_CALLS))


def _turn(timer: Timer, estimate: float) -> list[float]:
    if estimate > _LONG_CALL_SECONDS:
        return [timer(1)]
    calls = ceil(_SAMPLE_SECONDS / estimate)
    timer(calls)  # the last turn was another implementation's
    return [timer(calls) / calls for _ in range(2)]


def _summary(samples: list[float]) -> Timing:
    low, median, high = np.percentile(samples, (25, 50, 75)).tolist()
    return Timing(median, (high - low) / median)

"""Shares the time that is left among the stages that are left."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from pycnn.bench.report.stages import Stage


def scheduled(stages: Sequence[Stage], seconds_left: Callable[[], float]) -> Iterator[Stage]:
    """The leading stages that have time, each with its limit raised by a share of the spare time.

    Run each before taking the next. If all use up their limits, the last ends at the deadline.
    """
    # The first stage always starts, or a short budget could never get past it.
    count = max(1, _fitting(stages, seconds_left()))
    while stages and count:
        # What one stage leaves goes to the others that were promised time, before any new stage.
        batch, stages = stages[:count], stages[count:]
        for index, stage in enumerate(batch):
            share = stage.limit and stage.limit / sum(each.limit for each in batch[index:])
            yield stage._replace(limit=share * seconds_left())
        count = _fitting(stages, seconds_left())


def _fitting(stages: Sequence[Stage], seconds: float) -> int:
    return sum(total <= seconds for total in accumulate(stage.limit for stage in stages))

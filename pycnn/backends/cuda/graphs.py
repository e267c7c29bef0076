"""CUDA graphs: capturing them, and finding which of two is faster. The GPU must be current."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from pycnn.backends.cuda.device import BoundCall

# How often each form of a graph is timed. The median leaves out its first launch, which uploads it.
_TURNS = 5


def capture(cuda: Any, bound: Sequence[BoundCall]) -> Any:
    """Compiling, loading and allocating are all done beforehand."""
    branches = {0, *(call.place.branch for call in bound)}
    streams = {branch: cuda.Stream(non_blocking=True) for branch in branches}
    origin, sides = streams[0], [streams[branch] for branch in branches - {0}]
    awaited = {at for call in bound for at in call.place.awaits}

    def mark(stream: Any) -> Any:
        return stream.record(cuda.Event(disable_timing=True))

    try:
        origin.begin_capture()
        for side in sides:
            side.wait_event(mark(origin))
        ends = {}
        for at, call in enumerate(bound):
            stream = streams[call.place.branch]
            for other in call.place.awaits:
                stream.wait_event(ends[other])
            call.loaded(call.addresses, stream.ptr)
            if at in awaited:
                ends[at] = mark(stream)
        for side in sides:
            origin.wait_event(mark(side))
        return origin.end_capture()
    except BaseException:
        # Ending a spoilt capture fails too, which must not hide the cause.
        with suppress(cuda.runtime.CUDARuntimeError):
            origin.end_capture()
        raise


class Race:
    """Graphs that give the same bits. They take turns at the real work, until one has won."""

    def __init__(self, cuda: Any, graphs: Sequence[Any]) -> None:
        self.seconds: list[float] = []  # of each graph, once the race is over
        self._cuda, self._graphs, self._best = cuda, graphs, graphs[0]
        self._laps: list[tuple[Any, Any]] = []

    def launch(self, stream: Any) -> None:
        graphs, laps = self._graphs, self._laps
        if len(graphs) > 1 and len(laps) < _TURNS * len(graphs):
            start = stream.record()
            graphs[len(laps) % len(graphs)].launch(stream)
            laps.append((start, stream.record()))
            return
        if laps and laps[-1][1].done:
            times = [self._cuda.get_elapsed_time(*lap) / 1000 for lap in laps]
            self.seconds = [median(times[at :: len(graphs)]) for at in range(len(graphs))]
            self._best = graphs[self.seconds.index(min(self.seconds))]
            self._graphs, self._laps = [self._best], []
        self._best.launch(stream)

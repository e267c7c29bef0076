"""CUDA graphs: capturing them, and finding which of several is fastest. The GPU must be current."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from operator import attrgetter
from statistics import median
from typing import Any

from pycnn.backends.cuda.device import BoundCall
from pycnn.backends.device import Slots

# How often each form of a graph is timed. The median leaves out its first launch, which uploads it.
_TURNS = 5
_ADDRESS = attrgetter("address")


class Graph:
    """Compiling, loading and allocating are all done beforehand. It holds on to the calls."""

    def __init__(self, cuda: Any, bound: Sequence[BoundCall], movable: Sequence[Slots]) -> None:
        self._calls: list[Any] = [call._replace(addresses=[*call.addresses]) for call in bound]
        self._movable = movable
        self._moved_to: list[int] = []
        # The kernels of the calls that use a movable buffer.
        self._nodes: dict[int, list[int]] = {call: [] for slots in movable for call, _ in slots}
        branches = sorted({0, *(call.place.branch for call in bound)})
        streams = {branch: cuda.Stream(non_blocking=True) for branch in branches}
        try:
            streams[0].begin_capture()
            self._issue(cuda, streams)
            self._graph = streams[0].end_capture()
        except BaseException:
            # Ending a spoilt capture fails too, which must not hide the cause.
            with suppress(cuda.runtime.CUDARuntimeError):
                streams[0].end_capture()
            raise

    def launch(self, stream: Any, moved: Sequence[Any] = ()) -> None:
        if (addresses := list(map(_ADDRESS, moved))) != self._moved_to:
            self._move(addresses)
        self._graph.launch(stream)

    def _issue(self, cuda: Any, streams: dict[int, Any]) -> None:
        def mark(stream: Any) -> Any:
            return stream.record(cuda.Event(disable_timing=True))

        origin, *sides = streams.values()
        for side in sides:
            side.wait_event(mark(origin))
        ends = dict.fromkeys(at for call in self._calls for at in call.place.awaits)
        for at, call in enumerate(self._calls):
            stream = streams[call.place.branch]
            for other in call.place.awaits:
                stream.wait_event(ends[other])
            if at in self._nodes:
                self._nodes[at] = call.loaded.capture(call.addresses, stream.ptr)
            else:
                call.loaded(call.addresses, stream.ptr)
            if at in ends:
                ends[at] = mark(stream)
        for side in sides:
            origin.wait_event(mark(side))

    def _move(self, addresses: list[int]) -> None:
        # Forgotten first, so that after an interruption all are set again.
        before, self._moved_to, changed = self._moved_to, [], set()
        for slots, address, old in zip_longest(self._movable, addresses, before):
            for at, operand in slots if address != old else ():
                self._calls[at].addresses[operand] = address
                changed.add(at)
        for at in changed:
            call = self._calls[at]
            call.loaded.readdress(call.addresses, self._graph.graphExec, self._nodes[at])
        self._moved_to = addresses


class Race:
    """Graphs that give the same bits. They take turns at the real work, until one has won."""

    def __init__(self, cuda: Any, graphs: Sequence[Graph]) -> None:
        self.seconds: list[float] = []  # of each graph, once the race is over
        self._cuda, self._graphs, self._best = cuda, graphs, graphs[0]
        self._laps: list[tuple[Any, Any]] = []

    def launch(self, stream: Any, moved: Sequence[Any]) -> None:
        graphs, laps = self._graphs, self._laps
        if len(graphs) > 1 and len(laps) < _TURNS * len(graphs):
            start = stream.record()
            graphs[len(laps) % len(graphs)].launch(stream, moved)
            laps.append((start, stream.record()))
            return
        if laps and laps[-1][1].done:
            times = [self._cuda.get_elapsed_time(*lap) / 1000 for lap in laps]
            self.seconds = [median(times[at :: len(graphs)]) for at in range(len(graphs))]
            self._best = graphs[self.seconds.index(min(self.seconds))]
            self._graphs, self._laps = [self._best], []
        self._best.launch(stream, moved)

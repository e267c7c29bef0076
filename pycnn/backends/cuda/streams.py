"""Follows CuPy's current stream, and keeps a GPU's work in one order across streams and threads.

That order lets freed memory be reused at once, and all kernels share one set of ticket counters.
"""

import threading
from typing import Any

# cudaStreamPerThread: the same handle names another stream in each thread.
_PER_THREAD = 2


class StreamOrder:
    def __init__(self, cuda: Any, ordinal: int) -> None:
        # Held from `follow` until the work is queued, or another thread could slip in between.
        self.lock = threading.RLock()
        self._cuda, self._ordinal = cuda, ordinal
        self._latest = cuda.Stream.null
        with cuda.Device(ordinal):
            self._handover = cuda.Event(disable_timing=True)

    def follow(self) -> Any:
        """The stream for this thread's next work, which will start after all that came before."""
        stream = self._cuda.get_current_stream(self._ordinal)
        if stream.ptr == _PER_THREAD:
            stream = self._cuda.Stream.null  # which the driver orders with every such stream
        if stream.ptr and stream.is_capturing():
            raise RuntimeError(
                "CuPy's current stream is capturing a graph, which would not keep pycnn's memory "
                "alive. Use pycnn.compile to make a graph."
            )
        if stream.ptr != self._latest.ptr:
            with self._cuda.Device(self._ordinal):
                self._handover.record(self._latest)
                stream.wait_event(self._handover)
            self._latest = stream  # held, so that it is not destroyed before the next handover
        return stream

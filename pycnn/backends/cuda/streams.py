"""Follows CuPy's current stream, and keeps a GPU's work in one order across streams and threads.

That order lets freed memory be reused at once, and all kernels share one set of ticket counters.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

# cudaStreamPerThread: the same handle names another stream in each thread.
_PER_THREAD = 2


class ForeignStream(NamedTuple):
    """A cudaStream_t in the form that CuPy takes."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle  # the protocol's version comes first


@contextmanager
def using(cuda: Any, stream: Any) -> Iterator[None]:
    """As `with stream`, which on leaving would forget a stream that was chosen by `use()`."""
    previous = cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        previous.use()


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
        _refuse_capture(stream)
        if stream.ptr != self._latest.ptr:
            _refuse_capture(self._latest)  # the event would draw this stream into that capture
            with self._cuda.Device(self._ordinal):
                self._handover.record(self._latest)
                stream.wait_event(self._handover)
            self._latest = stream  # held, so that it is not destroyed before the next handover
        return stream


def _refuse_capture(stream: Any) -> None:
    if stream.ptr and stream.is_capturing():
        raise RuntimeError(
            "pycnn cannot run while its stream is capturing a CUDA graph, which would not keep "
            "its memory alive. Use pycnn.compile to make a graph."
        )

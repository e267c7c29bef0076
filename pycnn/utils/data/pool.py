"""A loader's worker processes, as its own process sees them."""

import multiprocessing
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

from pycnn.backends import get_device
from pycnn.utils.data.fetch import Source
from pycnn.utils.data.transfer import Slot, tensors_held_by
from pycnn.utils.data.worker import Failure, Job, Request, WorkerInfo, work

_GRACE = 5.0  # the seconds in which workers may finish the batches that they have begun


class _Worker:
    def __init__(self, context: Any, job: Job, info: WorkerInfo, slots: int) -> None:
        self.slots = [Slot() for _ in range(slots)]
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(
            target=work, args=(job, info, far_end, self.slots), daemon=True
        )
        with far_end:
            self.process.start()

    def send(self, request: Request | None) -> None:
        with suppress(ConnectionError):  # its death is reported when its reply is due
            self.pipe.send(request)


class WorkerPool:
    """Hands out batches in turn, so that they come in the sampler's order."""

    def __init__(self, loader: Any, source: Source, seed: int) -> None:
        context = loader.multiprocessing_context
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._timeout, self._persistent = loader.timeout or None, loader.persistent_workers
        self._workers: list[_Worker] = []
        self._pending: deque[tuple[_Worker, int]] = deque()  # with the slot that each will fill
        self._epoch = 0
        # Also runs when the pool is collected or Python exits, and never in a forked child.
        self._close = Finalize(self, _shut_down, (self._workers,), exitpriority=0)
        job, count = _job(source, loader.worker_init_fn), loader.num_workers
        for at in range(count):
            info = WorkerInfo(at, count, seed + at, source.dataset)
            self._workers.append(_Worker(context, job, info, loader.prefetch_factor))

    @property
    def is_open(self) -> bool:
        return self._close.still_active()

    def start_epoch(self, keys: Iterator[Any]) -> None:
        while self._pending:
            self._next_reply()
        self._keys, self._epoch = keys, self._epoch + 1
        for slot in range(len(self._workers[0].slots)):
            for worker in self._workers:
                self._request(worker, slot)

    def __next__(self) -> Any:
        while self._pending:
            worker, slot, reply = self._next_reply()
            if reply is None:
                continue
            try:
                if isinstance(reply, Failure):
                    raise reply.error()
                return worker.slots[slot].read(reply)
            finally:
                self._request(worker, slot)
        if not self._persistent:
            self._close()
        raise StopIteration

    def _request(self, worker: _Worker, slot: int) -> None:
        for key in islice(self._keys, 1):
            worker.send(Request(self._epoch, slot, key))
            self._pending.append((worker, slot))

    def _next_reply(self) -> tuple[_Worker, int, Any]:
        if not self.is_open:
            raise RuntimeError("This DataLoader has lost a worker. Start a new epoch.")
        worker, slot = self._pending[0]
        processes = {each.process.sentinel: each.process for each in self._workers}
        if not (ready := wait([worker.pipe, *processes], self._timeout)):
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds.")
        if worker.pipe in ready:
            with suppress(EOFError, ConnectionError):
                reply = worker.pipe.recv()
                self._pending.popleft()
                return worker, slot, reply
        dead = worker.process if worker.pipe in ready else processes[ready[0]]
        self._close()
        raise RuntimeError(
            f"DataLoader worker (pid {dead.pid}) exited unexpectedly, with code {dead.exitcode}. "
            "With num_workers=0 the cause may be easier to see."
        )


def _job(source: Source, init_fn: Any) -> Job:
    """Workers have only the CPU, so they get copies of what the data set keeps on a GPU."""
    default = get_device()
    held = [] if default.type == "cpu" else tensors_held_by(source, init_fn)
    copies = [(own, own.detach().cpu()) for own in held if own.device.type != "cpu"]
    # Batches arrive where they would have been made without workers.
    devices = {own.device for own in held}
    return Job(source, init_fn, copies, (devices.pop() if len(devices) == 1 else default).name)


def _shut_down(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.send(None)
    deadline = time.monotonic() + _GRACE
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()
        worker.process.join()
        for each in (worker.pipe, *worker.slots):
            each.close()
    workers.clear()

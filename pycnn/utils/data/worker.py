"""What runs in a loader's worker process."""

import gc
import os
import pickle
import random
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from pycnn.backends import default_device
from pycnn.core import Tensor
from pycnn.core.host import set_num_threads
from pycnn.core.random import seeded
from pycnn.core.recorder import eagerly
from pycnn.utils.data.dataset import IterableDataset
from pycnn.utils.data.fetch import Source
from pycnn.utils.data.transfer import Slot


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


class Job(NamedTuple):
    source: Source
    init_fn: Callable[[int], object] | None
    host_copies: list[tuple[Tensor, Tensor]]  # each of the data set's tensors that is on a GPU
    device: str  # where the batches are bound


class Request(NamedTuple):
    """The reply is the sizes of what the slot now holds, a Failure, or None at a stream's end."""

    epoch: int
    slot: int
    key: Any  # an index, or a list of them


class _Verbatim(str):
    __repr__ = str.__str__  # KeyError prints the repr of its message


class Failure(NamedTuple):
    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: Exception, worker: int) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        place = f"{type(error).__name__} in DataLoader worker process {worker}"
        return cls(
            next(filter(_pickles, type(error).__mro__)), f"Caught {place}.\nOriginal {trace}"
        )

    def error(self) -> Exception:
        try:
            return self.kind(_Verbatim(self.message))
        except Exception:  # its constructor wants more than a message
            return RuntimeError(self.message)


def _pickles(kind: type) -> bool:
    with suppress(pickle.PicklingError, AttributeError):
        return bool(pickle.dumps(kind))
    return False


_info: WorkerInfo | None = None
_inherited: list[Any] = []  # GPU memory, held so that it is never freed here


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its number, seed and copy of the data set. Elsewhere, None."""
    return _info


def work(job: Job, info: WorkerInfo, pipe: Connection, slots: list[Slot]) -> None:
    global _info
    _info = info
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the parent's to act on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A forked process cannot use its parent's GPU, not even to free memory.
    gc.freeze()
    os.environ["PYCNN_DEVICE"] = "cpu"  # for any threads that the data set starts
    with default_device("cpu"), eagerly(), seeded(info.seed), suppress(ConnectionError, EOFError):
        for own, copy in job.host_copies:
            _inherited.append((own.detach(), own.grad))
            own.data = copy
        _seed_and_limit_threads(info.seed)
        _serve(job, info.id, pipe, slots)


def _seed_and_limit_threads(seed: int) -> None:
    random.seed(seed)
    # Scrambled, since NumPy's legacy generator is the same algorithm as Python's.
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    set_num_threads(1)
    if torch := sys.modules.get("torch"):  # a data set may use torchvision's transforms
        torch.manual_seed(seed)
        torch.set_num_threads(1)


def _serve(job: Job, worker: int, pipe: Connection, slots: list[Slot]) -> None:
    epoch = None
    for request in _requests(pipe):
        try:
            if epoch is None and job.init_fn is not None:
                job.init_fn(worker)
            if epoch != request.epoch:
                epoch, fetch = request.epoch, job.source.fetcher()
            reply = slots[request.slot].write(fetch(request.key), job.device)
        except Exception as error:
            ended = isinstance(error, StopIteration) and isinstance(
                job.source.dataset, IterableDataset
            )
            pipe.send(None if ended else Failure.of(error, worker))
        else:
            pipe.send(reply)


def _requests(pipe: Connection) -> Iterator[Request]:
    """Ends as soon as the parent says so or dies, whatever it had asked for before."""
    parent: Any = parent_process()
    waiting: deque[Request] = deque()
    while True:
        if not (ready := wait([pipe, parent.sentinel], 0 if waiting else None)):
            yield waiting.popleft()
        elif parent.sentinel in ready or (request := pipe.recv()) is None:
            return
        else:
            waiting.append(request)

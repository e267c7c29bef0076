"""The processes that share a run: one, or all that `mpiexec` started."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from pycnn.backends import Device, DeviceUnavailable, get_device
from pycnn.backends.cuda import pci_addresses
from pycnn.core.context import no_grad
from pycnn.core.host import get_num_threads, set_num_threads
from pycnn.core.tensor import Tensor
from pycnn.terminal import note

T = TypeVar("T")
# A host and a PCI address. Ordinals will not do, as each rank may be shown different GPUs.
GpuId = tuple[str, str]
# Where the launchers of MPICH (and those built on it) and of Open MPI put the number of ranks.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class Ranks:
    """A single process, for which there is nothing to exchange."""

    rank, size = 0, 1

    def share(self, count: int) -> slice:
        """This rank's part of so many things. Parts differ in length by one at most."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def device(self, name: str | Device | None) -> Device:
        return get_device(name)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Only the first rank does the work, and all get its result."""
        return work()

    def gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Gives every rank the first one's values."""

    def all_reduce(self, values: Tensor) -> None:
        """Replaces each rank's values by the sum over all ranks."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        yield


class MpiRanks(Ranks):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except ImportError as error:
            raise ImportError("Training under mpiexec needs: pip install 'pycnn[mpi]'") from error
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        if self.size == 1:
            raise RuntimeError("This mpiexec belongs to another MPI library than mpi4py loads.")
        self._machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self._nccl_sum: Callable[[Any], None] | None = None

    def device(self, name: str | Device | None) -> Device:
        """The ranks on a machine take a GPU each, or else share out its cores."""
        name = name or os.environ.get("PYCNN_DEVICE")
        any_gpu = not name or name == "cuda"
        free = _free_gpu(self.gather(_visible_gpus() if any_gpu else []), self.rank)
        try:
            device = get_device(f"cuda:{free}" if any_gpu else name)
        except DeviceUnavailable:
            if name:
                raise
            device = get_device("cpu")
        if set(self.gather(device.type)) != {device.type}:
            raise RuntimeError("Only some ranks have a GPU. Start one rank for each GPU.")
        if device.type == "cpu":
            _share_cores(self._machine.size)
        self._nccl_sum = None
        if device.type == "cuda":
            gpu: Any = device
            if len(set(self.gather(_visible_gpus()[gpu.ordinal]))) == self.size:  # as NCCL demands
                self._nccl_sum = nccl_sum(self, gpu)
        return device

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        return self._world.bcast(work() if self.rank == 0 else None)

    def gather(self, value: T) -> list[T]:
        return self._world.allgather(value)

    @no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            data = each.device.fetch(each.memory)
            self._world.Bcast(data)
            each.storage.write(data)

    def all_reduce(self, values: Tensor) -> None:
        if self._nccl_sum is not None:
            return self._nccl_sum(values.memory)
        on_host = values.device.type == "cpu"
        data: Any = values.memory if on_host else values.device.fetch(values.memory)
        self._world.Allreduce(self._mpi.IN_PLACE, data.view(values.dtype))
        if not on_host:
            values.storage.write(data)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """The other ranks would wait for ever for one that has failed, so it ends the job."""
        try:
            yield
        except Exception as error:
            if self.rank:
                time.sleep(1)  # if all fail alike, the first rank's message is enough
            note(f"Error on rank {self.rank} of {self.size}: {error or type(error).__name__}")
            sys.stderr.flush()
            self._world.Abort(1)
            os._exit(1)  # MPICH's abort may return before the launcher has ended this process


def _visible_gpus() -> list[GpuId]:
    return [(socket.gethostname(), address) for address in pci_addresses()]


def _free_gpu(visible: list[list[GpuId]], rank: int) -> int:
    """Each rank in turn takes the first free GPU that it sees. With none, it is past the last."""
    taken: set[GpuId] = set()
    for gpus in visible[: rank + 1]:
        ordinal = next((at for at, gpu in enumerate(gpus) if gpu not in taken), len(gpus))
        taken.update(gpus[ordinal : ordinal + 1])
    return ordinal


def nccl_sum(ranks: Ranks, gpu: Any) -> Callable[[Any], None]:
    """A function that sums float32 memory over the ranks' GPUs, in the stream of our kernels."""
    from cupy.cuda import nccl

    if not nccl.available:
        raise ImportError("Several GPUs need NCCL: pip install nvidia-nccl-cu13 (or -cu12).")
    name = ranks.on_rank_zero(nccl.get_unique_id)
    with gpu.stream():
        communicator = nccl.NcclCommunicator(ranks.size, name, ranks.rank)

    def all_reduce(memory: Any) -> None:
        in_place = memory.address, memory.address, memory.nbytes // 4
        with gpu.stream() as stream:
            communicator.allReduce(*in_place, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)

    return all_reduce


def _share_cores(ranks: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        set_num_threads(max(1, min(get_num_threads(), (os.cpu_count() or 1) // ranks)))


@cache
def current_ranks() -> Ranks:
    launched = any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES)
    return MpiRanks() if launched else Ranks()

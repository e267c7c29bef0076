"""Passing batches between processes, through files in memory that are used again and again."""

import gc
import io
import os
import pickle
import sys
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from types import FunctionType, ModuleType
from typing import Any

from pycnn.backends import Device, get_device
from pycnn.core import Tensor
from pycnn.core.creation import as_dtype
from pycnn.core.storage import Storage
from pycnn.problems import Shape


class Slot:
    """Holds one batch. It has no name, so nothing is left behind however a process ends."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            descriptor = os.memfd_create("pycnn-batch")
        else:
            with TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self._file = Connection(descriptor)  # which any start method can hand to a child

    def write(self, batch: Any, device: str) -> list[int]:
        """Stores a batch whose tensors are bound for a device, and gives its parts' sizes."""
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(structure := io.BytesIO(), 5, buffer_callback=buffers.append)
        pickler.device = device
        pickler.dump(batch)
        with open(self._file.fileno(), "wb", closefd=False) as file:
            file.seek(0)
            return [
                file.write(part) for part in (structure.getbuffer(), *(b.raw() for b in buffers))
            ]

    def read(self, sizes: list[int]) -> Any:
        parts: list[Any] = [get_device("cpu").allocate(size) for size in sizes]
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for part in parts:
                file.readinto(part)
        return pickle.loads(parts[0], buffers=parts[1:])

    def close(self) -> None:
        os.ftruncate(self._file.fileno(), 0)  # other children of this process may hold it too
        self._file.close()


class _Pickler(pickle.Pickler):
    """Sends a tensor's bytes as they are stored, so that neither side rearranges them."""

    device: str

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.device.type != "cpu" or value.requires_grad:
            return NotImplemented
        memory: Any = value.storage.memory
        return _rebuilt, (pickle.PickleBuffer(memory), value.shape, value.dtype.name, self.device)


def _rebuilt(memory: Any, shape: Shape, dtype: str, name: str) -> Tensor:
    device = get_device(name)
    if isinstance(memory, memoryview):  # pickle's wrapper for what was read-only in the worker
        memory = memory.obj
    storage = Storage(device, memory if device.type == "cpu" else device.upload(memory))
    return Tensor(storage, shape, as_dtype(dtype))


def tensors_held_by(*roots: Any) -> list[Tensor]:
    """Those reached through attributes, containers and closures, but not through globals."""
    found, level = {}, list(roots)
    while level:
        fresh = {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in found}
        found.update(fresh)
        level = []
        for each in fresh.values():
            if isinstance(each, FunctionType):
                level += each.__closure__, each.__defaults__
            elif not isinstance(each, Tensor | Device | ModuleType | type):
                level += gc.get_referents(each)
    return [each for each in found.values() if isinstance(each, Tensor)]

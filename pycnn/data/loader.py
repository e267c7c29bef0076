"""Batches on a device, cut from images that it holds or that stream through it."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from math import prod

import numpy as np

from pycnn.backends import Device
from pycnn.backends.plan import ALIGNMENT, round_up
from pycnn.core.creation import empty, tensor
from pycnn.core.random import draw_key
from pycnn.core.solve import solve
from pycnn.core.tensor import Tensor
from pycnn.data.dataset import Split
from pycnn.data.images import BLOCK_BYTES
from pycnn.data.preprocessing import Preprocessing
from pycnn.dtypes import Array, DType, float32, int64
from pycnn.problems import Augment, GatherBatch

MEMORY_LIMIT = 2**31  # bytes of images that are held on the device; more than this stream
CHUNK_BYTES = 2**26


class BatchLoader:
    """Its tensors never move, so `gather` can be part of a compiled step."""

    def __init__(
        self,
        split: Split,
        preprocessing: Preprocessing,
        device: Device,
        largest_batch: int,
        memory_limit: int = MEMORY_LIMIT,
        border: int = 0,
    ) -> None:
        self.split, self.preprocessing, self.device = split, preprocessing, device
        self._border = border  # of black pixels, around each image
        height, width = (side + 2 * border for side in preprocessing.stored)
        shape, dtype = (preprocessing.channels, height, width), preprocessing.dtype(split.images)
        image_bytes = prod(shape) * dtype.itemsize
        self.streams = len(split) * image_bytes > memory_limit
        self._chunk = max(1, min(CHUNK_BYTES, memory_limit) // (largest_batch * image_bytes))
        slots = self._chunk * largest_batch if self.streams else len(split)
        self._images = empty(slots, *shape, dtype=dtype, device=device)
        self._labels = empty(slots, dtype=int64, device=device)
        self._affine = [tensor(a, device=device) for a in preprocessing.scale_and_offset()]
        # Signed and standardised pixels lie beyond black and white, and must not be cut off there.
        scale = preprocessing.scale
        known = np.subtract((scale.black, scale.white, *(scale.seen or ())), scale.black)
        self._levels = float(known.min()), float(known.max())
        self._fixed_key = tensor(0, int64, device)
        self._indices = cache(lambda length: empty(length, dtype=int64, device=device))
        # A block at a time, so that the host holds no second copy.
        block = round_up(max(1, BLOCK_BYTES // image_bytes), ALIGNMENT)
        for first in range(0, 0 if self.streams else len(split), block):
            self._store(first, *self._read(np.arange(first, min(first + block, len(split)))))

    def load(self, batches: Iterable[Array]) -> Iterator[Tensor]:
        """For each array of example numbers, what `gather` needs; good until the next is taken."""
        for slots in self._stream(iter(batches)) if self.streams else batches:
            indices = self._indices(len(slots))
            indices.storage.write(slots)
            yield indices

    def gather(
        self, indices: Tensor, augment: Augment, dtype: DType = float32
    ) -> tuple[Tensor, Tensor]:
        """The model's input and the labels."""
        images, size = self._images, self.preprocessing.size
        count, channels, height, width = images.shape
        sizes = count, len(indices), channels, (height, width), size
        problem = GatherBatch(*sizes, images.dtype, dtype, augment, self._levels)
        key = draw_key(self.device) if is_random(augment) else self._fixed_key
        x, y = solve(problem, images, self._labels, indices, *self._affine, key)
        return x, y

    def _stream(self, batches: Iterator[Array]) -> Iterator[Array]:
        """While one chunk of batches is used, a thread reads the next."""

        def read_chunk() -> tuple[list[Array], Array, Array] | None:
            chunk = list(islice(batches, self._chunk))
            return (chunk, *self._read(np.concatenate(chunk))) if chunk else None

        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(read_chunk)
            while (ready := coming.result()) is not None:
                coming = reader.submit(read_chunk)
                chunk, images, labels = ready
                self._store(0, images, labels)
                yield from np.split(np.arange(len(labels)), np.cumsum([len(b) for b in chunk])[:-1])

    def _read(self, chosen: Array) -> tuple[Array, Array]:
        labels = np.zeros_like(chosen) if self.split.labels is None else self.split.labels[chosen]
        images, sides = self.split.read(chosen, self.preprocessing.form), (self._border,) * 2
        return np.pad(images, ((0, 0), sides, sides, (0, 0))) if self._border else images, labels

    def _store(self, first_slot: int, *arrays: Array) -> None:
        for target, array in zip((self._images, self._labels), arrays, strict=True):
            start = first_slot * array[0].nbytes
            self.device.write(target.root.pinned()[start : start + array.nbytes], array)
            target.root.written()


def is_random(augment: Augment) -> bool:
    flip, shift, (low, high), anchor, *distortions = augment
    return 0 < flip < 1 or shift > 0 or low < high or anchor is None or any(distortions)

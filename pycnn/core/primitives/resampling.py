"""Images whose rows, and whose columns, are each a blend of the input's."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core, problems
from pycnn.backends import Device
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.storage import CACHED, Storage, run
from pycnn.dtypes import Array, DType, accumulator, int32
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


class Blend:
    """A sparse matrix from `size` inputs to `out` outputs, whose entries are in order of output."""

    def __init__(self, size: int, out: int, targets: Array, sources: Array, weights: Array) -> None:
        self.size, self.out = size, out
        self.targets, self.sources, self.weights = targets, sources, weights

    @classmethod
    def of(cls, size: int, sources: Array, weights: Array | float = 1.0) -> Blend:
        """From each output's inputs, one or a row of them, and their weights."""
        rows = sources.reshape(len(sources), -1)
        targets = np.indices(rows.shape)[0].ravel()
        return cls(
            size, len(rows), targets, rows.ravel(), np.broadcast_to(weights, rows.shape).ravel()
        )

    @cached_property
    def transposed(self) -> Blend:
        order = np.argsort(self.sources, kind="stable")
        entries = self.sources[order], self.targets[order], self.weights[order]
        twin = Blend(self.out, self.size, *entries)
        twin.transposed = self
        return twin

    @cached_property
    def is_identity(self) -> bool:
        return self.picks and self.size == self.out and bool((self.sources == self.targets).all())

    @cached_property
    def picks(self) -> bool:
        """Whether each output is one input as it is."""
        return np.array_equal(self.targets, np.arange(self.out)) and bool((self.weights == 1).all())


@lru_cache(CACHED)
def identity(size: int) -> Blend:
    return Blend.of(size, np.arange(size))


@lru_cache(CACHED)
def _tables(rows: Blend, columns: Blend, real: DType, device: Device) -> list[Storage]:
    targets = np.concatenate([rows.targets, columns.targets + rows.out])
    arrays = (
        np.searchsorted(targets, np.arange(rows.out + columns.out + 1)).astype(int32),
        np.concatenate([rows.sources, columns.sources]).astype(int32),
        np.concatenate([rows.weights, columns.weights]).astype(real),
    )
    return [Storage(device, device.upload(array), "It is a constant.") for array in arrays]


class Resample(Primitive):
    """Its gradient is another, with both matrices transposed."""

    name = "resample"

    def __init__(self, batch: Shape, rows: Blend, columns: Blend, dtype: DType) -> None:
        self.batch, self.blends, self.real = batch, (rows, columns), accumulator(dtype)
        image, out = (rows.size, columns.size), (rows.out, columns.out)
        taps = len(rows.sources) + len(columns.sources)
        self.problem = problems.Resample(batch[0], batch[1], image, out, taps, dtype)

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        (y,) = run(self.problem, x.device, x.storage, *_tables(*self.blends, self.real, x.device))
        return (core.Tensor(y, (*self.batch, *self.problem.out), x.dtype),)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        rows, columns = self.blends
        return [resampling(self.batch, rows.transposed, columns.transposed, dy.dtype)(dy)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        """Not ONNX's Resize, which places pixels by other rules where sizes are rounded."""
        (x,) = inputs
        for dim, blend in enumerate(self.blends, 2):
            if blend.picks:
                x = x if blend.is_identity else graph.emit("Gather", x, blend.sources, axis=dim)
                continue
            # An output with fewer entries than others repeats its last, and splits that weight.
            counts = np.bincount(blend.targets)
            entries = counts.cumsum() - np.maximum(counts - np.arange(counts.max())[:, None], 1)
            sources = blend.sources[entries]
            weights = (blend.weights / np.bincount(entries.ravel()))[entries].astype(graph.dtype)
            terms = [
                graph.emit(
                    "Mul", graph.emit("Gather", x, at, axis=dim), w[:, None] if dim == 2 else w
                )
                for at, w in zip(sources, weights, strict=True)
            ]
            x = graph.emit("Sum", *terms)
        return x


resampling = lru_cache(CACHED)(Resample)

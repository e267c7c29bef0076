"""Reading one batch, in the loader's own process or in a worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pycnn.utils.data.collate import default_collate
from pycnn.utils.data.dataset import IterableDataset, Subset, TensorDataset, examples_of
from pycnn.utils.data.sampler import batched


class Source(NamedTuple):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batches: bool  # whether an index is a list, of the examples of a batch
    batch_size: int | None
    drop_last: bool

    def fetcher(self) -> Callable[[Any], Any]:
        """For one epoch, a function from an index to its batch. A stream ends by StopIteration."""
        if isinstance(self.dataset, IterableDataset):
            stream = iter(self.dataset)  # type: ignore[call-overload]
            if self.batch_size is not None:
                stream = batched(stream, self.batch_size, self.drop_last)
            return lambda index: self.collate_fn(next(stream))
        if self.is_tensors():
            return lambda rows: _rows_of_tensors(self.dataset, rows)
        if self.batches:
            return lambda rows: self.collate_fn(examples_of(self.dataset, rows))
        return lambda index: self.collate_fn(self.dataset[index])

    def is_tensors(self) -> bool:
        """Whether a batch is only rows of tensors, with none of the user's code to run."""
        dataset = self.dataset
        while _reads_as(dataset, Subset):
            dataset = dataset.dataset
        plain = self.batches and self.collate_fn is default_collate
        return plain and _reads_as(dataset, TensorDataset)


def _reads_as(dataset: Any, kind: type) -> bool:
    methods = "__getitem__", "__getitems__"
    return all(getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods)


def _rows_of_tensors(dataset: Any, rows: Any) -> list[Any]:
    while isinstance(dataset, Subset):
        dataset, rows = dataset.dataset, [dataset.indices[row] for row in rows]
    return list(dataset[[int(row) for row in rows]])

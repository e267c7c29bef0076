"""Data sets and batches for a training loop of one's own, as in `torch.utils.data`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, pairwise
from math import isclose
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.core.creation import tensor
from pycnn.core.random import Generator, host_generator
from pycnn.core.shaping import stack


class Dataset:
    """A subclass gives `__len__` and `__getitem__`. Any object that has the two will do."""

    def __class_getitem__(cls, example: object) -> type:
        return cls


class TensorDataset(Dataset):
    def __init__(self, *tensors: Tensor) -> None:
        if len(lengths := {len(each) for each in tensors}) != 1:
            raise ValueError(f"TensorDataset: the tensors need one length, not {sorted(lengths)}.")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)


class Subset(Dataset):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset]:
    """`lengths` are counts that add up to the data set's size, or shares that add up to 1."""
    size, are_shares = len(dataset), isclose(sum(lengths), 1)
    counts = [int(each * size if are_shares else each) for each in lengths]
    for at in range(size - sum(counts) if are_shares else 0):
        counts[at % len(counts)] += 1
    if sum(counts) != size or min(lengths) < 0:
        raise ValueError(f"random_split: {size} examples cannot be split into {lengths}.")
    order = host_generator(generator).permutation(size).tolist()
    return [Subset(dataset, order[a:b]) for a, b in pairwise(accumulate(counts, initial=0))]


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks examples, part by part. Arrays, numbers and PyTorch's tensors become tensors."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(batch)
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        return {key: default_collate([each[key] for each in batch]) for key in first}
    if isinstance(first, tuple | list):
        parts = [default_collate(part) for part in zip(*batch, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return tensor(np.stack([np.asarray(each) for each in batch]))


def _collated(dataset: Any, rows: list[int]) -> Any:
    """Tensors give a whole batch at once, unless a subclass has changed what an example is."""
    reading = type(dataset).__getitem__
    if reading is Subset.__getitem__:
        return _collated(dataset.dataset, [int(dataset.indices[row]) for row in rows])
    if reading is TensorDataset.__getitem__:
        return list(dataset[rows])
    return default_collate([dataset[row] for row in rows])


@dataclass(eq=False)
class DataLoader:
    """Batches of a data set. With `num_workers`, that many threads prepare them ahead."""

    dataset: Any
    batch_size: int = 1
    shuffle: bool = False
    _: KW_ONLY
    num_workers: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None
    drop_last: bool = False
    generator: Generator | None = None

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.num_workers < 0:
            raise ValueError(
                "DataLoader: batch_size must be 1 or more and num_workers 0 or more, "
                f"not {self.batch_size} and {self.num_workers}."
            )

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        count, size = len(self.dataset), self.batch_size
        order = host_generator(self.generator).permutation(count) if self.shuffle else range(count)
        batches = (list(map(int, order[at * size :][:size])) for at in range(len(self)))
        return self._ahead(batches) if self.num_workers else map(self._batch, batches)

    def _batch(self, rows: list[int]) -> Any:
        if self.collate_fn is None:
            return _collated(self.dataset, rows)
        return self.collate_fn([self.dataset[row] for row in rows])

    def _ahead(self, batches: Iterator[list[int]]) -> Iterator[Any]:
        with ThreadPoolExecutor(self.num_workers) as workers:
            pending: deque[Future[Any]] = deque()
            for rows in batches:
                pending.append(workers.submit(self._batch, rows))
                if len(pending) > self.num_workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

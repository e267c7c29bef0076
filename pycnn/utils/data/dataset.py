"""Data sets, and the ways of joining and splitting them."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import isclose
from typing import Any

from pycnn.core import Tensor
from pycnn.core.random import Generator, host_generator


class Dataset:
    """A subclass gives `__len__` and `__getitem__`. Any object that has the two will do."""

    def __class_getitem__(cls, example: object) -> type:
        return cls

    def __add__(self, other: Any) -> "ConcatDataset":
        return ConcatDataset([self, other])


class IterableDataset(Dataset):
    """A subclass gives `__iter__`. Each worker reads a copy; `get_worker_info` tells which."""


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

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: list[Any]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return examples_of(self.dataset, [self.indices[index] for index in indices])


class ConcatDataset(Dataset):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(each, IterableDataset) for each in self.datasets):
            raise ValueError("ConcatDataset: needs one or more data sets that can be indexed.")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        part = bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


def examples_of(dataset: Any, indices: list[Any]) -> Any:
    """A data set may read a whole batch at once, with `__getitems__`."""
    if read := getattr(dataset, "__getitems__", None):
        return read(indices)
    return [dataset[index] for index in indices]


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

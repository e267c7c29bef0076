"""The orders in which a loader can go through a data set."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from pycnn.core.creation import tensor
from pycnn.core.random import Generator, host_generator
from pycnn.dtypes import float64


class Sampler:
    """A subclass gives `__iter__`, over indices, and usually `__len__`."""

    def __class_getitem__(cls, index: object) -> type:
        return cls


def require_count(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be 1 or more, and a whole number, not {value!r}.")
    return int(value)


class SequentialSampler(Sampler):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler):
    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = (
            None if num_samples is None else require_count("num_samples", num_samples)
        )

    @property
    def num_samples(self) -> int:
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        source, size = host_generator(self.generator), len(self.data_source)
        # A round at a time, since an endless sampler is written with a huge num_samples.
        for left in range(self.num_samples, 0, -size or -1):
            drawn = (
                source.integers(size, size=size) if self.replacement else source.permutation(size)
            )
            yield from drawn[:left].tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler):
    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        order = host_generator(self.generator).permutation(len(self.indices))
        return (self.indices[at] for at in order.tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler):
    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = tensor(np.asarray(weights, float64), device="cpu")
        self.num_samples = require_count("num_samples", num_samples)
        self.replacement, self.generator = replacement, generator

    def __iter__(self) -> Iterator[int]:
        weights = self.weights.numpy()
        if weights.ndim != 1 or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ValueError("The weights must be a list of finite numbers from 0 up, not all 0.")
        source, shares = host_generator(self.generator), weights / weights.sum()
        return iter(source.choice(len(shares), self.num_samples, self.replacement, shares).tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler):
    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = require_count("batch_size", batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        return batched(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)


def batched(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    stream = iter(items)
    while len(batch := list(islice(stream, size))) >= (size if drop_last else 1):
        yield batch

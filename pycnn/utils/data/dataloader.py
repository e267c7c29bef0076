"""DataLoader, which puts a sampler, a data set and worker processes together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, Self

from pycnn.core.random import Generator, host_generator
from pycnn.utils.data.collate import default_collate, default_convert
from pycnn.utils.data.dataset import IterableDataset
from pycnn.utils.data.fetch import Source
from pycnn.utils.data.pool import WorkerPool
from pycnn.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, require_count

# The sampler is built from these, so a later change would be ignored.
_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class DataLoader:
    """Batches of a data set. With `num_workers`, that many processes prepare them ahead.

    `pin_memory` and `in_order=False` are permissions, which change no result and are not used.
    """

    __initialized = False

    def __class_getitem__(cls, example: object) -> type:
        return cls

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
    ) -> None:
        stream, sampled = isinstance(dataset, IterableDataset), sampler is not None
        for broken, rule in (
            (num_workers < 0 or timeout < 0, "num_workers and timeout must be 0 or more"),
            (shuffle and sampled, "give shuffle or a sampler, not both"),
            (batch_size is None and drop_last, "drop_last needs a batch_size"),
            (
                batch_sampler is not None and (batch_size != 1 or shuffle or sampled or drop_last),
                "a batch_sampler takes the place of batch_size, shuffle, sampler and drop_last",
            ),
            (
                stream and (shuffle or sampled or batch_sampler is not None),
                "an IterableDataset has its own order, so it takes no shuffle or sampler",
            ),
        ):
            if broken:
                raise ValueError(f"DataLoader: {rule}.")
        if stream:
            sampler = repeat(None)
        elif not sampled:
            sampler = (
                RandomSampler(dataset, generator=generator)
                if shuffle
                else SequentialSampler(dataset)
            )
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        default = default_convert if batch_sampler is None else default_collate
        self.collate_fn = default if collate_fn is None else collate_fn
        self.num_workers, self.persistent_workers = num_workers, persistent_workers
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        ahead = 2 if prefetch_factor is None else prefetch_factor
        self.prefetch_factor = require_count("prefetch_factor", ahead)
        self.generator, self.timeout = generator, timeout
        self.pin_memory, self.in_order = pin_memory, in_order
        self._pool: WorkerPool | None = None
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"A DataLoader's {name} cannot be changed. Make a new loader.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        if isinstance(self.dataset, IterableDataset):
            return len(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))
        return len(self._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = self.batch_sampler is not None
        source = Source(self.dataset, self.collate_fn, batches, self.batch_size, self.drop_last)
        # Drawn with or without workers, so that their number does not change the shuffle.
        seed = int(host_generator(self.generator).integers(2**62))
        keys = iter(self._index_sampler)
        # Rows of tensors take less time to gather here than to receive.
        if not self.num_workers or (source.is_tensors() and self.worker_init_fn is None):
            return _Epoch(self, map(source.fetcher(), keys))
        if (pool := self._pool) is None or not pool.is_open:
            pool = WorkerPool(self, source, seed)
        self._pool = pool if self.persistent_workers else None
        pool.start_epoch(keys)
        return _Epoch(self, pool)


class _Epoch:
    def __init__(self, loader: DataLoader, batches: Any) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

"""Which examples each step trains on. It depends on the seed alone, so any step can be resumed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pycnn import nn
from pycnn.data import Split
from pycnn.dtypes import Array
from pycnn.models import Recipe
from pycnn.train.ranks import Ranks
from pycnn.train.settings import Settings


@dataclass(frozen=True)
class Order:
    examples: int
    recipe: Recipe
    seed: int
    smallest: int = 1  # a last batch of fewer examples joins the one before
    labels: Array | None = None  # needed if the recipe balances the classes

    @cached_property
    def _cuts(self) -> range:
        size = self.recipe.batch_size
        return range(size, self.examples - min(size, self.smallest) + 1, size)

    @property
    def largest_batch(self) -> int:
        return min(self.examples, self.recipe.batch_size + self.smallest - 1)

    @property
    def steps_per_epoch(self) -> int:
        return len(self._cuts) + 1

    @property
    def steps(self) -> int:
        return self.recipe.steps or (self.recipe.epochs or 0) * self.steps_per_epoch

    def batches(self, first_step: int) -> Iterator[Array]:
        shuffled = None
        for step in range(first_step, self.steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if shuffled is None or position == 0:
                shuffled = self._epoch(np.random.default_rng([self.seed, epoch]))
            start, last = position * self.recipe.batch_size, position == len(self._cuts)
            yield shuffled[start : None if last else start + self.recipe.batch_size]

    def _epoch(self, rng: np.random.Generator) -> Array:
        shuffled = rng.permutation(self.examples)
        if not self.recipe.balance:
            return shuffled
        assert self.labels is not None
        # Each class fills an equal share of the epoch, and repeats no image before it has to.
        _, sizes = np.unique(self.labels, return_counts=True)
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        turns, places = np.divmod(np.arange(self.examples), len(sizes))
        classes = rng.permutation(len(sizes))[places]
        return rng.permutation(by_class[(sizes.cumsum() - sizes)[classes] + turns % sizes[classes]])


def order_for(net: nn.Module, split: Split, settings: Settings, ranks: Ranks) -> Order:
    if (size := min(len(split), settings.recipe.batch_size)) < ranks.size:
        raise ValueError(f"A batch of {size} cannot be shared by {ranks.size} ranks.")
    smallest = ranks.size * (1 + bool(batch_norms(net)))  # a single value has no statistics
    return Order(len(split), settings.recipe, settings.seed, smallest, split.labels)


def batch_norms(net: nn.Module) -> list[nn.Module]:
    return [each for each in net.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]

"""Which examples each step trains on. It depends on the seed alone, so any step can be resumed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pycnn.dtypes import Array
from pycnn.models import Recipe


@dataclass(frozen=True)
class Order:
    examples: int
    recipe: Recipe
    seed: int
    smallest: int = 1  # a last batch of fewer examples joins the one before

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
                shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.examples)
            start, last = position * self.recipe.batch_size, position == len(self._cuts)
            yield shuffled[start : None if last else start + self.recipe.batch_size]

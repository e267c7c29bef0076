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
    ranks: int = 1

    def __post_init__(self) -> None:
        if (size := min(self.examples, self.recipe.batch_size)) < self.ranks:
            raise ValueError(f"A batch of {size} cannot be shared by {self.ranks} ranks.")

    @cached_property
    def _cuts(self) -> range:
        """Batch norm needs two examples a rank, so a last batch of fewer joins the one before."""
        size = self.recipe.batch_size
        return range(size, self.examples - min(size, 2 * self.ranks) + 1, size)

    @property
    def largest_batch(self) -> int:
        return min(self.examples, self.recipe.batch_size + 2 * self.ranks - 1)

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

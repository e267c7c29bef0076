"""The gradients that a replay gives to leaves. Large and short-lived, they stay in the arena."""

from __future__ import annotations

from collections.abc import Mapping
from sys import getrefcount

from pycnn.backends import Memory
from pycnn.compile.arena import Arena
from pycnn.compile.graph import Buffer
from pycnn.compile.guard import Guard
from pycnn.compile.results import Result, Templates
from pycnn.core import Tensor
from pycnn.dtypes import DType

# Watching tensors costs more than making them, so where it has often been in vain it becomes rare.
_PATIENCE, _RETRY_EVERY = 4, 64


class Gradients:
    """A call's tensors serve the next call too, if nothing else has kept or changed them."""

    def __init__(self, leaves: list[Tensor], inputs: list[Tensor], templates: Templates) -> None:
        self.leaves = list(map(templates.of, leaves))
        self._grads = [templates.of(leaf._grad) for leaf in leaves]
        self.results = list(map(Result.of, templates.made))
        given = {*map(id, inputs)}.intersection(
            id(x) for leaf in leaves for x in (leaf, leaf._grad)
        )
        self.may_stay = not given
        self.lent: dict[int, tuple[Buffer, DType]] = {}
        self._misses = 0

    def take_back(self, inputs: list[Tensor], arena: Arena) -> list[Tensor] | None:
        """Readies the arena for a run. Gives the last call's tensors if they can stay."""
        if not self.leaves:
            arena.reclaim()
            return []
        if (left := arena.left_in_place) and left.owner is self and left.is_untouched():
            self._misses = 0
            return left.tensors
        left = arena.left_in_place = None
        self.clear(inputs)  # so that only a gradient held elsewhere has to move out
        arena.reclaim()
        self._misses += 1
        return None

    def clear(self, inputs: list[Tensor]) -> None:
        for leaf in self.leaves:
            leaf(inputs)._grad = None

    def hand_over(
        self, inputs: list[Tensor], arena: Arena, memory: Mapping[Buffer, Memory]
    ) -> list[Tensor]:
        homes = arena.lend_all(self.lent, memory)
        made = [
            Tensor(homes[at], shape, dtype, layout) for at, shape, dtype, layout in self.results
        ]
        leaves, tensors = [leaf(inputs) for leaf in self.leaves], inputs + made
        for leaf, grad in zip(leaves, self._grads, strict=True):
            leaf._grad = grad(tensors)
        del homes, tensors  # they would be counted as references
        if self.may_stay and (self._misses < _PATIENCE or self._misses % _RETRY_EVERY == 0):
            arena.left_in_place = _Left(self, leaves, made)
        return made


class _Left:
    def __init__(self, owner: Gradients, leaves: list[Tensor], tensors: list[Tensor]) -> None:
        self.owner, self.tensors, self._guard = owner, tensors, Guard()
        self._objects = [*tensors, *{each.root for each in tensors}]
        for leaf in leaves:
            self._guard.watch_slots(leaf, Tensor, "_grad")
        list(map(self._guard.watch_contents, self._objects))
        self._guard.seal()
        self._references = sum(map(getrefcount, self._objects))

    def is_untouched(self) -> bool:
        return self._guard.holds() and sum(map(getrefcount, self._objects)) == self._references

"""What a call returns and the gradients that it sets, as a template for each replay to fill in."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from pycnn.compile.arguments import is_record
from pycnn.compile.guard import Doubt, value_of
from pycnn.compile.reach import Reach
from pycnn.compile.recording import Fake
from pycnn.core import Tensor
from pycnn.core.layout import Layout
from pycnn.dtypes import DType
from pycnn.problems import Shape

# From a replay's inputs, followed by the tensors that it has made, to one value.
Template = Callable[[list[Tensor]], Any]


class Result(NamedTuple):
    """A tensor that a replay makes, on one of its buffers."""

    number: int
    shape: Shape
    dtype: DType
    layout: Layout | None

    @classmethod
    def of(cls, tensor: Tensor) -> Result:
        root = tensor.root
        if type(root) is not Fake or root.owner is None or root.number is None:
            raise Doubt("it gives back a new view or constant, rather than a result of its work")
        return cls(root.number, tensor.shape, tensor.dtype, tensor.layout)


class Templates:
    def __init__(self, inputs: list[Tensor], reach: Reach, containers: set[int]) -> None:
        self.made: list[Tensor] = []
        self._reach, self._containers = reach, containers
        self._places = {id(tensor): at for at, tensor in reversed(list(enumerate(inputs)))}
        self._first = len(inputs)

    def is_older(self, thing: object) -> bool:
        """Whether it was there before the call, and will be there for each replay."""
        return (
            id(thing) in self._reach.seen or self._places.get(id(thing), self._first) < self._first
        )

    def of(self, thing: Any) -> Template:
        kind = type(thing)
        if id(thing) in self._places:
            return itemgetter(self._places[id(thing)])
        if thing is None or id(thing) in self._reach.seen or value_of(thing):
            return lambda tensors: thing
        if kind is Tensor and not thing._hooks and thing._grad is None:
            self._places[id(thing)] = self._first + len(self.made)
            self.made.append(thing)
            return self.of(thing)
        if kind is list or kind is dict:
            if id(thing) in self._containers:
                raise Doubt("it returns a list or dict twice, or one that it was given")
            self._containers.add(id(thing))
        if kind in (tuple, list, dict) or is_record(kind):
            make = getattr(kind, "_make", kind)
            items = list(map(self.of, list(thing.items()) if kind is dict else thing))
            return lambda tensors: make([item(tensors) for item in items])
        raise Doubt(f"it returns a new object of type {kind.__name__}")

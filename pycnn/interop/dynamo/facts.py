"""What Dynamo knows of a graph's values, with its symbolic sizes replaced by those of one call."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from pycnn.problems import Shape

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Unsupported(Exception):
    """Why an op is left to PyTorch."""


class Form(NamedTuple):
    """A tensor as PyTorch would make it."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


def example(node: Node) -> Any:
    """The fake tensor or symbolic number that Dynamo got from the node."""
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [each for each in tree_leaves(example(node)) if isinstance(each, torch.Tensor)]


def subgraphs(node: Node) -> list[GraphModule]:
    """Those that it is given, as a checkpoint is."""
    held = (each.target for each in node.all_input_nodes if each.op == "get_attr")
    found = (operator.attrgetter(name)(node.graph.owning_module) for name in held)
    return [each for each in found if isinstance(each, GraphModule)]


def is_plain(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


class Facts:
    def __init__(self, symbols: Sequence[Any], numbers: Sequence[float]) -> None:
        self._numbers = dict(zip(symbols, numbers, strict=True))
        self._solve = cache(self._solved)

    def _solved(self, expression: Any) -> Any:
        if not expression.free_symbols <= self._numbers.keys():
            raise Unsupported("a size or number in it is known only at run time")
        return expression.xreplace(self._numbers)

    def _number(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLIC):
            return value.node.pytype(self._solve(value.node.expr))
        if isinstance(value, torch.Size):
            return torch.Size(map(self._number, value))
        if not isinstance(value, int | float):
            raise Unsupported("it is given or gives something other than tensors and numbers")
        return value

    def constant(self, node: Node) -> Any:
        return self._number(example(node))

    def is_constant(self, node: Node) -> bool:
        """Other functions than these may return a plain number and yet have an effect."""
        is_pure = node.op == "call_method" or node.target is operator.getitem
        if not is_pure and isinstance(example(node), int | float):
            return False
        try:
            self.constant(node)
        except Unsupported:
            return False
        return True

    def form(self, value: Any) -> Form:
        if not is_plain(value):
            raise Unsupported("it is given or gives something other than a plain tensor")
        shape, strides = (tuple(map(self._number, each)) for each in (value.shape, value.stride()))
        return Form(shape, strides, value.dtype, value.device)

    def forms(self, node: Node) -> Iterator[Form]:
        return map(self.form, tensors_of(node))

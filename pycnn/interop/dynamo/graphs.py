"""The back end itself, which partitions a graph for each set of sizes that it meets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from pycnn.core.context import context
from pycnn.garbage import collector_paused
from pycnn.interop.dynamo.facts import Facts, example, tensors_of
from pycnn.interop.dynamo.ops import FUNCTIONAL, allowed_tf32, name_of
from pycnn.interop.dynamo.partition import Partition
from pycnn.interop.dynamo.reports import Report, latest

_MAX_SIZES = 64  # for each graph


def _symbol(node: Node) -> Any:
    """The symbol of an input that is a size or a layer's setting. Dynamo wraps floats in tensors.

    A float that is only computed with may change at each call, and so is not built in.
    """
    value = example(node)
    if not isinstance(value, torch.SymInt):
        items = (user for user in node.users if user.target == "item")
        settings = (each for each in items if not FUNCTIONAL.isdisjoint(map(name_of, each.users)))
        value = next(map(example, settings), None)
    if not isinstance(value, torch.SymInt | torch.SymFloat) or not value.node.has_hint():
        return None
    return value.node.expr if value.node.expr.is_Symbol else None


def backend(
    module: GraphModule, examples: Sequence[Any], mode: str | None = None
) -> Callable[..., Any]:
    """Inductor's `mode` has no effect here."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    symbols = {at: each for at, each in enumerate(map(_symbol, inputs)) if each is not None}
    on_gpu = any(each.is_cuda for node in module.graph.nodes for each in tensors_of(node))
    key = object()

    @lru_cache(_MAX_SIZES)
    def specialised(numbers: tuple[Any, ...], *settings: object) -> Callable[..., Any]:
        facts, latest[key] = Facts(list(symbols.values()), numbers), Report(graphs=1)
        with collector_paused():
            return Partition(module, facts, latest[key]).module.forward

    def run(*args: Any) -> Any:
        # A caller's CUDA graph would not keep our scratch alive, and regions have no forward mode.
        if (on_gpu and torch.cuda.is_current_stream_capturing()) or forward_ad._current_level >= 0:
            return module(*args)
        given = map(args.__getitem__, symbols)
        numbers = tuple(each.item() if isinstance(each, torch.Tensor) else each for each in given)
        return specialised(numbers, context.exact, on_gpu and allowed_tf32())(*args)

    return run


backend.reset = latest.clear  # type: ignore[attr-defined]

"""Reverse-mode differentiation: ops leave nodes behind, and `backward` walks them newest first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from pycnn.core.context import context, no_grad
from pycnn.core.storage import Storage, constant

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

# From an op's output gradient to a gradient, or None, for each of its inputs.
Backward = Callable[[Any], Iterable[Any]]

# Counts down, so that a heap gives the newest node first: one whose users have all been visited.
_ranks = count(0, -1)
_VERSION = attrgetter("version")


class Node:
    """An op that was applied. It holds storages rather than its result, which would be a cycle."""

    __slots__ = ("backward", "name", "rank", "saved", "sources", "versions")

    def __init__(
        self,
        name: str,
        sources: Sequence[Node | Tensor | None],
        backward: Backward,
        saved: Sequence[Storage] = (),
    ) -> None:
        self.name = name
        self.sources = sources  # where each input's gradient goes: to a node, a leaf or nowhere
        self.backward: Backward | None = backward
        self.saved, self.versions = saved, list(map(_VERSION, saved))
        self.rank = next(_ranks)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def pull(self, gradient: Any, retain: bool) -> Iterable[tuple[Node | Tensor | None, Any]]:
        backward, sources = self.backward, self.sources
        if backward is None:
            raise RuntimeError(
                f"{self.name}: backward has already been through this graph and freed it. "
                "Pass retain_graph=True to the first backward, or run the forward pass again."
            )
        if list(map(_VERSION, self.saved)) != self.versions:
            raise RuntimeError(
                f"{self.name}: a tensor that its gradient needs was changed in place after "
                "the forward pass. Change a clone(), or call backward first."
            )
        if not retain:
            self.backward, self.sources, self.saved = None, (), ()
        return zip(sources, backward(gradient), strict=True)


def source_of(tensor: Tensor | None) -> Node | Tensor | None:
    if tensor is None or not tensor._requires_grad:
        return None
    return tensor.grad_fn or tensor


def tracks(*inputs: object) -> bool:
    """Whether an op on these inputs must record its gradient."""
    if context.recorder is not None:
        context.recorder.watch(*inputs)
    if context.grad_enabled:
        for value in inputs:
            if getattr(value, "_requires_grad", False):
                return True
    return False


def record(
    name: str,
    result: Tensor,
    inputs: Sequence[Tensor | None],
    backward: Backward,
    saved: Sequence[Storage] = (),
    details: Any = None,
) -> Tensor:
    """Gives a result its history, if any is wanted.

    `saved` is what `backward` will read, and `details` what an exporter must know of the op.
    """
    if context.recorder is not None:
        context.recorder.note(name, result, inputs, details)
    if tracks(*inputs):
        result.grad_fn = Node(name, list(map(source_of, inputs)), backward, saved)
        result._requires_grad = True
    return result


def is_unit(gradient: Tensor) -> bool:
    """Whether this is the 1 that a backward pass starts from, which need not be multiplied in."""
    return gradient.storage is constant(1, 1, gradient.dtype, gradient.device)


def seed_for(root: Tensor, gradient: Tensor | None) -> Tensor:
    if not root.requires_grad:
        raise RuntimeError(
            "backward: this tensor does not depend on any that requires a gradient. "
            "Was it computed under no_grad, or are all the parameters frozen?"
        )
    if gradient is None:
        if root.numel() != 1:
            raise RuntimeError(
                f"backward: the tensor has shape {root.shape}, so it needs a gradient argument. "
                "For a loss, take its sum() or mean() first."
            )
        return root.like(constant(1, 1, root.dtype, root.device))
    if gradient.shape != root.shape or gradient.device is not root.device:
        raise ValueError(
            f"backward: the gradient is {gradient.shape} on {gradient.device}, "
            f"but the tensor is {root.shape} on {root.device}."
        )
    return gradient.detach().to(root.dtype)


def propagate(
    seeds: Iterable[tuple[Node | Tensor | None, Tensor]],
    retain: bool,
    wanted: Collection[Any] = (),
) -> dict[Any, Tensor]:
    """The gradients of the leaves that the seeds reach, and of the `wanted` nodes."""
    gradients: dict[Any, Any] = {}
    queue: list[tuple[int, Node]] = []
    arrivals = seeds
    with no_grad():
        while True:
            for source, gradient in arrivals:
                if source is None or gradient is None:
                    continue
                if source in gradients:
                    gradient = gradients[source] + gradient
                elif isinstance(source, Node):
                    heappush(queue, (source.rank, source))
                gradients[source] = gradient
            if not queue:
                return gradients
            node = heappop(queue)[1]
            gradient = gradients[node] if node in wanted else gradients.pop(node)
            arrivals = node.pull(gradient, retain)


def backward(root: Tensor, gradient: Tensor | None, retain: bool) -> None:
    seed = seed_for(root, gradient)
    gradients = propagate([(source_of(root), seed)], retain)
    # A gradient can reach several leaves as it is, and a retained graph may still hold it.
    owned = {seed.storage}
    for leaf, found in gradients.items():
        if not leaf._requires_grad:
            continue
        if (earlier := leaf.grad) is not None:
            earlier.add_(found)
            continue
        if retain or found.storage in owned:
            found = found.clone()
        owned.add(found.storage)
        found.storage.origin = None
        leaf.grad = found

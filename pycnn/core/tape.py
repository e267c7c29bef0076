"""Reverse-mode differentiation: ops leave nodes behind, and `backward` walks them newest first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import ref

from pycnn import core
from pycnn.core.context import context
from pycnn.core.layout import fill_alike
from pycnn.core.mapping import compute
from pycnn.core.storage import Storage, constant

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

# Where a gradient goes: to the op that made a tensor, to a leaf, or nowhere.
Source: TypeAlias = "Node | Tensor | None"
Hooks: TypeAlias = "dict[object, Callable[[Tensor], Tensor | None]]"

# Counts down, so that a heap gives the newest node first: one whose users have all been visited.
_ranks = count(0, -1)
_HOOKS = attrgetter("_hooks")


class Node:
    """An op that was applied. This kind has a plain function for its gradient."""

    __slots__ = ("_hooks", "backward", "name", "rank", "retained", "saved", "sources")

    def __init__(
        self,
        name: str,
        sources: Sequence[Source],
        backward: Any,
        saved: Sequence[Storage] = (),
    ) -> None:
        self.name, self.sources, self.backward = name, sources, backward
        self.saved: Any = [(each, each.version - each.releases) for each in saved] if saved else ()
        self.rank = next(_ranks)
        self._hooks: Hooks | None = None
        self.retained: Callable[[], Tensor | None] | None = None  # a result that keeps its `grad`

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def pull(self, gradient: Any, wanted: Sequence[bool], retain: bool) -> Iterable[Any]:
        """From the gradient of the result to a gradient, or None, for each source.

        `wanted` says which of them are needed. It is empty if all are.
        """
        if context.grad_enabled:
            raise RuntimeError(f"{self.name}: create_graph=True cannot pass through this op.")
        backward = self.backward
        for storage, version in self.take_saved(retain):
            if storage.version - storage.releases != version:
                raise self.stale()
        if not retain:
            self.backward = self.saved = None
        return backward(gradient)

    def take_saved(self, retain: bool) -> Sequence[Any]:
        """An op that saved nothing has nothing to free, and can be passed any number of times."""
        saved = self.saved
        if saved is None:
            raise RuntimeError(
                f"{self.name}: backward has already been through this graph and freed it. "
                "Pass retain_graph=True to the first backward, or run the forward pass again."
            )
        if saved and not retain:
            self.saved = None
        return saved

    def stale(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name}: a tensor that its gradient needs was changed in place after "
            "the forward pass. Change a clone(), or call backward first."
        )


class Saved:
    """A tensor that a gradient will read. A write to it is an error, with two exceptions.

    One through another tensor's `.data` is meant, and the gradient sees it, as in PyTorch. One
    through NumPy cannot be noticed, so the gradient reads a copy from before it.
    """

    __slots__ = (
        "__weakref__",
        "copy",
        "data_writes",
        "first",
        "own_writes",
        "root",
        "shape",
        "snapshot",
        "tensor",
        "version",
    )

    def __init__(self, tensor: Tensor) -> None:
        root = self.root = tensor.root
        self.tensor, self.shape = tensor, tensor.shape
        self.version, self.data_writes = root.version - root.releases, root.data_writes
        self.own_writes = tensor._data_writes and tensor._data_writes[0]
        self.copy = tensor.clone() if root.sharers else None
        # If the root is shared later, the first to have saved it is given a snapshot for all.
        self.first = root.saved and root.saved()
        self.snapshot: Storage | None = None
        if self.first is None and not root.sharers:
            root.saved = ref(self)

    def load(self, node: Node) -> Tensor:
        root, tensor = self.root, self.tensor
        own = tensor._data_writes
        if root.version - root.releases != self.version or (own and own[0] != self.own_writes):
            raise node.stale()
        if tensor.shape != self.shape:
            raise RuntimeError(f"{node.name}: a tensor was given data of another shape.")
        if tensor.root is root and root.data_writes == self.data_writes:
            if self.copy is not None:
                return self.copy
            if snapshot := (self.first or self).snapshot:
                earlier = core.Tensor(snapshot, tensor.shape, tensor.dtype, tensor.layout)
                return compute("copy", earlier, out=tensor.clone())
        return tensor


class Deferred:
    """A gradient that others are cheaply added to before it is made a tensor."""

    def __add__(self, other: Any) -> Deferred:
        raise NotImplementedError

    def total(self) -> Tensor:
        raise NotImplementedError


def with_history(tensor: Tensor, node: Node) -> Tensor:
    """A saved result as the result of its op again, for a gradient of a gradient."""
    result = tensor.alias()
    result._node, result._requires_grad = node, True
    return result


def source_of(tensor: Any) -> Source:
    if not isinstance(tensor, core.Tensor):
        return None
    if (view := tensor._view) is not None:
        view.refresh(tensor)
        if tensor._node is None and view.base._requires_grad:
            return tensor  # made under no_grad: in PyTorch a leaf, but one that gets no `grad`
    return (tensor._node or tensor) if tensor._requires_grad else None


def tracks(*inputs: object) -> bool:
    """Whether an op on these inputs must record its gradient."""
    if context.grad_enabled:
        for value in inputs:
            if source_of(value) is not None:
                return True
    return False


def is_unit(gradient: Tensor) -> bool:
    """Whether this is the 1 that a backward pass starts from, which need not be multiplied in."""
    return gradient.root is constant(1, 1, gradient.dtype, gradient.device)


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
    return gradient if gradient.dtype is root.dtype else gradient.to(root.dtype)


def _reached(starts: Iterable[Source]) -> list[Node]:
    """The nodes that gradients from there can reach, oldest first."""
    nodes: set[Node] = set()
    unseen = list(starts)
    while unseen:
        if isinstance(node := unseen.pop(), Node) and node not in nodes:
            nodes.add(node)
            unseen += node.sources
    return sorted(nodes, key=lambda node: -node.rank)


def _leading_to(wanted: Collection[Any], starts: Iterable[Source]) -> set[Any]:
    """The wanted sources, and the nodes from which one of them can be reached."""
    useful = set(wanted)
    for node in _reached(starts):
        if not useful.isdisjoint(node.sources):
            useful.add(node)
    return useful


def _oldest_users(starts: Iterable[Source]) -> dict[Any, int]:
    """For each leaf, the rank of the last node that adds to its gradient."""
    pairs = ((source, node.rank) for node in reversed(_reached(starts)) for source in node.sources)
    return {source: rank for source, rank in pairs if not isinstance(source, Node)}


def _hooked(source: Node | Tensor, gradient: Tensor) -> Tensor:
    """Hooks may keep or change what they see, so give this a copy. It returns another."""
    for hook in list((source._hooks or {}).values()):
        if (other := hook(gradient)) is not None:
            if other.form != gradient.form:
                raise RuntimeError(f"A hook changed a gradient {gradient.form} to {other.form}.")
            gradient = other
    return gradient.clone()


def _retain(node: Node, gradient: Tensor) -> None:
    if (result := node.retained and node.retained()) is not None:
        earlier = result.grad
        result.grad = own_copy(gradient) if earlier is None else earlier + gradient


def own_copy(gradient: Tensor) -> Tensor:
    return gradient.clone(memory_format="contiguous_format")


def adopted(gradient: Tensor, of: Tensor, owned: set[Storage] | None) -> Tensor:
    """The gradient for a user to keep: itself, unless it may share memory or is stored unlike `of`.

    `owned` has the storages that others hold. It is None if any may be held.
    """
    root, place = gradient.root, gradient.layout
    if owned is None or root in owned or root.read_only:
        return own_copy(gradient)
    if place is not None and not fill_alike(place, of.layout):
        return own_copy(gradient)
    owned.add(root)
    return gradient


def propagate(
    seeds: Iterable[tuple[Source, Any]],
    retain: bool,
    wanted: Collection[Any] = (),
    create_graph: bool = False,
    deliver: Callable[[Tensor, Tensor, bool], None] | None = None,
) -> dict[Any, Tensor]:
    """The gradients of the `wanted` sources; by default, of the leaves.

    If there is a `deliver`, it takes each leaf's, before any hook that comes later in the walk.
    It is told whether other gradients may still be worked out from the same storage.
    """
    found: dict[Any, Any] = {}
    queue: list[tuple[int, Node]] = []
    arrivals: Iterable[tuple[Source, Any]]
    arrivals = seeds = list(seeds)
    useful = _leading_to(wanted, (source for source, _ in seeds)) if wanted else None
    oldest: dict[Any, int] | None = None

    earlier_mode, context.grad_enabled = context.grad_enabled, create_graph
    try:
        while True:
            for source, gradient in arrivals:
                if source is None or gradient is None or (useful and source not in useful):
                    continue
                if source in found:
                    earlier = found.pop(source)  # so leaves end in order of completion
                    is_deferred = isinstance(gradient, Deferred)
                    gradient = gradient + earlier if is_deferred else earlier + gradient
                elif isinstance(source, Node):
                    heappush(queue, (source.rank, source))
                found[source] = gradient
            if not queue:
                break
            node = heappop(queue)[1]
            gradient, sources = found.pop(node), node.sources
            arrived = gradient = gradient.total() if isinstance(gradient, Deferred) else gradient
            if node._hooks:
                if deliver:
                    oldest = oldest or _oldest_users(source for source, _ in seeds)
                    complete = [x for x in found if oldest.get(x, node.rank) < node.rank]
                    _settle(complete, found, deliver, True)
                gradient = _hooked(node, arrived := gradient.clone())
            if node.retained:
                _retain(node, gradient)
            needs = list(map(useful.__contains__, sources)) if useful else ()
            if useful:
                if node in wanted:  # PyTorch skips its hooks here, unless the walk ends with it
                    found[node] = arrived if any(needs) else gradient
                if not any(needs):
                    arrivals = ()
                    continue
            arrivals = zip(sources, node.pull(gradient, needs, retain), strict=True)
        _settle(list(found), found, deliver, any(map(_HOOKS, found)))
    finally:
        context.grad_enabled = earlier_mode
    return found


def _settle(sources: list[Any], found: dict[Any, Any], deliver: Any, shared: bool) -> None:
    for leaf in sources:
        if not isinstance(leaf, Node):
            if isinstance(found[leaf], Deferred):
                found[leaf] = found[leaf].total()
            if leaf._hooks:
                found[leaf] = _hooked(leaf, found[leaf].clone())
            if deliver:
                deliver(leaf, found.pop(leaf), shared)


def backward(
    roots: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    retain: bool | None,
    create_graph: bool = False,
    inputs: Sequence[Tensor] | None = None,
) -> None:
    """Adds to the `grad` of the inputs; by default, of each leaf that the roots depend on."""
    seeds = [(source_of(y), seed_for(y, dy)) for y, dy in zip(roots, gradients, strict=True)]
    retain = create_graph if retain is None else retain
    wanted = set(map(source_of, inputs or ()))
    if inputs is not None and (None in wanted or not wanted):
        raise RuntimeError("backward: inputs must be tensors that require a gradient.")
    for each in inputs or ():
        each.retain_grad()
    # A gradient can reach several leaves as it is, and a retained graph may still hold it.
    owned = {seed.root for _, seed in seeds}

    def accumulate(leaf: Tensor, found: Tensor, shared: bool) -> None:
        if not leaf._requires_grad:
            return
        if (earlier := leaf.grad) is None:
            leaf.grad = adopted(found, leaf, None if shared or retain else owned)
        elif create_graph:
            leaf.grad = earlier + found
        else:
            earlier.add_(found)

    propagate(seeds, retain, wanted, create_graph, accumulate)


class HookHandle:
    def __init__(self, source: Node | Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._hooks = source._hooks = source._hooks or {}
        self._key = object()
        self._hooks[self._key] = hook

    def remove(self) -> None:
        self._hooks.pop(self._key, None)

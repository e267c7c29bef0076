"""Which nodes of a graph share memory, and how long each storage is in use."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from pycnn.interop.dynamo.facts import Facts, is_plain, tensors_of
from pycnn.interop.dynamo.ops import is_idle_dropout, is_in_place, name_of

# These read only a tensor's type and device, so they need not wait for its values.
FACTORIES = {"new_empty", "new_full", "new_ones", "new_zeros"}
_HOOKS = {"register_hook", "retain_grad"}


def _has_gradient(node: Node) -> bool:
    return any(each.requires_grad for each in tensors_of(node))


class Aliases:
    def __init__(self, nodes: Sequence[Node], facts: Facts) -> None:
        self._storages: dict[Node, set[int]] = {}
        # A view may be taken only when it is used, and `view_as` then needs a second tensor.
        self._needs: dict[Node, set[int]] = {}
        self._last_use: dict[int, int] = {}  # by place among the nodes
        self._last_write: dict[int, Node] = {}
        self.shown: set[Node] = set()  # to code that may ask for their gradients
        real: dict[int, int] = {}  # Dynamo takes idle dropout for a copy, which it is not
        for at, node in enumerate(nodes):
            fakes = [each.untyped_storage()._cdata for each in tensors_of(node) if is_plain(each)]
            if fakes and is_idle_dropout(node):
                real[fakes[0]] = min(self.of(node.all_input_nodes[0]))
            self._storages[node] = {real.get(each, each) for each in fakes}
            used = self.used_by(node)
            self._needs[node] = (
                used if self.is_view(node) and not is_in_place(node) else self.of(node)
            )
            if facts.is_constant(node) or name_of(node) in FACTORIES:
                continue
            self._last_use |= dict.fromkeys(used, at)
            if node.op == "output" or name_of(node) in _HOOKS:
                self.shown.update(filter(_has_gradient, node.all_input_nodes))
            elif not self.is_view(node) or is_in_place(node):
                self._last_write |= dict.fromkeys(self.of(node), node)

    def of(self, node: Node) -> set[int]:
        """The storages of its results."""
        return self._storages[node]

    def used_by(self, node: Node) -> set[int]:
        return set().union(*(self._needs[each] for each in node.all_input_nodes))

    def is_view(self, node: Node) -> bool:
        return bool(made := self.of(node)) and made <= self.used_by(node)

    def is_used(self, node: Node, start: int) -> bool:
        """Whether any node from that place on uses its storage."""
        return any(self._last_use.get(each, -1) >= start for each in self.of(node))

    def completes_shown(self, node: Node) -> bool:
        """Whether it gives its last value to the storage of a shown tensor."""
        shown = (storage for each in self.shown for storage in self.of(each))
        return any(self._last_write.get(storage) is node for storage in shown)

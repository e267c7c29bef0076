"""Gathers the ops that pycnn can run into regions, and builds the graph that calls them.

Ops join the open region until one that is left to PyTorch needs its results. An op that touches
none of the region's memory runs ahead of it instead. Ops that are left keep their order.

No alias crosses a region's edge. A view is put off, and taken from its base on whichever side uses
it. A change in place is lowered only if the region made the tensor, which then gets a new value.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import checkpoint

from pycnn.interop.dynamo.aliases import FACTORIES, Aliases
from pycnn.interop.dynamo.facts import Facts, Unsupported, example, subgraphs, tensors_of
from pycnn.interop.dynamo.ops import CONVERSIONS, HEAVY, Op, clone, is_idle_dropout, name_of, names
from pycnn.interop.dynamo.region import Region
from pycnn.interop.dynamo.reports import Report
from pycnn.interop.dynamo.trial import has_doubtful_strides, lower

# Dynamo's fake tensors show only the last shape that these gave them.
_RESHAPING = names("""
    as_strided_ detach_ resize_ resize_as_ set_ squeeze_ unsqueeze_
    swapaxes_ swapdims_ t_ transpose_
""")
_HARMLESS = {"_assert", "_check", "_log_api_usage_once"}
_TRANSFORMS = "torch._C._functorch", "torch._functorch", "torch.autograd.forward_ad"


class _OpenRegion:
    def __init__(self, device: torch.device) -> None:
        self.device, self.graph = device, Graph()
        self.inputs: dict[Node, Node] = {}  # from the original graph's nodes to this one's
        self.made: dict[Node, Node] = {}  # likewise, each with its latest value
        self.storages: set[int] = set()  # all that it touches
        self.has_doubtful_strides = False


class Partition:
    def __init__(self, module: GraphModule, facts: Facts, report: Report) -> None:
        self.report = report
        self._facts, self._outer = facts, Graph()
        self._placed: dict[Node, Any] = {}  # each node's value in the outer graph
        self._same: dict[Node, Node] = {}  # nodes that give their first argument back
        self._views: dict[Node, Op] = {}  # those put off
        self._open: _OpenRegion | None = None
        # Dynamo's strides are wrong for a few ops, such as `roll`, and so for all that follows.
        self._knows_strides = True

        nodes = list(module.graph.nodes)
        self._doubt = next(filter(None, map(_doubt, nodes)), None)
        self._aliases = Aliases(nodes, facts)
        self._staying = set().union(*map(self._aliases.of, filter(_stays, nodes)))  # storages
        for self._at, node in enumerate(nodes):
            self._add(node)
        self.module = GraphModule(module, self._outer)

    def _add(self, node: Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self._placed[node] = self._outer.node_copy(node)
        elif node.op == "output":
            self._close()
            self._outer.node_copy(node, self._outside)
        elif self._facts.is_constant(node):
            self._placed[node] = self._facts.constant(node)
        elif is_idle_dropout(node) and not self._doubt:
            self._same[node] = self._resolved(node.all_input_nodes[0])
        elif name_of(node) == "tag_activation_checkpoint":
            self._checkpoint(node)
        else:
            try:
                self._lower(node)
            except Unsupported as reason:
                self.report.note(node, str(reason))
                self._leave(node)

    def _resolved(self, node: Any) -> Node:
        return self._same.get(node, node)

    # Inside a region

    def _lower(self, node: Node) -> None:
        if self._doubt:
            raise Unsupported(self._doubt)
        op = lower(node, self._facts)
        first = self._resolved(node.all_input_nodes[0])
        is_ours = self._open is not None and first in self._open.made
        if op.in_place:
            if not is_ours:
                raise Unsupported("it changes a view, or a tensor that PyTorch made")
        elif is_ours and self._is_whole_view(node, op, first):
            self._same[node] = first
            return
        elif self._aliases.is_view(node):
            if node in self._aliases.shown:
                self._leave(node)
            else:
                self._views[node] = op
            return
        if not isinstance(example(node), torch.Tensor):
            raise Unsupported("it has several results")
        if self._open and self._open.device != op.result.device:
            self._close()
        if not self._open and op.name not in HEAVY:
            raise Unsupported("no convolution or dense layer leads to it")
        if op.name in CONVERSIONS and self._aliases.of(first) <= self._staying:
            op = op._replace(function=clone)  # a later change to the weight must not reach it
        region = self._open = self._open or _OpenRegion(op.result.device)
        if op.name.endswith("_norm") and has_doubtful_strides(op.name, *self._facts.forms(first)):
            region.has_doubtful_strides, self._knows_strides = True, False
        value = self._copy_inside(region, node, op)
        if op.in_place:
            self._same[node] = first
        region.made[self._resolved(node)] = value
        region.storages |= self._aliases.of(node) | self._aliases.used_by(node)
        self.report.lowered[op.name] += 1
        # Its gradient is whole only if PyTorch sees each use of it.
        if self._aliases.completes_shown(node):
            self._close(after_this_node=True)

    def _is_whole_view(self, node: Node, op: Op, base: Node) -> bool:
        """Such as `x[:, :]`, or `contiguous` where it has nothing to do."""
        may_copy = op.name == "contiguous" or "memory_format" in node.kwargs
        if op.name == "detach" or (may_copy and not self._knows_strides):
            return False
        is_alias = self._aliases.of(node) == self._aliases.of(base)
        is_tensor = isinstance(example(node), torch.Tensor)
        return is_alias and is_tensor and [*self._facts.forms(node)] == [*self._facts.forms(base)]

    def _copy_inside(self, region: _OpenRegion, node: Node, op: Op) -> Node:
        copy = region.graph.node_copy(node, lambda each: self._inside(region, each))
        copy.meta = {"op": op}
        for each in region.inputs.keys() & op.statistics:
            region.inputs[each].meta["statistic"] = True
        if node in self._views or op.name == "linear":  # which transposes its weight
            copy.meta["is_view"] = True
        return copy

    def _inside(self, region: _OpenRegion, node: Node) -> Any:
        node = self._resolved(node)
        if node in region.made:
            return region.made[node]
        if node in self._views:
            return self._copy_inside(region, node, self._views[node])
        if not tensors_of(node):
            return self._facts.constant(node)
        if node not in region.inputs:
            with region.graph.inserting_before(None):
                given = region.inputs[node] = region.graph.placeholder(node.name)
            stays, form = _stays(node) or _is_trained(node), self._facts.form(example(node))
            given.meta = {"stays": stays, "statistic": False, "form": form}
        return region.inputs[node]

    def _close(self, after_this_node: bool = False) -> None:
        if (region := self._open) is None:
            return
        self._open = None
        wanted = [
            node for node in region.made if self._aliases.is_used(node, self._at + after_this_node)
        ]
        region.graph.output([region.made[node] for node in wanted])
        inputs = [self._outside(node) for node in reversed(region.inputs)]
        forms = [self._facts.form(example(node)) for node in wanted]
        run = Region(region.graph, forms, region.has_doubtful_strides).run
        results = self._outer.call_function(run, tuple(inputs))
        for at, node in enumerate(wanted):
            self._placed[node] = self._outer.call_function(operator.getitem, (results, at))
        self.report.regions += 1

    # Outside

    def _leave(self, node: Node) -> None:
        if node.op == "call_method" and node.target in FACTORIES and not self._doubt:
            like = example(node.args[0])
            options = {"dtype": like.dtype, "device": like.device}
            stand_in = self._outer.call_function(torch.empty, (0,), options)
            args, options = map_arg((node.args[1:], node.kwargs), self._outside)
            self._placed[node] = self._outer.call_method(node.target, (stand_in, *args), options)
            return
        # What gives no value is there for its effect, such as a change of mode or of stream.
        if (example(node) is None and name_of(node) not in _HARMLESS) or node.op == "call_module":
            self._close()
            for view in list(self._views):
                if self._aliases.is_used(view, self._at):
                    self._outside(view)
        elif self._open and self._may_touch(self._open, node):
            self._close()
        self._knows_strides &= all(each.ndim < 2 for each in tensors_of(node))
        self._placed[node] = self._outer.node_copy(node, self._outside)

    def _checkpoint(self, node: Node) -> None:
        """Dynamo's own op would draw other random numbers when it runs the graph again."""
        self._close()
        self._knows_strides = False
        inner = Partition(subgraphs(node)[0], self._facts, self.report).module

        def checkpointed(*args: Any) -> Any:
            # It refuses a change to its arguments, and a batch norm's count is among these.
            tracked = [each for each in args if getattr(each, "requires_grad", False)]
            return checkpoint(lambda *_: inner(*args), *tracked, use_reentrant=False)

        args = map_arg(node.args[1:], self._outside)
        self._placed[node] = self._outer.call_function(checkpointed, args)

    def _may_touch(self, region: _OpenRegion, node: Node) -> bool:
        """Arguments of one type may overlap at a later call, even if they did not at Dynamo's."""
        given = {example(each).dtype for each in region.inputs}
        return not region.storages.isdisjoint(self._aliases.used_by(node)) or any(
            each.op == "placeholder" and not _stays(each) and tensor.dtype in given
            for each in node.all_input_nodes
            for tensor in tensors_of(each)
        )

    def _outside(self, node: Node) -> Any:
        node = self._resolved(node)
        if self._views.pop(node, None):
            self._placed[node] = self._outer.node_copy(node, self._outside)
        return self._placed[node]


def _stays(node: Node) -> bool:
    """Whether it is a parameter or, as far as can be told, a layer's statistics."""
    value = example(node)
    is_vector = node.op == "placeholder" and isinstance(value, torch.Tensor) and value.ndim == 1
    return is_vector or isinstance(value, torch.nn.Parameter)


def _is_trained(node: Node) -> bool:
    """As the weights of a model that is written as a function are."""
    return node.op == "placeholder" and example(node).is_leaf and example(node).requires_grad


def _doubt(node: Node) -> str | None:
    if name_of(node) in _RESHAPING:
        return f"its graph calls {name_of(node)}"
    if (getattr(node.target, "__module__", None) or "").startswith(_TRANSFORMS):
        return "its graph uses torch.func"
    return None

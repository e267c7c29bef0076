"""A run of lowered ops, as one node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_arg

from pycnn.core import Tensor
from pycnn.core.layout import Strided
from pycnn.garbage import collector_paused
from pycnn.interop import torch_memory
from pycnn.interop.dynamo.facts import Form
from pycnn.interop.dynamo.passes import Passes
from pycnn.interop.dynamo.recording import Recorded


class Region:
    """Dynamo's guards and the partition's sizes hold all that it depends on, so it records once."""

    def __init__(self, graph: Graph, results: list[Form], has_doubtful_strides: bool) -> None:
        self._graph, self._results = graph, results
        self._has_doubtful_strides = has_doubtful_strides
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._passes: Passes | None = None
        # For each input, whether PyTorch would save a view of it; both, if its users differ.
        self.is_viewed = [{"is_view" in user.meta for user in node.users} for node in self._inputs]

        def region(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:  # FX calls only functions
            passes = self._passes = self._passes or self._record(inputs)
            if passes.recorded.seeds:
                return _Differentiable.apply(self, passes, *inputs)
            return passes.forward(inputs)[0]

        self.run = region

    def _record(self, inputs: Sequence[torch.Tensor]) -> Passes:
        staying = {
            at: node.meta["statistic"] for at, node in enumerate(self._inputs) if node.meta["stays"]
        }
        device = torch_memory.device_of(inputs[0].device)
        results = self._true_results(inputs)
        with collector_paused(), torch_memory.on_current_stream(device):
            return Passes(Recorded(self._in_pycnn, device, inputs, staying, results))

    @torch.no_grad()
    def _true_results(self, inputs: Sequence[torch.Tensor]) -> list[Form]:
        """If Dynamo's strides are in doubt, PyTorch runs the region once to show the real ones."""
        pairs = [(node.meta, x) for node, x in zip(self._inputs, inputs, strict=True)]
        foreseen = (Strided(*meta["form"][:2]).steps_like(x.stride()) for meta, x in pairs)
        if all(foreseen) and not self._has_doubtful_strides:
            return self._results
        outputs = self._in_pytorch(*(x.clone() if meta["statistic"] else x for meta, x in pairs))
        return [Form(tuple(y.shape), y.stride(), y.dtype, y.device) for y in outputs]

    def _in_pycnn(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values: dict[Any, Any] = dict(zip(self._inputs, inputs, strict=True))
        *calls, output = list(self._graph.nodes)[len(inputs) :]
        for node in calls:
            args, options = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.meta["op"](*args, **options)
        return [values[node] for node in output.args[0]]

    @cached_property
    def _in_pytorch(self) -> GraphModule:
        return GraphModule({}, self._graph)

    def differentiable_gradients(self, ctx: Any, seeds: Sequence[Any]) -> list[Any]:
        """For create_graph=True, PyTorch runs the region again. It has no random numbers."""
        inputs = []
        for node, given, version in zip(self._inputs, ctx.inputs, ctx.versions, strict=True):
            if node.meta["statistic"]:
                inputs.append(given.clone())
            elif given._version != version:
                raise RuntimeError(
                    "create_graph=True needs the inputs of a compiled model, but one was changed "
                    "in place after the forward pass. Change a clone(), or call backward first."
                )
            else:
                inputs.append(given.view_as(given))  # one input may be in another's history
        with torch.autocast(*ctx.autocast):
            outputs = self._in_pytorch(*inputs)
        pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None]
        wanted = [each for each in inputs if each.requires_grad]
        ys, dys = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=True, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in inputs]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, passes: Passes, *inputs: torch.Tensor) -> Any:
        outputs, block = passes.forward(inputs)
        # After an assignment to a tensor's `.data`, its views keep the former values.
        saved = [(inputs[at], region.is_viewed[at]) for at in passes.recorded.saved]
        ctx.save_for_backward(block, *(x.detach() if True in viewed else x for x, viewed in saved))
        ctx.tied = [(x, x.untyped_storage()) for x, viewed in saved if len(viewed) > 1]
        ctx.set_materialize_grads(False)
        tracked = passes.recorded.seeds
        ctx.mark_non_differentiable(*(y for at, y in enumerate(outputs) if at not in tracked))
        # Saving these too would refuse changes to them that the first derivative does not mind.
        ctx.inputs, ctx.versions = inputs, [each._version for each in inputs]
        kind = inputs[0].device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.region, ctx.passes = region, passes
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # `backward` may be called from a compiled function
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        saved = ctx.saved_tensors  # raises if they have been freed or changed
        if any(x.untyped_storage() is not storage for x, storage in ctx.tied):
            raise RuntimeError(
                "A weight that a compiled model uses in several ways was given other .data after "
                "the forward pass. Use .data.copy_(), or call backward first."
            )
        if all(seed is None for seed in seeds):
            gradients = [None] * len(ctx.inputs)
        elif torch.is_grad_enabled():
            gradients = ctx.region.differentiable_gradients(ctx, seeds)
        else:
            gradients = ctx.passes.backward(saved, seeds)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.inputs = None
        return None, None, *gradients

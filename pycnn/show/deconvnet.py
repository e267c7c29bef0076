"""Zeiler and Fergus's deconvnet, which carries one activation back to pixels.

Autograd already unpools by the argmax masks and transposes the filters. A deconvnet differs only
in rectifying what comes back through an activation, and in skipping contrast normalisation. It
finds those on the tape, where a layer and a function look alike.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

import pycnn
from pycnn import Tensor, nn
from pycnn.core.primitives.elementwise import Op
from pycnn.core.tape import Node, Source, propagate, source_of
from pycnn.dtypes import Array
from pycnn.show.backbone import Backbone

# Every activation is made with one of these.
_NONLINEAR = {
    "relu",
    "relu6",
    "leaky_relu",
    "gelu",
    "gelu_tanh",
    "tanh",
    "sigmoid",
    "where",
    "clamp_min",
    "maximum",
    *("silu", "mish", "elu", "prelu", "softplus", "hardswish", "hardsigmoid", "hardtanh"),
}


class Deconvnet:
    """If guided, what comes back is also stopped where an activation was off on the way up.

    That is the default for a net that strides rather than pools: it has too few masks to tie a
    projection to the image, which would be noise.
    """

    def __init__(self, model: nn.Module, guided: bool | None = None) -> None:
        self._backbone, self._guided = Backbone(model), guided

    @pycnn.enable_grad()
    def is_guided(self, x: Tensor) -> bool:
        if self._guided is None:
            taps = self._backbone.taps(x.detach().requires_grad_())
            nodes = _ancestors(source_of(tap.output) for tap in taps)
            self._guided = sum(node.name == "max_pool2d" for node in nodes) < 2
        return self._guided

    def project(self, x: Tensor, layer: str, at: tuple[int, int, int]) -> Array:
        """The activation at (map, row, column) of a layer, as pixels (C, H, W)."""
        x, guided = x.detach().requires_grad_(), self.is_guided(x)
        with pycnn.enable_grad():
            output = self._backbone.taps(x, layer)[-1].output
        alone = np.zeros(output.shape, output.dtype)
        alone[0, *at] = output.detach().numpy()[0, *at]

        signals: dict[Any, Tensor] = {source_of(output): pycnn.tensor(alone, device=x.device)}
        with pycnn.no_grad():
            for node in _ancestors([source_of(output)]):
                arrivals = _reversed(node, signals.pop(node), guided) if node in signals else ()
                for source, signal in arrivals:
                    if source is not None and signal is not None:
                        signals[source] = signals[source] + signal if source in signals else signal
        if x not in signals:
            raise ValueError(f"No gradient reaches the input from {layer}.")
        return signals[x].float().numpy()[0]


def _ancestors(sources: Iterable[Source]) -> list[Node]:
    """Newest first, so that each comes after all that use it."""
    nodes, unseen = set(), list(sources)
    while unseen:
        if isinstance(node := unseen.pop(), Node) and node not in nodes:
            nodes.add(node)
            unseen += node.sources
    return sorted(nodes, key=lambda node: node.rank)


def _reversed(node: Node, signal: Tensor, guided: bool) -> Iterable[tuple[Source, Any]]:
    if node.name == "local_response_norm":
        return [(node.sources[0], signal)]
    if (argument := _activated(node)) is None:
        wanted = [source is not None for source in node.sources]
        return zip(node.sources, node.pull(signal, wanted, True), strict=True)
    if guided:
        return propagate([(node, signal.relu())], True, [argument]).items()
    return [(argument, signal.relu())]


def _activated(node: Node) -> Source:
    """What an activation was applied to, if `node` ends one. It may be several elementwise ops on
    one tensor, as x * sigmoid(x) is."""
    names: set[str] = set()
    inputs: set[Any] = {node}
    while nodes := [each for each in inputs if isinstance(each, Node)]:
        newest = min(nodes, key=lambda each: each.rank)
        if not isinstance(newest.backward, Op):
            break
        names.add(newest.name)
        inputs = (inputs | set(newest.sources)) - {newest, None}
        if len(inputs) == 1:
            return inputs.pop() if names & _NONLINEAR else None
    return None

"""Zeiler and Fergus's deconvnet, which carries one activation back to pixels.

Autograd already unpools by the argmax masks and transposes the filters. A deconvnet differs only
in rectifying what comes back through an activation, and in skipping contrast normalisation.
"""

from typing import Any

import numpy as np

import pycnn
from pycnn import Tensor, nn
from pycnn.dtypes import Array
from pycnn.show.backbone import ACTIVATIONS, Backbone


class Deconvnet:
    """If guided, only what was positive on the way up comes back.

    That is the default for a net that strides rather than pools: it has too few masks to tie a
    projection to the image, which would be noise.
    """

    def __init__(self, model: nn.Module, guided: bool | None = None) -> None:
        pools = sum(isinstance(each, nn.MaxPool2d) for each in model.modules())
        self.guided = pools < 2 if guided is None else guided
        self._backbone = Backbone(model)
        for parent in list(self._backbone.model.modules()):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, (*ACTIVATIONS, nn.LocalResponseNorm)):
                    setattr(parent, name, _Reversible(layer, self.guided))

    def project(self, x: Tensor, layer: str, at: tuple[int, int, int]) -> Array:
        """The activation at (map, row, column) of a layer, as pixels (C, H, W)."""
        x = x.detach().requires_grad_()
        output = self._backbone.taps(x, layer)[-1].output
        alone = np.zeros(output.shape, output.dtype)
        alone[0, *at] = output.numpy()[0, *at]
        (projection,) = pycnn.autograd.grad(output, x, pycnn.tensor(alone, device=x.device))
        return projection.numpy()[0]


class _Reversible(nn.Module):
    def __init__(self, layer: nn.Module, guided: bool) -> None:
        super().__init__()
        self.layer, self.guided = layer, guided

    def forward(self, x: Tensor) -> Tensor:
        return _Reversal.apply(x, self)


class _Reversal(pycnn.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, module: _Reversible) -> Tensor:
        ctx.module, ctx.positive = module, x > 0
        return module.layer(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        if not isinstance(ctx.module.layer, ACTIVATIONS):
            return dy, None
        return (pycnn.where(ctx.positive, dy, 0) if ctx.module.guided else dy).relu(), None

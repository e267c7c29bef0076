"""The losses as modules."""

from collections.abc import Callable
from dataclasses import KW_ONLY

from pycnn.core import Tensor
from pycnn.nn import functional as F
from pycnn.nn.stateless import Stateless, layer


@layer
class _Loss(Stateless):
    """Each field is the keyword of that name of the loss function; tensors move with the module."""

    _: KW_ONLY
    reduction: str = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self._members(Tensor):
            self.register_buffer(name, value)

    def _through(self, loss: Callable[..., Tensor], input: Tensor, target: Tensor) -> Tensor:
        return loss(input, target, **{name: getattr(self, name) for name in self._shown})


class MSELoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._through(F.mse_loss, input, target)


class L1Loss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._through(F.l1_loss, input, target)


@layer
class NLLLoss(_Loss):
    weight: Tensor | None = None
    _: KW_ONLY
    ignore_index: int = -100

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._through(F.nll_loss, input, target)


@layer
class CrossEntropyLoss(_Loss):
    weight: Tensor | None = None
    _: KW_ONLY
    ignore_index: int = -100
    label_smoothing: float = 0.0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._through(F.cross_entropy, input, target)


@layer
class BCEWithLogitsLoss(_Loss):
    weight: Tensor | None = None
    _: KW_ONLY
    pos_weight: Tensor | None = None

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._through(F.binary_cross_entropy_with_logits, input, target)

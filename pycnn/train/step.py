"""One training step, from gathering the batch to updating the weights, with no read by the host."""

from math import inf
from typing import Any, NamedTuple

from pycnn import nn, optim
from pycnn.compile import compile
from pycnn.core.creation import zeros
from pycnn.core.precision import PRECISIONS, precision
from pycnn.core.shaping import cat
from pycnn.core.tensor import Tensor
from pycnn.data.loader import BatchLoader
from pycnn.dtypes import float32, int64
from pycnn.nn.functional import cross_entropy
from pycnn.problems import Augment
from pycnn.train.ranks import Ranks
from pycnn.train.settings import Settings


class Tally(NamedTuple):
    """Sums over the steps since the last reading."""

    loss: Any
    right: Any
    finite_steps: Any  # those before the first NaN or infinite loss


class TrainingStep:
    def __init__(
        self,
        net: nn.Module,
        loader: BatchLoader,
        augment: Augment,
        settings: Settings,
        ranks: Ranks,
    ) -> None:
        self._net, self._loader, self._augment, self._ranks = net, loader, augment, ranks
        self._precision, self._smoothing = settings.precision, settings.recipe.label_smoothing
        # A user's own module may work on its input before the first product.
        self._dtype = PRECISIONS[settings.precision] if settings.model else float32
        self._parameters = [each for each in net.parameters() if each.requires_grad]
        self._optimiser = settings.recipe.create_optimiser(optim, self._parameters)
        self._scaler = optim.GradScaler(enabled=settings.precision == "float16")
        self._tally = Tally(
            *(zeros((), dtype=t, device=loader.device) for t in (float32, int64, int64))
        )
        self._with_gradients: list[Tensor] = []
        self._whole = compile(lambda indices: self._update(*self._differentiate(indices)))
        self._before_exchange, self._after_exchange = compile(self._pack), compile(self._unpack)

    def take(self, indices: Tensor, rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = rate
        if self._ranks.size == 1:
            self._whole(indices)
        else:
            message = self._before_exchange(indices)
            self._ranks.all_reduce(message)
            self._after_exchange(message)

    def read_tally(self) -> Tally:
        return Tally(*(each.item() for each in self._tally))

    def set_tally(self, values: Tally) -> None:
        for each, value in zip(self._tally, values, strict=True):
            each.fill_(value)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimiser": self._optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
            "tally": self.read_tally(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:  # or the run has only now changed to float16
            self._scaler.load_state_dict(state["scaler"])
        self.set_tally(Tally(*state["tally"]))

    def _differentiate(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's part of the mean loss's gradient; gives its summed loss and its hits."""
        x, y = self._loader.gather(indices, self._augment, self._dtype)
        if self._ranks.size > 1:  # all gather the whole batch, so crops are those of one process
            x, y = (each[self._ranks.share(len(indices))] for each in (x, y))
        self._optimiser.zero_grad()
        with precision(self._precision):
            logits = self._net(x)
            loss = cross_entropy(logits, y, label_smoothing=self._smoothing)
        weighted = loss if len(y) == len(indices) else loss * (len(y) / len(indices))
        self._scaler.scale(weighted).backward()
        return loss.detach() * len(y), (logits.argmax(1) == y).sum()

    def _update(self, loss: Tensor, right: Tensor) -> None:
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()  # so that a replay need not hand the gradients back
        self._tally.loss.add_(loss)
        self._tally.right.add_(right)
        self._tally.finite_steps.add_(self._tally.loss < inf)

    def _pack(self, indices: Tensor) -> Tensor:
        """The gradients, in storage order, and the step's figures, as one message."""
        figures = [each.float() for each in self._differentiate(indices)]
        self._with_gradients[:] = (each for each in self._parameters if each.grad is not None)
        parts: list[Any] = [*(each.grad for each in self._with_gradients), *figures]
        self._optimiser.zero_grad()
        return cat([Tensor(each.storage, (each.numel(),), each.dtype) for each in parts])

    def _unpack(self, message: Tensor) -> None:
        *gradients, loss, right = message.split([*map(Tensor.numel, self._with_gradients), 1, 1])
        for parameter, gradient in zip(self._with_gradients, gradients, strict=True):
            parameter.grad = parameter.like(gradient.clone().storage)
        self._update(loss.reshape(()), right.reshape(()).long())

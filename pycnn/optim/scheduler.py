"""The base class of learning-rate schedules."""

from typing import Any

from pycnn.core import Tensor
from pycnn.core.context import context, no_grad
from pycnn.core.recorder import Recorder
from pycnn.optim.optimizer import Group, Optimizer, rates_of


class LRScheduler:
    """A subclass gives `get_lr()`: each group's rate after `last_epoch` steps."""

    _is_initial = False  # during the step that the constructor takes
    _get_lr_called_within_step = False
    _step_count = 0
    _last_lr: list[Any] | None = None

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        for group in require_optimizer(optimizer).param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise ValueError("To resume at last_epoch, load the optimiser's state first.")
            group.setdefault("initial_lr", _copied(group["lr"]))
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [_copied(group["initial_lr"]) for group in optimizer.param_groups]
        found = rates_of(optimizer)
        self._initial_step()
        self._note_overwritten(found)

    def _note_overwritten(self, found: list[Group]) -> None:
        """Keeps the rates that a loaded optimiser came with, for `load_state_dict` to put back."""
        optimizer = self.optimizer
        if optimizer._resumed_rates is not None:
            loaded, left = optimizer._resumed_rates
            optimizer._resumed_rates = loaded if left == found else found, rates_of(optimizer)

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[Any]:
        """The rates that this scheduler last set."""
        return self._last_lr or current_rates(self.optimizer)

    def step(self, epoch: int | None = None) -> None:
        if context.recorder is not None:
            _repeat_on_replay(self, epoch, context.recorder)
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._get_lr_called_within_step = True
        formula = (
            self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        )
        rates = formula()
        self._get_lr_called_within_step = False
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            set_rate(group, rate)
        self._last_lr = current_rates(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        """All but the optimiser, whose own state holds the current rates."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        optimizer = self.optimizer
        # If this was built on a loaded optimiser, its first step has overwritten the saved rates.
        if self._step_count == 1 and optimizer._resumed_rates is not None:
            loaded, left = optimizer._resumed_rates
            if rates_of(optimizer) == left:
                for group, options in zip(optimizer.param_groups, loaded, strict=True):
                    set_rate(group, options["lr"])
                    group.update(options, lr=group["lr"])
            optimizer._resumed_rates = None
        # The first file format has neither of these.
        self._step_count, self._last_lr = state_dict.get("last_epoch", self.last_epoch) + 1, None
        vars(self).update(state_dict)


class _Stepping:
    """Steps a scheduler after each replay of the function that stepped it."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler, self.optimizer = scheduler, scheduler.optimizer

    def __call__(self) -> None:
        self.scheduler.step()


def _repeat_on_replay(scheduler: LRScheduler, epoch: int | None, recorder: Recorder) -> None:
    stepping = (hook.scheduler for hook in recorder.after if isinstance(hook, _Stepping))
    tensors = any(isinstance(group["lr"], Tensor) for group in scheduler.optimizer.param_groups)
    if tensors or epoch is not None or type(scheduler).step is not LRScheduler.step:
        recorder.require(lambda: False)  # only the function's own Python can do it again
    elif not any(outer._get_lr_called_within_step for outer in stepping):
        recorder.after.append(_Stepping(scheduler))


def require_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A scheduler takes an optimiser of pycnn, not {type(optimizer)}.")
    return optimizer


def current_rates(optimizer: Optimizer) -> list[Any]:
    return [_copied(group["lr"]) for group in optimizer.param_groups]


def set_rate(group: Group, rate: Any) -> None:
    """A rate that is a tensor changes in place, for whoever else holds it."""
    if not isinstance(group["lr"], Tensor):
        group["lr"] = rate
        return
    with no_grad():
        if isinstance(rate, Tensor):
            group["lr"].copy_(rate)
        else:
            group["lr"].fill_(rate)


def _copied(rate: Any) -> Any:
    return rate.clone() if isinstance(rate, Tensor) else rate

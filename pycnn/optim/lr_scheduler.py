"""Learning-rate schedules. Most change the current rate by a factor, so they can be combined."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from math import cos, inf, pi
from typing import Any

from pycnn.core.context import context
from pycnn.core.recorder import refuse_recording
from pycnn.optim.optimizer import Optimizer


class _Stepping:
    """Steps a scheduler after each replay of the function that stepped it."""

    def __init__(self, scheduler: "LRScheduler") -> None:
        self.scheduler, self.optimizer = scheduler, scheduler.optimizer

    def __call__(self) -> None:
        self.scheduler.step()


class LRScheduler:
    """A subclass gives `get_lr()`: each group's rate after `last_epoch` steps."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise ValueError("To resume at last_epoch, load the optimiser's state first.")
            group.setdefault("initial_lr", group["lr"])
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        if context.recorder is not None:
            context.recorder.after.append(_Stepping(self))
        self.last_epoch += 1
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """All but the optimiser, whose own state holds the current rates, and any functions."""
        kept = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return deepcopy({name: value for name, value in kept.items() if name != "optimizer"})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(deepcopy(state_dict))

    def _scaled(self, factor: float) -> list[float]:
        return [rate * factor for rate in self.get_last_lr()]

    def _per_group(self, name: str, value: Any, optimizer: Optimizer) -> list[Any]:
        count = len(optimizer.param_groups)
        values = list(value) if isinstance(value, Sequence) else [value] * count
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values for {count} parameter groups.")
        return values


def _positive(name: str, value: Any) -> Any:
    if value is None or not value > 0:
        raise ValueError(f"{name} must be positive, not {value}.")
    return value


class LambdaLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._factors = self._per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self._factors, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]


class StepLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = _positive("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled(self.gamma if due else 1)


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones.count(self.last_epoch))


class LinearLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor, self.end_factor = _positive("start_factor", start_factor), end_factor
        self.total_iters = _positive("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        rise = (self.end_factor - self.start_factor) * epoch / self.total_iters
        return 1 if epoch < 0 else self.start_factor + rise

    def get_lr(self) -> list[float]:
        now = self.last_epoch
        return self._scaled(
            1 if now > self.total_iters else self._factor(now) / self._factor(now - 1)
        )


def _cosine(progress: float) -> float:
    """Falls from 1 to 0 as the progress goes from 0 to 1."""
    return (1 + cos(pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        self._resuming = last_epoch != -1
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, before = (_cosine(max(self.last_epoch - ago, 0) / self.T_max) for ago in (0, 1))
        afresh, self._resuming = self._resuming or before == 0, False
        rates, factor = (self.base_lrs, now) if afresh else (self.get_last_lr(), now / before)
        return [self.eta_min + (rate - self.eta_min) * factor for rate in rates]


class OneCycleLR(LRScheduler):
    """Up to `max_lr` and down again, with the momentum (Adam's first beta) going the other way."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        *,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None and epochs and steps_per_epoch:
            total_steps = epochs * steps_per_epoch
        if anneal_strategy not in ("cos", "linear") or not 0 <= pct_start <= 1:
            raise ValueError(
                "OneCycleLR: anneal_strategy is 'cos' or 'linear' and pct_start is from 0 to 1, "
                f"not {anneal_strategy!r} and {pct_start}."
            )
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.defaults):
            raise ValueError("OneCycleLR: this optimiser has no momentum to cycle.")
        self.total_steps = _positive("total_steps, or epochs times steps_per_epoch,", total_steps)
        self.peak = pct_start * self.total_steps - 1
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        # For each group, the values at the start, the peak and the end.
        self.rates = [
            (top / div_factor, top, top / div_factor / final_div_factor)
            for top in self._per_group("max_lr", max_lr, optimizer)
        ]
        highs = self._per_group("max_momentum", max_momentum, optimizer)
        lows = self._per_group("base_momentum", base_momentum, optimizer)
        self.momenta = list(zip(highs, lows, highs, strict=True))
        for group, (start, _, _) in zip(optimizer.param_groups, self.rates, strict=True):
            group["initial_lr"] = start
        super().__init__(optimizer, last_epoch)

    def _now(self, start: float, peak: float, end: float) -> float:
        rising = self.last_epoch <= self.peak
        first, last = (0, self.peak) if rising else (self.peak, self.total_steps - 1)
        source, target = (start, peak) if rising else (peak, end)
        progress = min((self.last_epoch - first) / (last - first), 1) if last > first else 1
        left = _cosine(progress) if self.anneal_strategy == "cos" else 1 - progress
        return target + (source - target) * left

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR: all of its {self.total_steps} steps have been taken.")
        for group, momenta in zip(self.optimizer.param_groups, self.momenta, strict=True):
            if self.cycle_momentum and "betas" in group:
                group["betas"] = (self._now(*momenta), group["betas"][1])
            elif self.cycle_momentum:
                group["momentum"] = self._now(*momenta)
        return [self._now(*rates) for rates in self.rates]


class ReduceLROnPlateau(LRScheduler):
    """Lowers the rates once the figure given to `step` has stopped improving."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or not factor < 1:
            raise ValueError(
                "ReduceLROnPlateau: mode is 'min' or 'max', threshold_mode 'rel' or 'abs' and "
                f"factor below 1, not {mode!r}, {threshold_mode!r} and {factor}."
            )
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.min_lrs = self._per_group("min_lr", min_lr, optimizer)
        self.best = inf if mode == "min" else -inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _is_better(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        refuse_recording("a step of ReduceLROnPlateau")
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_better(value := float(metrics)):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group, least in zip(self.optimizer.param_groups, self.min_lrs, strict=True):
                if group["lr"] - (lower := max(group["lr"] * self.factor, least)) > self.eps:
                    group["lr"] = lower

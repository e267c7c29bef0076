"""Learning-rate schedules. Most change the current rate by a factor, so they can be combined."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import cos, inf, pi
from types import FunctionType
from typing import Any

from pycnn.core.recorder import interrupt_recording
from pycnn.optim.optimizer import Optimizer, rates_of
from pycnn.optim.scheduler import LRScheduler, current_rates, require_optimizer, set_rate

_LRScheduler = LRScheduler  # its former name in PyTorch, which most subclasses use


def _scaled(scheduler: LRScheduler, factor: float) -> list[Any]:
    return [group["lr"] * factor for group in scheduler.optimizer.param_groups]


def _per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    count = len(require_optimizer(optimizer).param_groups)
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
        self.lr_lambdas = _per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Functions are left out. Of other callables, it has the attributes."""
        kept = [
            None if isinstance(each, FunctionType) else dict(getattr(each, "__dict__", {}))
            for each in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for each, attributes in zip(
            self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False
        ):
            if attributes:
                vars(each).update(attributes)


class StepLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = _positive("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return _scaled(self, self.gamma if due else 1)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma ** (self.last_epoch // self.step_size) for base in self.base_lrs]


class ExponentialLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return _scaled(self, 1 if self._is_initial else self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma**self.last_epoch for base in self.base_lrs]


class MultiStepLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return _scaled(self, self.gamma ** Counter(self.milestones)[self.last_epoch])

    def _get_closed_form_lr(self) -> list[float]:
        passed = sum(each <= self.last_epoch for each in Counter(self.milestones).elements())
        return [base * self.gamma**passed for base in self.base_lrs]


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
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _factor_at(self, epoch: int) -> float:
        progress = min(epoch / self.total_iters, 1)
        return self.start_factor + (self.end_factor - self.start_factor) * progress

    def get_lr(self) -> list[float]:
        if (now := self.last_epoch) == 0:
            return _scaled(self, self.start_factor)
        steady = self._is_initial or now > self.total_iters
        return _scaled(self, 1 if steady else self._factor_at(now) / self._factor_at(now - 1))

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self._factor_at(self.last_epoch) for base in self.base_lrs]


class ConstantLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor, self.total_iters = _positive("factor", factor), total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        ends = self.last_epoch == self.total_iters
        return _scaled(
            self, self.factor if self.last_epoch == 0 else 1 / self.factor if ends else 1
        )

    def _get_closed_form_lr(self) -> list[float]:
        factor = self.factor if self.last_epoch < self.total_iters else 1
        return [base * factor for base in self.base_lrs]


class SequentialLR(LRScheduler):
    """Each scheduler in turn. At a milestone the next one starts, from the initial rates."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError("SequentialLR: there is one milestone between each two schedulers.")
        for each in schedulers:
            if each.optimizer is not optimizer or isinstance(each, ReduceLROnPlateau):
                raise ValueError(
                    "SequentialLR: each scheduler must be of this optimiser, and step by itself."
                )
        self.optimizer, self.last_epoch = optimizer, last_epoch + 1
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        # Each scheduler took a step as it was made. Only the first should have.
        found = rates_of(optimizer)
        for group in optimizer.param_groups:
            set_rate(group, group["initial_lr"])
        for each in self._schedulers:
            _undo_step(each)
        self._initial_step()
        self._note_overwritten(found)

    def _initial_step(self) -> None:
        self._schedulers[0]._initial_step()
        self._step_count, self._last_lr = 1, self._schedulers[0].get_last_lr()

    def _update_lr(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        at = bisect_right(self._milestones, self.last_epoch)
        scheduler, starts = self._schedulers[at], self.last_epoch in self._milestones
        scheduler._step_count += not starts
        scheduler._update_lr(0 if starts else None)
        self._last_lr = scheduler.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(state)


def _undo_step(scheduler: LRScheduler) -> None:
    if isinstance(scheduler, SequentialLR):
        for each in scheduler._schedulers:
            _undo_step(each)
    else:
        scheduler.last_epoch -= 1


def _cosine(progress: float) -> float:
    """Falls from 1 to 0 as the progress goes from 0 to 1."""
    return (1 + cos(pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        rates, floor = current_rates(self.optimizer), self.eta_min
        if self._is_initial:
            return rates
        now, before = (_cosine((self.last_epoch - ago) / self.T_max) for ago in (0, 1))
        if (self.last_epoch - 1) % (2 * self.T_max) != self.T_max:
            return [floor + (rate - floor) * (now / before) for rate in rates]
        # No factor leads up from the bottom.
        pairs = zip(rates, self.base_lrs, strict=True)
        return [rate + (base - floor) * now for rate, base in pairs]

    def _get_closed_form_lr(self) -> list[float]:
        now = _cosine(self.last_epoch / self.T_max)
        return [self.eta_min + (base - self.eta_min) * now for base in self.base_lrs]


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
        three_phase: bool = False,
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
        self._anneal_func_type, self.cycle_momentum = anneal_strategy, cycle_momentum
        self._schedule_phases = _phases(
            pct_start * self.total_steps - 1, self.total_steps, three_phase
        )
        tops = _per_group("max_lr", max_lr, optimizer)
        highs = _per_group("max_momentum", max_momentum, optimizer)
        lows = _per_group("base_momentum", base_momentum, optimizer)
        fresh = optimizer.param_groups if last_epoch == -1 else []
        for group, top, high, low in zip(fresh, tops, highs, lows, strict=False):
            start = top / div_factor
            group.update(initial_lr=start, max_lr=top, min_lr=start / final_div_factor)
            if cycle_momentum:
                group.update(max_momentum=high, base_momentum=low)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if (now := self.last_epoch) > self.total_steps:
            raise ValueError(f"OneCycleLR: all of its {self.total_steps} steps have been taken.")
        first, (phase, *later) = 0, self._schedule_phases
        while later and now > phase["end_step"]:
            first, (phase, *later) = phase["end_step"], later
        progress = (now - first) / (phase["end_step"] - first) if phase["end_step"] != first else 1
        left = _cosine(progress) if self._anneal_func_type == "cos" else 1 - progress

        def annealed(group: dict[str, Any], option: str) -> float:
            start, end = group[phase[f"start_{option}"]], group[phase[f"end_{option}"]]
            return end + (start - end) * left

        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            if "betas" in group:
                group["betas"] = (annealed(group, "momentum"), *group["betas"][1:])
            else:
                group["momentum"] = annealed(group, "momentum")
        return [annealed(group, "lr") for group in self.optimizer.param_groups]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        if "peak" in state:  # the first file format kept the bounds here, and not in the groups
            state["_schedule_phases"] = _phases(state.pop("peak"), state["total_steps"], False)
            state["_anneal_func_type"] = state.pop("anneal_strategy")
            bounds = self.optimizer.param_groups, state.pop("rates"), state.pop("momenta")
            for group, (_, top, end), (high, low, _) in zip(*bounds, strict=True):
                group.update(max_lr=top, min_lr=end, max_momentum=high, base_momentum=low)
        super().load_state_dict(state)


def _phases(peak: float, total_steps: int, three_phase: bool) -> list[dict[str, Any]]:
    """For each phase, its last step and the keys of a group's values at its two ends."""
    start, top = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum")
    corners = [(0.0, *start), (peak, *top), *[(2 * peak, *start)] * three_phase]
    corners.append((total_steps - 1, "min_lr", "max_momentum"))
    names = "start_lr", "start_momentum", "end_step", "end_lr", "end_momentum"
    return [dict(zip(names, (*a[1:], *b), strict=True)) for a, b in pairwise(corners)]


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
        self.min_lrs = _per_group("min_lr", min_lr, optimizer)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self._last_lr = current_rates(optimizer)
        self.best = inf if mode == "min" else -inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _is_better(self, a: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return a < bar if self.mode == "min" else a > bar

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        interrupt_recording("a step of ReduceLROnPlateau")
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._is_better(value, self.best):
            self.best, self.num_bad_epochs = value, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._reduce_lr(self.last_epoch)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = current_rates(self.optimizer)

    def _reduce_lr(self, epoch: int) -> None:
        groups = self.optimizer.param_groups
        if len(groups) != len(self.min_lrs) and self.default_min_lr is not None:
            self.min_lrs = [self.default_min_lr] * len(groups)
        floors = _per_group("min_lr", self.min_lrs, self.optimizer)
        for group, least in zip(groups, floors, strict=True):
            rate = float(group["lr"])
            if rate - (lower := max(rate * self.factor, least)) > self.eps:
                set_rate(group, lower)

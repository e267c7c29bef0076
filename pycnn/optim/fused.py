"""SGD, Adam and AdamW. Each steps a whole group of parameters with one Update problem."""

from collections.abc import Iterable
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from pycnn.backends import Device
from pycnn.core import Tensor
from pycnn.core.context import context, enable_grad
from pycnn.core.creation import full, zeros_like
from pycnn.core.layout import fill_alike
from pycnn.core.precision import WeightCopy, current_weight_copy
from pycnn.core.recorder import Recorder, eagerly, interrupt_recording
from pycnn.core.storage import CACHED, Storage, run
from pycnn.dtypes import DType, accumulator, float64, int64
from pycnn.optim.optimizer import (
    Closure,
    Group,
    Optimizer,
    require_supported,
    restored_moments,
    unsupported,
)
from pycnn.problems import Settings, Update
from pycnn.problems.optimiser import Rule

_update = lru_cache(CACHED)(Update)


class _DeviceSettings:
    """A group's numbers on one device, rewritten only when they change."""

    def __init__(self, device: Device, numbers: list[float]) -> None:
        self.numbers = numbers
        self.storage = Storage(device, device.upload(np.array(numbers, float64)))


class FusedOptimizer(Optimizer):
    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        super().__init__(params, defaults)
        self._sent: dict[tuple[int, Device], _DeviceSettings] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sent"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_sent", {})

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _settings(self, group: Group) -> Settings:
        raise NotImplementedError

    def _step_and_moments(self, param: Tensor, rule: Rule) -> list[Tensor]:
        """A parameter's count of steps and its running averages, made on first use."""
        raise NotImplementedError

    def _restore_param_state(self, param: Tensor, saved: Any) -> Any:
        return restored_moments(param, saved)

    def step(self, closure: Closure | None = None, *, guard: Tensor | None = None) -> Any:
        """Moves each parameter that has a gradient, unless the scalar `guard` is not finite."""
        loss = None if closure is None else enable_grad()(closure)()
        for index, group in enumerate(self.param_groups):
            if unsupported(group):
                self._check_param_group(group)
            batches: dict[tuple[Device, DType, int], dict[Tensor, Tensor]] = {}
            turns: dict[Storage, int] = {}  # parameters on the same memory cannot share a launch
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    turn = turns[param.root] = turns.get(param.root, 0) + 1
                    batches.setdefault((param.device, param.dtype, turn), {})[param] = grad
            for (device, dtype, _), grads in batches.items():
                self._run_update(index, device, dtype, grads, guard)
        return loss

    def _run_update(
        self,
        index: int,
        device: Device,
        dtype: DType,
        grads: dict[Tensor, Tensor],
        guard: Tensor | None,
    ) -> None:
        rule = self._rule(self.param_groups[index])
        operands = [self._device_settings(index, device)]
        if guard is not None:
            operands.append(guard.storage)
        states = [self._step_and_moments(param, rule) for param in grads]
        stored = list(map(_storages, grads.values(), grads, states))
        operands += [grad for grad, *_ in stored]
        # The 16-bit copies that are in use are rewritten in the same pass, if they are of one type.
        copies: dict[int, tuple[WeightCopy, Storage]] = {}
        sizes, narrow = [], None
        for at, param in enumerate(grads):
            master = stored[at][1]
            operands += stored[at][1:]
            sizes.append(prod(param.shape))
            if master.weight_copy and (copy := current_weight_copy(master)):
                narrow = copy.dtype if narrow is None else narrow
                if copy.dtype == narrow:
                    copies[at] = copy, master
        operands += [copy.storage for copy, _ in copies.values()]
        problem = _update(rule, tuple(sizes), dtype, guard is not None, narrow, tuple(copies))
        run(problem, device, *operands)
        for copy, master in copies.values():
            copy.version = master.version
        if (recorder := context.recorder) is not None:
            recorder.before.append(partial(self._send, index, device))
            form = self._form(index)
            recorder.require(lambda: self._form(index) == form)

    def _form(self, index: int) -> tuple[Any, ...]:
        """What a group's recorded ops depend on, as against the numbers that they are sent."""
        group = self.param_groups[index]
        tensors = [isinstance(value, Tensor) and id(value) for value in self._settings(group)]
        return self._rule(group), tensors, unsupported(group)

    def _device_settings(self, index: int, device: Device) -> Storage:
        """The group's settings, with those that are tensors copied in on the device."""
        storage, settings = self._send(index, device), self._settings(self.param_groups[index])
        for at, value in enumerate(settings):
            if isinstance(value, Tensor):
                whole = Tensor(storage, (len(settings),), float64)
                whole[at] = value.detach().reshape(()).to(device, float64)
        return storage

    def _numbers(self, group: Group) -> list[float]:
        return [0.0 if isinstance(x, Tensor) else float(x) for x in self._settings(group)]

    def _is_sent(self, index: int, device: Device) -> bool:
        return self._sent[index, device].numbers == self._numbers(self.param_groups[index])

    def _send(self, index: int, device: Device) -> Storage:
        """The group's Python numbers on the device, brought up to date."""
        group, sent = self.param_groups[index], self._sent.get((index, device))
        numbers = self._numbers(group)
        if (recorder := context.recorder) is not None:
            self._require_steady(recorder, sent is None or sent.numbers == numbers, index, device)
        if sent is None:
            self._check_param_group(group)
            sent = self._sent[index, device] = _DeviceSettings(device, numbers)
        elif sent.numbers != numbers:
            self._check_param_group(group)
            device.write(sent.storage.memory, np.array(numbers, float64))
            sent.numbers = numbers
        return sent.storage

    def _require_steady(self, recorder: Recorder, same: bool, index: int, device: Device) -> None:
        """A replay sends the settings once, before it starts, so they cannot change within it."""
        stepped = any(
            isinstance(hook, partial) and (hook.func, hook.args) == (self._send, (index, device))
            for hook in recorder.before
        )
        scheduled = any(getattr(hook, "optimizer", None) is self for hook in recorder.after)
        if scheduled or (stepped and not same):
            interrupt_recording("a learning rate that changes ahead of an optimiser's step")


def _storages(grad: Tensor, param: Tensor, state: list[Tensor]) -> list[Storage]:
    """Of them all, in one order of elements: their own if they share it, as 1-D filters do."""
    if param.layout is not None:
        steps, *moments = state
        if all(fill_alike(each.layout, param.layout) for each in (grad, *moments)):
            return [grad.root, param.root, steps.storage, *(each.root for each in moments)]
    return [each.storage for each in (grad, param, *state)]


def _count(param: Tensor, steps: Any) -> Tensor:
    with eagerly():
        return full((), int(steps), dtype=int64, device=param.device)


def _moment(param: Tensor, state: dict[str, Any], name: str) -> Tensor:
    dtype = accumulator(param.dtype)
    if (moment := state.get(name)) is None:
        with eagerly():
            moment = state[name] = zeros_like(param, dtype=dtype)
    elif moment.shape != param.shape or moment.dtype != dtype:
        raise RuntimeError(
            f"A parameter is now {param.dtype} {param.shape}, but its {name} is "
            f"{moment.dtype} {moment.shape}. Make a new optimiser."
        )
    return moment


class SGD(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})
        # The kernel counts steps, to know the first. PyTorch's state has only the buffer, so
        # each count is kept here, with the buffer that it belongs to.
        self._counts: dict[Tensor, tuple[Tensor | None, Tensor]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_counts", {})

    def _restore_param_state(self, param: Tensor, saved: Any) -> Any:
        state = super()._restore_param_state(param, saved)
        return state if int(state.pop("step", 1)) else {}  # the first file format has the count

    def _step_and_moments(self, param: Tensor, rule: Rule) -> list[Tensor]:
        state = {} if rule == "sgd" else self.state[param]
        started = state.get("momentum_buffer") is not None
        buffer = None if rule == "sgd" else _moment(param, state, "momentum_buffer")
        owner, count = self._counts.get(param, (None, None))
        if count is None or count.device is not param.device or owner is not buffer:
            count = _count(param, started)
            self._counts[param] = buffer, count
        return [count] if buffer is None else [count, buffer]

    def _check_param_group(self, group: Group) -> None:
        require_supported(self, group, ("lr", "momentum", "dampening", "weight_decay"))
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening.")

    def _rule(self, group: Group) -> Rule:
        if not isinstance(group["momentum"], Tensor) and not group["momentum"]:
            return "sgd"
        return "nesterov" if group["nesterov"] else "momentum"

    def _settings(self, group: Group) -> Settings:
        return Settings(group["lr"], group["weight_decay"], group["momentum"], group["dampening"])


class Adam(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"decoupled_weight_decay": isinstance(self, AdamW)})

    def _step_and_moments(self, param: Tensor, rule: Rule) -> list[Tensor]:
        state = self.state[param]
        count = state.get("step", 0)
        if not (
            isinstance(count, Tensor) and count.dtype is int64 and count.device is param.device
        ):
            count = state["step"] = _count(param, count)
        return [count, _moment(param, state, "exp_avg"), _moment(param, state, "exp_avg_sq")]

    def _check_param_group(self, group: Group) -> None:
        require_supported(self, group, ("lr", "betas", "eps", "weight_decay"))
        with eagerly():
            if max(betas := group["betas"]) >= 1:
                raise ValueError(f"{type(self).__name__}: betas must be below 1, not {betas}.")

    def _rule(self, group: Group) -> Rule:
        return "adamw" if group.get("decoupled_weight_decay") else "adam"

    def _settings(self, group: Group) -> Settings:
        beta1, beta2 = group["betas"]
        return Settings(group["lr"], group["weight_decay"], beta1, beta2, group["eps"])


class AdamW(Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True

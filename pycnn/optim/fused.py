"""SGD, Adam and AdamW. Each steps a whole group of parameters with one Update problem."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from pycnn.backends import Device
from pycnn.core import Tensor
from pycnn.core.context import context, enable_grad
from pycnn.core.creation import zeros
from pycnn.core.precision import current_weight_copy
from pycnn.core.recorder import NotRecordable, Recorder, eagerly
from pycnn.core.storage import CACHED, Storage, run
from pycnn.dtypes import DType, accumulator, float64, int64
from pycnn.optim.optimizer import Closure, Group, Optimizer
from pycnn.problems import Settings, Update
from pycnn.problems.optimiser import Rule

_update = lru_cache(CACHED)(Update)
# PyTorch's names for the running averages of each rule.
_MOMENTS: dict[Rule, tuple[str, ...]] = {
    "sgd": (),
    "momentum": ("momentum_buffer",),
    "nesterov": ("momentum_buffer",),
    "adam": ("exp_avg", "exp_avg_sq"),
    "adamw": ("exp_avg", "exp_avg_sq"),
}


class _DeviceSettings:
    """A group's numbers on one device, rewritten only when they change."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self.settings = settings
        self.storage = Storage(device, device.upload(np.array(settings, float64)))


class FusedOptimizer(Optimizer):
    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        super().__init__(params, defaults)
        self._sent: dict[tuple[int, Device], _DeviceSettings] = {}

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _settings(self, group: Group) -> Settings:
        raise NotImplementedError

    def _validate(self, group: Group) -> None:
        self._require_supported(group, self._settings(group))

    def step(self, closure: Closure | None = None, *, guard: Tensor | None = None) -> Any:
        """Moves each parameter that has a gradient, unless the scalar `guard` is not finite."""
        loss = None if closure is None else enable_grad()(closure)()
        self._watch_groups()
        for index, group in enumerate(self.param_groups):
            batches: dict[tuple[Device, DType], list[tuple[Tensor, Tensor]]] = {}
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    batches.setdefault((param.device, param.dtype), []).append((param, grad))
            for (device, dtype), pairs in batches.items():
                self._update(index, device, dtype, pairs, guard)
        self._watch_state()
        return loss

    def _update(
        self,
        index: int,
        device: Device,
        dtype: DType,
        pairs: list[tuple[Tensor, Tensor]],
        guard: Tensor | None,
    ) -> None:
        rule = self._rule(self.param_groups[index])
        params = [param for param, _ in pairs]
        # The 16-bit copies that are in use are rewritten in the same pass.
        weight_copies = {
            at: s for at, p in enumerate(params) if (s := current_weight_copy(p.storage))
        }
        narrow = next((weight_copy.dtype for weight_copy in weight_copies.values()), None)
        weight_copies = {
            at: weight_copy
            for at, weight_copy in weight_copies.items()
            if weight_copy.dtype == narrow
        }

        operands = [self._send(index, device), *([] if guard is None else [guard.storage])]
        operands += [grad.storage for _, grad in pairs]
        for param in params:
            operands += self._state_of(param, rule)
        operands += [weight_copy.storage for weight_copy in weight_copies.values()]
        sizes = tuple([param.numel() for param in params])
        run(
            _update(rule, sizes, dtype, guard is not None, narrow, tuple(weight_copies)),
            device,
            *operands,
        )
        for at, weight_copy in weight_copies.items():
            weight_copy.version = params[at].storage.version
        if (recorder := context.recorder) is not None:
            recorder.before.append(partial(self._send, index, device))
            recorder.require(lambda: self._rule(self.param_groups[index]) == rule)

    def _state_of(self, param: Tensor, rule: Rule) -> list[Storage]:
        state, names = self.state[param], _MOMENTS[rule]
        if "step" not in state or (names and names[0] not in state):
            with eagerly():
                state["step"] = zeros((), dtype=int64, device=param.device)
                for name in names:
                    real = accumulator(param.dtype)
                    state[name] = zeros(param.shape, dtype=real, device=param.device)
        for name in names:
            if state[name].shape != param.shape or state[name].dtype != accumulator(param.dtype):
                raise RuntimeError(
                    f"A parameter is now {param.dtype} {param.shape}, but its {name} is "
                    f"{state[name].dtype} {state[name].shape}. Make a new optimiser."
                )
        return [param.storage, state["step"].storage, *[state[name].storage for name in names]]

    def _send(self, index: int, device: Device) -> Storage:
        """The group's settings on the device, brought up to date."""
        group = self.param_groups[index]
        settings, sent = self._settings(group), self._sent.get((index, device))
        if (recorder := context.recorder) is not None:
            self._require_steady(recorder, sent is None or sent.settings == settings, index, device)
        if sent is None:
            sent = self._sent[index, device] = _DeviceSettings(device, settings)
        elif sent.settings != settings:
            self._validate(group)
            device.write(sent.storage.memory, np.array(settings, float64))
            sent.settings = settings
        return sent.storage

    def _require_steady(self, recorder: Recorder, same: bool, index: int, device: Device) -> None:
        """A replay sends the settings once, before it starts, so they cannot change within it."""
        stepped = any(
            isinstance(hook, partial) and (hook.func, hook.args) == (self._send, (index, device))
            for hook in recorder.before
        )
        scheduled = any(getattr(hook, "optimizer", None) is self for hook in recorder.after)
        if scheduled or (stepped and not same):
            raise NotRecordable(
                "pycnn.compile cannot record a learning rate that changes ahead of an optimiser's "
                "step. Step the scheduler after the function's last optimiser step, or outside it."
            )

    def _restored(self, param: Tensor, saved: Any) -> Any:
        state = super()._restored(param, saved)
        for name, value in state.items():
            if name != "step" and value.shape != param.shape:
                raise ValueError(
                    f"The saved {name} has shape {value.shape}, but its parameter {param.shape}."
                )
        # PyTorch's SGD keeps no count; a momentum buffer shows that its first step is past.
        steps = int(state.get("step", bool(state)))
        return state | {"step": zeros((), dtype=int64, device=param.device).fill_(steps)}


class SGD(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})

    def _validate(self, group: Group) -> None:
        super()._validate(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening.")

    def _rule(self, group: Group) -> Rule:
        return "nesterov" if group["nesterov"] else "momentum" if group["momentum"] else "sgd"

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
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def _validate(self, group: Group) -> None:
        super()._validate(group)
        if max(group["betas"]) >= 1:
            raise ValueError(f"{type(self).__name__}: betas must be below 1, not {group['betas']}.")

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
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _rule(self, group: Group) -> Rule:
        return "adamw"

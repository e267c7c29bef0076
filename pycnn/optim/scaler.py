"""Loss scaling for float16, decided on the device so that a step never waits for the host."""

from typing import Any, NamedTuple

from pycnn.backends import Device
from pycnn.core import Tensor
from pycnn.core.context import no_grad
from pycnn.core.creation import Where, as_tensor, full
from pycnn.core.elementwise import where
from pycnn.core.recorder import eagerly
from pycnn.core.reductions import reduce
from pycnn.optim.fused import FusedOptimizer
from pycnn.optim.optimizer import Optimizer, parameters_of


class _State(NamedTuple):
    scale: Tensor
    streak: Tensor  # updates since the scale last changed
    check: Tensor  # the sum of all gradients since the last update: finite if all of them were


class GradScaler:
    """Scales the loss up, and the gradients back down. A step that overflows is skipped.

    Its state goes to the device of the first loss that it scales, unless `device` names one.
    """

    def __init__(
        self,
        device: Where = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 and 0 < backoff_factor < 1):
            raise ValueError(
                "GradScaler: needs init_scale above 0, growth_factor above 1 and backoff_factor "
                f"between them, not {init_scale}, {growth_factor} and {backoff_factor}."
            )
        self._device, self._enabled = device, enabled
        self._start = float(init_scale), 0
        self._policy = growth_factor, backoff_factor, growth_interval
        self._state: _State | None = None
        # Since the last update: each unscaled optimiser's check, or None once it has stepped.
        self._guards: dict[Optimizer, Tensor | None] = {}

    def _on(self, device: Device) -> _State:
        if self._state is None:
            with eagerly():
                values = (*self._start, 0.0)
                self._state = _State(*(full((), v, device=self._device or device) for v in values))
        return self._state

    def _started(self) -> _State:
        if self._state is None:
            raise RuntimeError("GradScaler: call scale(loss).backward() first.")
        return self._on(self._state.scale.device)

    def scale(self, outputs: Any) -> Any:
        """Takes a tensor, or a list or tuple of them."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        return outputs * self._on(outputs.device).scale

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size, for clipping. `step` does it otherwise."""
        if not self._enabled:
            return
        if optimizer in self._guards:
            raise RuntimeError("GradScaler: these gradients have been unscaled already.")
        state = self._started()
        inverse, total = 1 / state.scale, full((), 0.0, device=state.scale.device)
        for param in parameters_of(optimizer):
            if (grad := param.grad) is not None:
                total += reduce("sum", grad.mul_(inverse)).reshape(())
        state.check.add_(total)
        self._guards[optimizer] = total

    def step(self, optimizer: Optimizer, *args: Any, **options: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **options)
        if "closure" in options:
            raise RuntimeError("GradScaler: a closure's gradients could not be unscaled.")
        if optimizer not in self._guards:
            self.unscale_(optimizer)
        if (guard := self._guards[optimizer]) is None:
            raise RuntimeError("GradScaler: call update() between two steps of one optimiser.")
        self._guards[optimizer] = None
        # A subclass's own step must not run at all after an overflow, so the host decides for it.
        if getattr(optimizer.step, "__func__", None) is FusedOptimizer.step:
            return optimizer.step(*args, **options, guard=guard)  # type: ignore[call-arg]
        return optimizer.step(*args, **options) if guard.isfinite() else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Lowers the scale after an overflow, and raises it after a long run without one."""
        if not self._enabled:
            return
        scale, streak, check = self._started()
        if new_scale is not None:
            scale.copy_(as_tensor(new_scale, device=scale.device).detach().reshape(()))
        elif self._guards:
            self._adapt(scale, streak, check)
        else:
            raise RuntimeError("GradScaler: update() follows step(optimiser).")
        check.zero_()
        self._guards.clear()

    def _adapt(self, scale: Tensor, streak: Tensor, check: Tensor) -> None:
        growth, backoff, interval = self._policy
        finite, grown, due = check.isfinite(), scale * growth, streak + 1 >= interval
        scale.copy_(where(finite, where(due & grown.isfinite(), grown, scale), scale * backoff))
        streak.copy_(where(finite & ~due, streak + 1, 0))

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self.state_dict().get("scale", 1.0)

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        state = self._state
        scale, streak = self._start if state is None else (state.scale.item(), state.streak.item())
        policy = zip(_POLICY, self._policy, strict=True)
        return {"scale": scale, **dict(policy), "_growth_tracker": streak}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._enabled:
            growth, backoff, interval = (state_dict[name] for name in _POLICY)
            self._start = float(state_dict["scale"]), int(state_dict["_growth_tracker"])
            self._policy, self._state = (growth, backoff, interval), None


_POLICY = ("growth_factor", "backoff_factor", "growth_interval")

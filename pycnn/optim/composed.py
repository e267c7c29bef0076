"""RMSprop and Adadelta, written with tensor ops: they have no kernel of their own."""

from collections.abc import Iterable
from typing import Any

from pycnn.core import Tensor
from pycnn.core.context import enable_grad, no_grad
from pycnn.core.creation import full, zeros_like
from pycnn.core.mapping import compute
from pycnn.core.recorder import eagerly
from pycnn.dtypes import accumulator, int64
from pycnn.optim.optimizer import (
    Closure,
    Group,
    Optimizer,
    require_supported,
    restored_moments,
)


class ComposedOptimizer(Optimizer):
    """A subclass gives the direction in which a parameter moves against its gradient."""

    _option_names: tuple[str, ...]

    def _direction(self, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        raise NotImplementedError

    def _check_param_group(self, group: Group) -> None:
        require_supported(self, group, self._option_names)

    def _restore_param_state(self, param: Tensor, saved: Any) -> Any:
        return restored_moments(param, saved)

    def _count_step(self, param: Tensor) -> None:
        state = self.state[param]
        if not isinstance(count := state.get("step", 0), Tensor):
            with eagerly():
                state["step"] = full((), count, dtype=int64, device=param.device)
        state["step"].add_(1)

    def _kept(self, param: Tensor, name: str) -> Tensor:
        state = self.state[param]
        if name not in state:
            with eagerly():
                state[name] = zeros_like(param, dtype=accumulator(param.dtype))
        return state[name]

    def _average(self, param: Tensor, name: str, term: str, x: Tensor, decay: float) -> Tensor:
        """Moves the running mean of a term, which is an expression of x as `x1`."""
        kept = self._kept(param, name)
        return compute(f"x0 * x2 + {term} * x3", kept, x, decay, 1 - decay, out=kept)

    def step(self, closure: Closure | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        with no_grad():
            for group in self.param_groups:
                self._check_param_group(group)
                for param in group["params"]:
                    if (grad := param.grad) is not None:
                        self._count_step(param)
                        grad = grad.to(accumulator(param.dtype))
                        if group["weight_decay"]:
                            grad = compute("muladd", param, group["weight_decay"], grad)
                        direction = self._direction(param, grad, group)
                        compute("x0 - x1 * x2", param, direction, group["lr"], out=param)
        return loss


class RMSprop(ComposedOptimizer):
    _option_names = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"momentum": momentum, "centered": centered})

    def _direction(self, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        spread = self._average(param, "square_avg", "x1 * x1", grad, group["alpha"])
        if group["centered"]:
            spread = spread - self._average(param, "grad_avg", "x1", grad, group["alpha"]).square()
        scaled = compute("x0 / (sqrt(x1) + x2)", grad, spread, group["eps"])
        if not group["momentum"]:
            return scaled
        return self._kept(param, "momentum_buffer").mul_(group["momentum"]).add_(scaled)


class Adadelta(ComposedOptimizer):
    _option_names = ("lr", "rho", "eps", "weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def _direction(self, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        squares = self._average(param, "square_avg", "x1 * x1", grad, group["rho"])
        moves = self._kept(param, "acc_delta")
        delta = compute("sqrt((x0 + x3) / (x1 + x3)) * x2", moves, squares, grad, group["eps"])
        self._average(param, "acc_delta", "x1 * x1", delta, group["rho"])
        return delta

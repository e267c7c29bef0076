"""L-BFGS. Its vectors stay on the device, and its decisions are made on the host."""

from collections.abc import Callable, Iterable
from math import copysign, isfinite, sqrt
from typing import Any, NamedTuple

from pycnn.core import Tensor
from pycnn.core.context import enable_grad, no_grad
from pycnn.core.creation import zeros_like
from pycnn.core.recorder import refuse_recording
from pycnn.core.shaping import cat
from pycnn.optim.optimizer import Closure, Optimizer

# The strong Wolfe conditions: the share of the predicted decrease that a step must achieve, and
# the share of the first slope that may remain.
_DECREASE, _CURVATURE = 1e-4, 0.9
_MAX_TRIALS = 25


class _Point(NamedTuple):
    """The function at one step length along a direction."""

    step: float
    loss: float
    slope: float
    gradient: Tensor


def _dot(a: Tensor, b: Tensor) -> float:
    return (a * b).sum().item()


def _largest(vector: Tensor) -> float:
    return vector.abs().max().item()


class LBFGS(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn is None or 'strong_wolfe', not {line_search_fn!r}.")
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def _validate(self, group: dict[str, Any]) -> None:
        if self.param_groups and group["params"] is not self.param_groups[0]["params"]:
            raise ValueError("LBFGS takes a single group of parameters.")

    @no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """`closure` clears the gradients, computes the loss and its gradients, and returns it."""
        refuse_recording("an L-BFGS step")
        if closure is None:
            raise TypeError("LBFGS.step needs a closure that computes the loss and its gradients.")
        options = self.param_groups[0]
        state = self.state[options["params"][0]]
        losses: list[Any] = []

        def evaluate() -> tuple[float, Tensor]:
            losses.append(enable_grad()(closure)())
            grads = (zeros_like(p) if p.grad is None else p.grad for p in options["params"])
            return float(losses[-1]), cat([grad.flatten() for grad in grads])

        loss, gradient = evaluate()
        for left in reversed(range(options["max_iter"])):
            if _largest(gradient) <= options["tolerance_grad"]:
                break
            direction = self._direction(state, gradient)
            step = options["lr"] * (1 if "move" in state else min(1, 1 / gradient.norm(1).item()))
            start = _Point(0.0, loss, _dot(gradient, direction), gradient)
            if start.slope > -options["tolerance_change"]:
                break
            if options["line_search_fn"]:
                step, loss, _, gradient = _search(self._probe(direction, evaluate), start, step)
            state["move"], state["gradient"] = direction * step, start.gradient
            self._shift(state["move"])
            if left and not options["line_search_fn"]:
                loss, gradient = evaluate()
            stalled = min(_largest(state["move"]), abs(loss - start.loss))
            if len(losses) >= options["max_eval"] or stalled < options["tolerance_change"]:
                break
        return losses[0]

    def _direction(self, state: dict[str, Any], gradient: Tensor) -> Tensor:
        """The two-loop recursion, over [move, change of gradient, their product] triples."""
        history = state.setdefault("history", [])
        if (previous := state.pop("gradient", None)) is not None:
            change = gradient - previous
            if (product := _dot(change, state["move"])) > 1e-10:
                history.append([state["move"], change, product])
                del history[: -self.param_groups[0]["history_size"]]
        direction, weights = -gradient, []
        for move, change, product in reversed(history):
            weights.append((move * direction).sum() / product)
            direction -= change * weights[-1]
        if history:
            _, change, product = history[-1]
            direction *= product / change.square().sum()
        for (move, change, product), weight in zip(history, reversed(weights), strict=True):
            direction += move * (weight - (change * direction).sum() / product)
        return direction

    def _shift(self, move: Tensor) -> None:
        params = self.param_groups[0]["params"]
        for param, piece in zip(params, move.split([p.numel() for p in params]), strict=True):
            param += piece.reshape(param.shape)

    def _probe(
        self, direction: Tensor, evaluate: Callable[[], tuple[float, Tensor]]
    ) -> Callable[[float], _Point]:
        origins = [(param, param.clone()) for param in self._parameters()]

        def at(step: float) -> _Point:
            self._shift(direction * step)
            try:
                loss, gradient = evaluate()
            finally:
                for param, origin in origins:
                    param.copy_(origin)
            return _Point(step, loss, _dot(gradient, direction), gradient)

        return at


def _search(probe: Callable[[float], _Point], start: _Point, step: float) -> _Point:
    """A point that meets the strong Wolfe conditions, or else the lowest that was found."""
    best, beyond = start, None  # once `beyond` is known, such a point lies between the two
    for _ in range(_MAX_TRIALS):
        trial = probe(step)
        if not trial.loss <= min(best.loss, start.loss + _DECREASE * step * start.slope):
            beyond = trial
        elif abs(trial.slope) <= -_CURVATURE * start.slope:
            return trial
        else:
            if trial.slope * (step - best.step) >= 0:
                beyond = best
            best = trial
        step = 4 * step if beyond is None else _between(best, beyond)
        if step == best.step:
            break
    return best


def _between(a: _Point, b: _Point) -> float:
    """The minimum of the cubic through two points, kept clear of both; failing that, halfway."""
    width, share = b.step - a.step, 0.5
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width if width else 0.0
    square = bend * bend - a.slope * b.slope
    if isfinite(square) and square >= 0:
        root = copysign(sqrt(square), width)
        if divisor := b.slope - a.slope + 2 * root:
            share = 1 - (b.slope + root - bend) / divisor
    return a.step + width * min(max(share, 0.1), 0.9)

"""L-BFGS. Its vectors stay on the device, and its decisions are made on the host."""

from collections.abc import Callable, Iterable
from typing import Any

from pycnn.core import Tensor
from pycnn.core.context import enable_grad, no_grad
from pycnn.core.creation import zeros_like
from pycnn.core.mapping import compute
from pycnn.core.recorder import interrupt_recording
from pycnn.core.shaping import cat
from pycnn.dtypes import accumulator
from pycnn.nn.assignment_order import in_assignment_order
from pycnn.optim.line_search import Point, strong_wolfe
from pycnn.optim.optimizer import Closure, Optimizer, copied_beside, parameters_of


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

    def _check_param_group(self, group: dict[str, Any]) -> None:
        if self.param_groups and group["params"] is not self.param_groups[0]["params"]:
            raise ValueError("LBFGS takes a single group of parameters.")

    @no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """`closure` clears the gradients, computes the loss and its gradients, and returns it."""
        interrupt_recording("an L-BFGS step")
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
        state.setdefault("n_iter", 0)
        for left in reversed(range(options["max_iter"])):
            if _largest(gradient) <= options["tolerance_grad"]:
                break
            state["n_iter"] += 1
            direction = _direction(state, gradient, options["history_size"])
            step = float(options["lr"])
            if state["n_iter"] == 1:
                step *= min(1, 1 / gradient.norm(1).item())
            state.update(d=direction, t=step, prev_flat_grad=gradient, prev_loss=loss)
            start = Point(0.0, loss, _dot(gradient, direction), gradient)
            if start.slope > -options["tolerance_change"]:
                break
            reach, spare = _largest(direction), options["max_eval"] - len(losses)
            if options["line_search_fn"]:
                probe = self._probe(direction, evaluate)
                state["t"], loss, _, gradient = strong_wolfe(probe, start, step, reach, spare)
            self._shift(direction * state["t"])
            if left and not options["line_search_fn"]:
                loss, gradient = evaluate()
            least = options["tolerance_change"]
            stalled = reach * abs(state["t"]) <= least or abs(loss - start.loss) < least
            if stalled or len(losses) >= options["max_eval"]:
                break
        state["func_evals"] = state.get("func_evals", 0) + len(losses)
        return losses[0]

    def _restore_param_state(self, param: Tensor, saved: Any) -> Any:
        return copied_beside(param, saved, accumulator(param.dtype))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "history" in (saved := state_dict["state"].get(0, {})):
            (group,) = state_dict["param_groups"]
            state_dict = {
                "state": {0: _from_first_format(saved, list(parameters_of(self)))},
                "param_groups": [group | {"params": list(group["params"])}],
            }
        super().load_state_dict(state_dict)

    def _shift(self, move: Tensor) -> None:
        params = self.param_groups[0]["params"]
        for param, piece in zip(params, move.split([p.numel() for p in params]), strict=True):
            param += piece.reshape(param.shape)

    def _probe(
        self, direction: Tensor, evaluate: Callable[[], tuple[float, Tensor]]
    ) -> Callable[[float], Point]:
        origins = [(param, param.clone()) for param in parameters_of(self)]

        def at(step: float) -> Point:
            self._shift(direction * step)
            try:
                loss, gradient = evaluate()
            finally:
                for param, origin in origins:
                    param.copy_(origin)
            return Point(step, loss, _dot(gradient, direction), gradient)

        return at


def _direction(state: dict[str, Any], gradient: Tensor, size: int) -> Tensor:
    """The two-loop recursion, over past moves and the changes of gradient that they brought."""
    history = [state.setdefault(name, []) for name in ("old_stps", "old_dirs", "ro")]
    if state["n_iter"] > 1:
        move, change = state["d"] * state["t"], gradient - state["prev_flat_grad"]
        if (product := _dot(change, move)) > 1e-10:
            for kept, latest in zip(history, (move, change, 1 / product), strict=True):
                kept[:] = [*kept, latest][-size:]
            state["H_diag"] = product / change.square().sum()
    direction, weights, triples = -gradient, [], list(zip(*history, strict=True))
    for move, change, inverse in reversed(triples):
        weights.append((move * direction).sum() * inverse)
        compute("x0 - x1 * x2", direction, change, weights[-1], out=direction)
    direction *= state.setdefault("H_diag", 1)
    for (move, change, inverse), weight in zip(triples, reversed(weights), strict=True):
        weight = weight - (change * direction).sum() * inverse
        compute("muladd", move, weight, direction, out=direction)
    return direction


def _from_first_format(state: dict[str, Any], params: list[Tensor]) -> dict[str, Any]:
    """That format has [move, change, their product] triples, and a move yet to be added."""
    if "move" not in state:
        return {}
    former, history = in_assignment_order(params), state["history"]

    def reordered(vector: Tensor) -> Tensor:
        pieces = dict(zip(former, vector.split([p.numel() for p in former]), strict=True))
        return cat([pieces[param] for param in params])

    return {
        "n_iter": len(history) + 1,
        "d": reordered(state["move"]),
        "t": float("gradient" in state),
        "prev_flat_grad": reordered(state.get("gradient", state["move"])),
        "old_stps": [reordered(move) for move, _, _ in history],
        "old_dirs": [reordered(change) for _, change, _ in history],
        "ro": [1 / product for _, _, product in history],
        "H_diag": history[-1][2] / history[-1][1].square().sum() if history else 1,
    }

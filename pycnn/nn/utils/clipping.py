"""Gradient clipping. It stays on the device, so a compiled step can do it."""

from collections.abc import Iterable
from functools import reduce

from pycnn.core import Tensor, reductions
from pycnn.core.context import no_grad
from pycnn.core.creation import zeros
from pycnn.core.shaping import stack


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [grad for parameter in listed if (grad := parameter.grad) is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`. Returns the old norm."""
    gradients, p = _gradients(parameters), float(norm_type)
    if not gradients:
        return zeros(())
    if p == 2:
        squares = (reductions.reduce("sum_squares", grad).reshape(()) for grad in gradients)
        norm = reduce(Tensor.add, squares).sqrt()
    else:
        norm = stack([grad.norm(p) for grad in gradients]).norm(p)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The gradients cannot be clipped: their norm is {norm.item()}.")
    factor = (max_norm / (norm + 1e-6)).minimum(1.0)
    for grad in gradients:
        grad *= factor
    return norm


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)

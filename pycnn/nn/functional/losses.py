"""Losses. Those of 16-bit inputs are worked out in float32."""

from functools import lru_cache
from math import inf, isnan, prod
from typing import Any

from pycnn import problems
from pycnn.core import Tensor
from pycnn.core.context import context
from pycnn.core.creation import ones_like
from pycnn.core.elementwise import cast, where
from pycnn.core.mapping import result_type
from pycnn.core.precision import narrowed
from pycnn.core.primitives import activations
from pycnn.core.primitives.elementwise import Op, bce
from pycnn.core.primitives.indexing import Scatter
from pycnn.core.primitives.orders import as_maps
from pycnn.core.primitives.reductions import CrossEntropy, Total
from pycnn.core.primitives.views import repacked
from pycnn.core.storage import CACHED
from pycnn.dtypes import accumulator, int64
from pycnn.nn.functional.arguments import require_tensor
from pycnn.problems import Shape
from pycnn.problems.base import BAD_PROBABILITY, require_float

_total = lru_cache(CACHED)(Total)


@lru_cache(CACHED)
def _cross_entropy(shape: Shape, *arguments: Any) -> CrossEntropy:
    return CrossEntropy(problems.CrossEntropy(*arguments), shape)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Of logits (N, C, ...) against labels (N, ...), or against probabilities (N, C, ...)."""
    require_tensor("cross_entropy", target)
    if target.shape != input.shape or not target.is_floating_point():
        options = reduction, ignore_index, label_smoothing
        return _of_labels("cross_entropy", input, target, weight, options, logits=True)
    if ignore_index >= 0 or not 0 <= label_smoothing <= 1:
        raise ValueError(
            "cross_entropy: with probabilities there is no label to ignore, "
            f"and label_smoothing must be from 0 to 1 (it is {label_smoothing})."
        )
    dim = int(input.ndim > 1)
    shares = target * (1 - label_smoothing) + label_smoothing / input.size(dim)
    if weight is not None:
        shares = shares * weight.reshape(input.size(dim), *[1] * (input.ndim - 2))
    log_probabilities = _widened("cross_entropy", input).log_softmax(dim)
    return _reduced(-(shares * log_probabilities).sum(dim), reduction, input, target)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Of log-probabilities (N, C, ...) against labels (N, ...)."""
    options = reduction, ignore_index, 0.0
    return _of_labels("nll_loss", input, target, weight, options, logits=False)


def _of_labels(
    op: str,
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    options: tuple[str, int, float],
    logits: bool,
) -> Tensor:
    require_tensor(op, labels)
    places = x.shape[:1] + x.shape[2:] if x.ndim > 1 else ()
    if labels.shape != places or not x.shape:
        raise ValueError(
            f"{op}: an input of shape {x.shape} needs labels of shape {places}, not {labels.shape}."
        )
    if labels.is_floating_point():
        raise TypeError(f"{op}: labels must be integers, not {labels.dtype}. Use .long().")
    if x.ndim in (1, 2, 4):  # the classes are innermost in storage already
        classes = x.shape[x.ndim > 1]
    else:
        x, classes = as_maps(x, (prod(places), x.shape[1])), x.shape[1]
        labels = labels.flatten()
    if weight is not None:
        if weight.shape != (classes,) or weight.requires_grad:
            raise ValueError(
                f"{op}: the weights must be {classes} constants, one a class, not {weight.shape}."
            )
        weight = cast(weight, accumulator(x.dtype))
    rule = prod(places), classes, x.dtype, *options, weight is not None, logits
    loss = _cross_entropy(x.shape, *rule)(x, cast(labels, int64), weight)
    loss = narrowed(loss, x.dtype)
    return repacked(loss, places) if options[0] == "none" else loss


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if tensor.dtype != int64:
        raise TypeError(f"one_hot: labels must be int64, not {tensor.dtype}. Use .long().")
    classes = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    labels = tensor.reshape(tensor.numel(), 1)
    if classes < 1:
        raise ValueError(f"one_hot: the number of classes must be positive, not {classes}.")
    rows = Scatter(1, False, classes)(ones_like(labels), labels)
    return repacked(rows, (*tensor.shape, classes))


def _widened(op: str, x: Tensor) -> Tensor:
    require_float(op, x.dtype)
    return cast(x, accumulator(x.dtype))


def _paired(op: str, input: Tensor, target: Tensor) -> Tensor:
    require_tensor(op, target)
    if input.shape != target.shape:
        raise ValueError(
            f"{op}: the input is {input.shape} but the target is {target.shape}. Broadcasting "
            "would compare the wrong elements, so give both one shape."
        )
    return _widened(op, input)


def _reduced(losses: Tensor, reduction: str, *inputs: Tensor) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"The reduction is 'mean', 'sum' or 'none', not {reduction!r}.")
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.mean()
    return narrowed(losses, result_type(*inputs)) if losses.dtype != inputs[0].dtype else losses


def _of_pairs(
    name: str, op: Op, reduction: str, input: Tensor, target: Tensor, *options: float
) -> Tensor:
    x = _paired(name, input, target)
    if reduction not in ("mean", "sum") or x.dtype != target.dtype:
        return _reduced(op(x, target, *options), reduction, input, target)
    total = _total(op, x.shape, x.dtype, reduction == "mean")(x, target, *options)
    return _reduced(total, "none", input, target)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _of_pairs("mse_loss", activations.squared_error, reduction, input, target)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced((_paired("l1_loss", input, target) - target).abs(), reduction, input, target)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute error, rounded off to a square within `beta` of zero."""
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, but is {beta}.")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return _of_pairs("smooth_l1_loss", activations.smooth_l1, reduction, input, target, float(beta))


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    if delta <= 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}.")
    return smooth_l1_loss(input, target, reduction=reduction, beta=delta) * delta


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """Of log-probabilities against probabilities. Only "batchmean" gives the true divergence."""
    op = activations.kl_div_of_logs if log_target else activations.kl_div
    if reduction != "batchmean":
        return _of_pairs("kl_div", op, reduction, input, target, 1.0)
    batch = prod(input.shape[:1])
    return _of_pairs("kl_div", op, "sum", input, target, 1 / max(batch, 1))


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Of probabilities. One outside 0 to 1 raises, when a bad label would."""
    op = "binary_cross_entropy"
    if weight is None:
        losses = _of_pairs(op, activations.binary_cross_entropy, reduction, input, target)
        return _checked(losses, input)
    losses = _checked(activations.binary_cross_entropy(_paired(op, input, target), target), input)
    return _reduced(_weighted(op, losses, weight, input), reduction, input, target)


def _checked(losses: Tensor, input: Tensor) -> Tensor:
    """Only a bad probability makes a loss NaN. As a bad index, the host need not wait for it."""
    total = losses.detach().sum() if losses.shape else losses
    is_at_hand = total.device.type == "cpu" and context.recorder is context.tracer is None
    if input.numel() and (not is_at_hand or isnan(total.item())):
        index = where(total.isnan().reshape(1), BAD_PROBABILITY, 0)
        index.gather(0, index)
    return losses


def _weighted(op: str, losses: Tensor, weight: Tensor | None, input: Tensor) -> Tensor:
    if weight is not None:
        losses = losses * weight
    if losses.shape != input.shape:
        raise ValueError(f"{op}: the weights must broadcast to the input's shape {input.shape}.")
    return losses


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    op = "binary_cross_entropy_with_logits"
    x = _paired(op, input, target)
    losses = bce(x, target)
    if pos_weight is not None:
        # The loss of a positive is 0 at infinity, where `bce` would give NaN.
        losses = losses + (pos_weight - 1) * target * bce(where(x == inf, 1e30, x), 1.0)
    return _reduced(_weighted(op, losses, weight, input), reduction, input, target)

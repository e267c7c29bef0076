"""Reductions, sorting, softmax and cross-entropy."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import CrossEntropy, Reduce, Softmax, SoftmaxGrad, Sort
from pycnn.reference.indexing import checked_indices
from pycnn.reference.registry import Values, reference_for


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@reference_for(Reduce)
def reduce(problem: Reduce, x: Array) -> Values:
    match problem.op:
        case "mean":
            return {"y": x.sum(1) / problem.length}
        case "sum_squares":
            return {"y": (x * x).sum(1)}
        case op:
            return {"y": getattr(np, op)(x, axis=1)}


@reference_for(Sort)
def sort(problem: Sort, x: Array) -> Values:
    if problem.descending:
        indices = problem.length - 1 - x[:, ::-1].argsort(1, kind="stable")[:, ::-1]
    else:
        indices = x.argsort(1, kind="stable")
    return {"y": np.take_along_axis(x, indices, 1), "indices": indices}


@reference_for(Softmax)
def softmax(problem: Softmax, x: Array) -> Values:
    return {"y": _log_softmax(x) if problem.log else np.exp(_log_softmax(x))}


@reference_for(SoftmaxGrad)
def softmax_grad(problem: SoftmaxGrad, dy: Array, y: Array) -> Values:
    if problem.log:
        return {"dx": dy - np.exp(y) * dy.sum(1, keepdims=True)}
    return {"dx": y * (dy - (dy * y).sum(1, keepdims=True))}


@reference_for(CrossEntropy)
def cross_entropy(
    problem: CrossEntropy, x: Array, labels: Array, fault: Array, weights: Array | float = 1.0
) -> Values:
    ignored = labels == problem.ignored
    valid, fault = checked_indices(np.where(ignored, 0, labels), problem.classes, fault)
    counted = (valid & ~ignored)[:, None]
    hit = counted & (labels[:, None] == np.arange(problem.classes))
    target = (
        counted * weights * (hit * (1 - problem.smoothing) + problem.smoothing / problem.classes)
    )

    log_probability = _log_softmax(x) if problem.logits else x
    losses = np.where(target == 0, 0, -target * log_probability).sum(1)
    dx = -target
    if problem.logits:
        dx = dx + target.sum(1, keepdims=True) * np.exp(log_probability)
    divisor = np.sum(hit * weights) if problem.reduction == "mean" else 1.0
    loss = losses if problem.reduction == "none" else losses.sum() / divisor
    return {"loss": loss, "dx": np.where(counted, dx / divisor, 0), "fault": fault}

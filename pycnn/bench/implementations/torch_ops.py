"""Each problem as the PyTorch call that autograd would make for it.

A function here gets the operands, with images as (N, C, H, W), and does what need not be timed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from pycnn import problems
from pycnn.bench.implementations.trials import Solver
from pycnn.problems import Problem, Settings, Window

aten = torch.ops.aten

_ELEMENTWISE = {
    "add": torch.add,
    "mul": torch.mul,
    "relu": torch.relu,
    "relu6": F.relu6,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "bce": partial(F.binary_cross_entropy_with_logits, reduction="none"),
    "relu_grad": lambda dy, y: aten.threshold_backward.default(dy, y, 0),
    "relu6_grad": lambda dy, y: aten.hardtanh_backward.default(dy, y, 0, 6),
    "tanh_grad": aten.tanh_backward.default,
    "sigmoid_grad": aten.sigmoid_backward.default,
    "gelu_grad": aten.gelu_backward.default,
}


def has(problem: Problem) -> bool:
    """PyTorch fuses no statistics or unpooling, and its random numbers cannot be checked."""
    if isinstance(problem, problems.Conv):
        return not problem.epilogue.statistics
    return type(problem) in _SOLVERS and not getattr(problem, "pooled", False)


def solver(problem: Problem, **operands: Any) -> Solver:
    operands.pop("fault", None)
    return _SOLVERS[type(problem)](problem, **operands)


def _geometry(window: Window) -> list[list[int]]:
    return [[getattr(axis, name) for axis in window] for name in ("stride", "pad", "dilation")]


def _blank(shape: problems.Shape, like: Any) -> Any:
    """A tensor of a stored shape in the layout of another, for an op that reads only its shape."""
    n, h, w, c = shape
    layout = torch.channels_last if like.stride(1) == 1 else torch.contiguous_format
    return torch.empty(n, c, h, w, dtype=like.dtype, device=like.device, memory_format=layout)


def _is_dense(problem: problems.ConvPass) -> bool:
    return problem.shape == problems.ConvShape.dense(*problem.shape[:3])


def _conv(problem: problems.Conv, x: Any, w: Any, bias: Any = None) -> Solver:
    if _is_dense(problem):
        x, w = x.flatten(1), w.flatten(1)
        return lambda: {"y": F.linear(x, w)}
    options = (*_geometry(problem.shape.window), problem.shape.groups)
    if not problem.epilogue.pool:
        return lambda: {"y": F.conv2d(x, w, None, *options)}
    bias = bias.to(x.dtype)
    return lambda: {
        "y": F.max_pool2d(F.conv2d(x, w, bias, *options), 2, return_indices=True)[0].relu_()
    }


def _conv_gradient(problem: problems.ConvPass, dy: Any, x: Any = None, w: Any = None) -> Solver:
    shape, of_x = problem.shape, x is None
    if _is_dense(problem):
        dy, other = dy.flatten(1), (w if of_x else x).flatten(1)
        return (lambda: {"dx": dy @ other}) if of_x else (lambda: {"dw": dy.T @ other})
    x, w = (_blank(shape.x, dy), w) if of_x else (x, _blank(shape.w, dy))
    options = (None, *_geometry(shape.window), False, [0, 0], shape.groups, [of_x, not of_x, False])
    name, position = ("dx", 0) if of_x else ("dw", 1)
    return lambda: {name: aten.convolution_backward.default(dy, x, w, *options)[position]}


def _max_pool(problem: problems.MaxPool, x: Any) -> Solver:
    options = problem.shape.window.kernel, *_geometry(problem.shape.window)
    return lambda: {"y": aten.max_pool2d_with_indices.default(x, *options)[0]}


def _max_pool_grad(problem: problems.MaxPoolGrad, dy: Any, mask: Any) -> Solver:
    window, x = problem.shape.window, _blank(problem.shape.x, dy)
    options = window.kernel, *_geometry(window), False, mask
    return lambda: {"dx": aten.max_pool2d_with_indices_backward.default(dy, x, *options)}


def _avg_pool(problem: problems.AvgPool, x: Any) -> Solver:
    options = problem.shape.window.kernel, *_geometry(problem.shape.window)[:2]
    return lambda: {"y": F.avg_pool2d(x, *options)}


def _avg_pool_grad(problem: problems.AvgPoolGrad, dy: Any) -> Solver:
    window, x = problem.shape.window, _blank(problem.shape.x, dy)
    options = window.kernel, *_geometry(window)[:2], False, True, None
    return lambda: {"dx": aten.avg_pool2d_backward.default(dy, x, *options)}


def _scatter(problem: problems.Scatter, x: Any, indices: Any) -> Solver:
    op = torch.Tensor.scatter_add_ if problem.accumulate else torch.Tensor.scatter_
    return lambda: {"y": op(x.new_zeros(problem.n, problem.size, problem.c), 1, indices, x)}


def _take(problem: problems.Take, x: Any, indices: Any) -> Solver:
    return lambda: {"y": x.gather(1, indices)}


def _map(problem: problems.Map, y: Any = None, **inputs: Any) -> Solver:
    if problem.op != "copy":
        op, args = _ELEMENTWISE[problem.op], tuple(inputs.values())
        return lambda: {"y": op(*args)}
    x, view = inputs["x0"], problem.args[0]
    assert isinstance(view, problems.View)
    y = x.new_empty(problem.result.size) if y is None else y
    source = x.as_strided(problem.shape, view.strides)
    target = y.as_strided(problem.shape, problem.result.strides)

    def copy() -> dict[str, Any]:
        target.copy_(source)
        return {"y": y}

    return copy


def _reduce(problem: problems.Reduce, x: Any) -> Solver:
    op, x = getattr(torch, problem.op), x.squeeze(2)
    return lambda: {"y": op(x, 1)}


def _sort(problem: problems.Sort, x: Any) -> Solver:
    x, options = x.squeeze(2), {"dim": 1, "descending": problem.descending, "stable": True}
    return lambda: dict(zip(("y", "indices"), torch.sort(x, **options), strict=True))


def _softmax(problem: problems.Softmax, x: Any) -> Solver:
    op, x = torch.log_softmax if problem.log else torch.softmax, x.squeeze(2)
    return lambda: {"y": op(x, 1)}


def _softmax_grad(problem: problems.SoftmaxGrad, dy: Any, y: Any) -> Solver:
    op = aten._log_softmax_backward_data if problem.log else aten._softmax_backward_data
    dy, y = dy.squeeze(2), y.squeeze(2)
    return lambda: {"dx": op.default(dy, y, 1, y.dtype)}


def _cross_entropy(problem: problems.CrossEntropy, x: Any, labels: Any) -> Solver:
    x.requires_grad_()

    def solve() -> dict[str, Any]:
        loss = F.cross_entropy(x.float(), labels, reduction=problem.reduction)  # as autocast does
        return {"loss": loss.detach(), "dx": torch.autograd.grad(loss, x)[0]}

    return solve


def _moments(problem: problems.Moments, x: Any) -> Solver:
    def solve() -> dict[str, Any]:
        mean, var = torch.batch_norm_update_stats(x, None, None, 0.0)
        return {"mean": mean, "var": var}

    return solve


def _batch_norm(
    problem: problems.BatchNorm, x: Any, mean: Any, var: Any, gamma: Any, beta: Any
) -> Solver:
    return lambda: {"y": F.batch_norm(x, mean, var, gamma, beta, eps=problem.eps)}


def _batch_norm_grad(
    problem: problems.BatchNormGrad, dy: Any, x: Any, mean: Any, var: Any, gamma: Any
) -> Solver:
    saved = gamma, None, None, mean, (var + problem.eps).rsqrt(), True, problem.eps, [True] * 3
    names = "dx", "dgamma", "dbeta"
    return lambda: dict(zip(names, aten.native_batch_norm_backward(dy, x, *saved), strict=True))


def _response(problem: problems.LocalResponse | problems.LocalResponseGrad, x: Any) -> Solver:
    options = problem.size, problem.alpha, problem.beta, problem.k
    return lambda: {"y": F.local_response_norm(x, *options)}


def _response_grad(problem: problems.LocalResponseGrad, dy: Any, x: Any) -> Solver:
    y = _response(problem, x.requires_grad_())()["y"]
    return lambda: {"dx": torch.autograd.grad(y, x, dy, retain_graph=True)[0]}


def _update(
    problem: problems.Update, settings: Any, grad0: Any, param0: Any, steps0: Any, **moments: Any
) -> Solver:
    rate, decay, beta1, beta2, eps = Settings(*settings.tolist())
    param0.grad = grad0
    if problem.rule == "adam":
        optimiser = torch.optim.Adam(
            [param0], rate, (beta1, beta2), eps, decay, fused=True, capturable=param0.is_cuda
        )
        state = {"step": steps0.float(), "exp_avg": moments["m0"], "exp_avg_sq": moments["v0"]}
    else:
        dampening = beta2 if steps0.item() else 0.0
        optimiser = torch.optim.SGD([param0], rate, beta1, dampening, decay, fused=True)
        state = {"momentum_buffer": moments["m0"]}
    optimiser.state[param0] = state

    def step() -> dict[str, Any]:
        optimiser.step()
        return {"param0": param0, **moments}

    return step


_SOLVERS: dict[type[Problem], Callable[..., Solver]] = {
    problems.Conv: _conv,
    problems.ConvDgrad: _conv_gradient,
    problems.ConvWgrad: _conv_gradient,
    problems.MaxPool: _max_pool,
    problems.MaxPoolGrad: _max_pool_grad,
    problems.AvgPool: _avg_pool,
    problems.AvgPoolGrad: _avg_pool_grad,
    problems.Scatter: _scatter,
    problems.Take: _take,
    problems.Map: _map,
    problems.Reduce: _reduce,
    problems.Sort: _sort,
    problems.Softmax: _softmax,
    problems.SoftmaxGrad: _softmax_grad,
    problems.CrossEntropy: _cross_entropy,
    problems.Moments: _moments,
    problems.BatchNorm: _batch_norm,
    problems.BatchNormGrad: _batch_norm_grad,
    problems.LocalResponse: _response,
    problems.LocalResponseGrad: _response_grad,
    problems.Update: _update,
}

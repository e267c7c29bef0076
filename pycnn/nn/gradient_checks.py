"""A check by finite differences, in float64, of the gradient of every op on a device."""

from collections.abc import Callable
from typing import Any

import numpy as np

import pycnn.nn.functional as F
from pycnn.autograd import gradcheck, gradgradcheck
from pycnn.core import Tensor
from pycnn.core.creation import Where, tensor
from pycnn.core.elementwise import where
from pycnn.core.random import get_rng_state, set_rng_state
from pycnn.core.shaping import cat, stack

_IMAGES, _ROWS, _CHANNELS = (2, 3, 5, 4), (4, 3), (3,)


def _labels(x: Tensor, *labels: int) -> Tensor:
    return tensor(labels, device=x.device)


def _fixed(x: Tensor, *values: float) -> Tensor:
    return tensor(values, x.dtype, x.device)


def _repeatable_dropout(x: Tensor) -> Tensor:
    state = get_rng_state(x.device)
    y = F.dropout(x, 0.4)
    set_rng_state(state, x.device)
    return y


def _frozen_batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, _fixed(x, 0.5, -1, 0), _fixed(x, 4, 0.5, 1), weight, bias)


def _smoothed_cross_entropy(x: Tensor) -> Tensor:
    labels, weight = _labels(x, 2, -100, 0, 1), _fixed(x, 1, 3, 0.5)
    return F.cross_entropy(x, labels, weight, label_smoothing=0.1)


def _assigned(x: Tensor, row: Tensor) -> Tensor:
    y = x.clone()
    y[1:3] = row
    return y.mul_(x)


def _written_through(x: Tensor, line: Tensor) -> tuple[Tensor, ...]:
    y = x * x
    flat, corner = y.view(-1), y[:, :, 0, :1].expand(2, 3, 2)
    flat[17:20] *= line
    y[[0, 1], [2, 0]] = line.sum()
    F.leaky_relu(y.transpose(0, 1)[1].sub_(1), 0.2, inplace=True)
    return y, flat, corner


def _unpooled(x: Tensor) -> Tensor:
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=x.shape)


def _small_net(x: Tensor, w: Tensor, b: Tensor, dense: Tensor) -> Tensor:
    features = F.max_pool2d(F.conv2d(x, w, b, padding=1).relu(), 2).flatten(1)
    return F.cross_entropy(F.linear(features, dense), _labels(x, 2, 0))


# Each function, and the shapes of its inputs.
GRADIENT_CHECKS: dict[str, tuple[Callable[..., Any], *tuple[tuple[int, ...], ...]]] = {
    "arithmetic": (lambda a, b: (a + b) * a / (b * b + 1) - (2 - a), _ROWS, _CHANNELS),
    "powers": (lambda a, b: (a.abs() + 0.5) ** b + b.exp().sqrt() + (a * a).log(), _ROWS, _ROWS),
    "choices": (
        lambda a, b: (a.maximum(b), a.minimum(b), where(a > 0, a, b), a.clamp(-0.5, 0.5)),
        _ROWS,
        _ROWS,
    ),
    "bounds": (lambda a, b: (a.clamp(min=b), a.clamp(max=b)), _ROWS, _ROWS),
    "relu": (lambda x: (x.relu(), F.relu6(x * 5), F.leaky_relu(x)), _ROWS),
    "composed": (lambda a, b: (F.elu(a), F.silu(a), a.lerp(b, a), a.logsumexp(1)), _ROWS, _ROWS),
    "waves": (
        lambda a, b: (a.sin(), a.cos(), a.erf(), a.expm1(), a.abs().log1p(), a % b),
        _ROWS,
        _ROWS,
    ),
    "rounding": (lambda x: x * (x.floor() + x.round()), _ROWS),
    "tanh-sigmoid": (lambda x: (x.tanh(), x.sigmoid()), _ROWS),
    "smooth": (lambda x: (F.mish(x), F.softplus(x, 2), F.prelu(x, x[0]), F.normalize(x)), _ROWS),
    "hard": (lambda x: (F.hardswish(x * 3), F.hardsigmoid(x * 3), F.hardtanh(x)), _ROWS),
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, "tanh")), _ROWS),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(0)), _ROWS),
    "sum-mean": (lambda x: (x.sum((0, 1)), x.mean(), x.std(1), x.norm()), _IMAGES),
    "max-min": (lambda x: (x.max(), x.max(1).values, x.amin(0)), _ROWS),
    "rearranging": (lambda x: (x.flatten(1), x.permute(3, 0, 2, 1), x[1, :, ::2]), _IMAGES),
    "rows": (lambda x: x[[2, 0, 2]], _ROWS),
    "indexing": (lambda x: (x[[1, 1], :, [0, -1]], x.sort(1).values, x.flip(3)), _IMAGES),
    "pieces": (lambda x: (cat(x.chunk(2, 1)[::-1], 1), x[1:] * x[:-1] * x[0]), _ROWS),
    "views": (_written_through, _IMAGES, _CHANNELS),
    "joining": (lambda a, b: (cat([a, b], 1), stack([a, b]), F.pad(a, (2, -1))), _ROWS, _ROWS),
    "assignment": (_assigned, _ROWS, _CHANNELS),
    "matmul": (Tensor.matmul, _ROWS, (3, 5)),
    "matmul-batched": (Tensor.matmul, (2, 4, 3), (2, 3, 5)),
    "linear": (F.linear, _ROWS, (5, 3), (5,)),
    "conv2d": (lambda *t: F.conv2d(t[0], t[1], t[2], padding=1), _IMAGES, (4, 3, 3, 3), (4,)),
    "conv2d-strided-grouped": (
        lambda x, w: F.conv2d(x, w, None, (2, 1), "same", (1, 2), 3, "im2col"),
        _IMAGES,
        (6, 1, 3, 2),
    ),
    "conv_transpose2d": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1),
        _IMAGES,
        (3, 2, 3, 3),
        (2,),
    ),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), _IMAGES),
    "max_unpool2d": (_unpooled, _IMAGES),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), _IMAGES),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 3), _IMAGES),
    "batch_norm": (
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
        _IMAGES,
        _CHANNELS,
        _CHANNELS,
    ),
    "batch_norm-frozen": (_frozen_batch_norm, _IMAGES, _CHANNELS, _CHANNELS),
    "local_response_norm": (lambda x: F.local_response_norm(x, 2, 0.5), _IMAGES),
    "group_norm": (lambda x, weight, bias: F.group_norm(x, 2, weight, bias), (2, 4, 3), (4,), (4,)),
    "layer_norm": (lambda x, weight: F.layer_norm(x, (4,), weight), _IMAGES, (4,)),
    "interpolate": (lambda x: F.interpolate(x, (3, 7), mode="bilinear"), _IMAGES),
    "conv3d": (lambda x, w: F.conv3d(x, w, None, (2, 1, 1), 1), (1, 2, 4, 3, 3), (2, 2, 3, 2, 2)),
    "dropout": (_repeatable_dropout, _ROWS),
    "cross_entropy": (_smoothed_cross_entropy, _ROWS),
    "nll_loss": (lambda x: F.nll_loss(x, _labels(x, 2, 1, 0, 1), reduction="none"), _ROWS),
    "other-losses": (
        lambda a, b: (
            F.smooth_l1_loss(a, b),
            F.kl_div(a, b.exp()),
            F.kl_div(a, b, reduction="batchmean", log_target=True),
            F.binary_cross_entropy(a.sigmoid(), b.sigmoid()),
        ),
        _ROWS,
        _ROWS,
    ),
    "mse_loss": (F.mse_loss, _ROWS, _ROWS),
    "binary_cross_entropy": (F.binary_cross_entropy_with_logits, _ROWS, _ROWS),
    "small-net": (_small_net, _IMAGES, (4, 3, 3, 3), (4,), (3, 16)),
}


def check_gradient(name: str, device: Where = None, fast_mode: bool = True, order: int = 1) -> None:
    """Raises GradcheckError if the first or second derivative of that entry is wrong."""
    function, *shapes = GRADIENT_CHECKS[name]
    rng = np.random.default_rng(0)
    inputs = [tensor(rng.standard_normal(s), device=device, requires_grad=True) for s in shapes]
    (gradcheck if order == 1 else gradgradcheck)(function, inputs, fast_mode=fast_mode)

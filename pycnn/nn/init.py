"""Initial values for parameters. Each function changes its tensor in place and returns it.

Random values are drawn on the host, so a seed gives the same weights on every device.
"""

from math import prod, sqrt
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.core.context import no_grad
from pycnn.core.creation import assign
from pycnn.core.random import Generator, host_generator

_GAINS = {
    "linear": 1.0,
    "conv2d": 1.0,
    "conv_transpose2d": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": sqrt(2),
    "selu": 0.75,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = (*_GAINS, "leaky_relu")
        raise ValueError(f"The nonlinearity is one of {known}, not {nonlinearity!r}.")
    return _GAINS[nonlinearity]


_assign = no_grad()(assign)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"eye_: needs a matrix, not shape {tensor.shape}.")
    return _assign(tensor, np.eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Filters that pass as many channels as they can through unchanged."""
    if tensor.ndim not in (3, 4, 5) or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: {tensor.shape} is not (K, C, ...) in {groups} groups.")
    k, c, *kernel = tensor.shape
    values = np.zeros(tensor.shape, np.float32)
    centre: Any = (..., *(size // 2 for size in kernel))
    values[centre] = np.tile(np.eye(k // groups, c), (groups, 1))
    return _assign(tensor, values)


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    if a > b:
        raise ValueError(f"uniform_: the lower bound {a} is above the upper one, {b}.")
    return _assign(tensor, host_generator(generator).random(tensor.shape, np.float32) * (b - a) + a)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    if std < 0:
        raise ValueError(f"normal_: std cannot be negative, as {std} is.")
    noise = host_generator(generator).standard_normal(tensor.shape, np.float32)
    return _assign(tensor, noise * std + mean)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal values within [a, b]; the bounds are absolute, not multiples of `std`."""
    from statistics import NormalDist

    normal = NormalDist(mean, std)
    low, high = normal.cdf(a), normal.cdf(b)
    if not low < high:
        raise ValueError(f"trunc_normal_: {normal} has no values from {a} to {b}.")
    source = host_generator(generator)
    values = source.normal(mean, std, tensor.numel())
    outside = (values < a) | (values > b)
    # Inverting the distribution is exact for any bounds but slow, so it only redraws the strays.
    levels = source.uniform(low, high, outside.sum()).clip(1e-300, 1 - 1e-16)
    values[outside] = np.clip([normal.inv_cdf(level) for level in levels.tolist()], a, b)
    return _assign(tensor, values.reshape(tensor.shape))


def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    rows, columns = tensor.shape[0], _calculate_correct_fan(tensor, "fan_in")
    noise = host_generator(generator).standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(noise)
    q *= gain * np.sign(np.diag(r))  # the signs make q uniform among orthogonal matrices
    return _assign(tensor, (q if rows >= columns else q.T).reshape(tensor.shape))


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"This initialiser needs two or more dimensions, not {tensor.shape}.")
    outputs, inputs, *kernel = tensor.shape
    return inputs * prod(kernel), outputs * prod(kernel)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"The mode is 'fan_in' or 'fan_out', not {mode!r}.")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / sqrt(_calculate_correct_fan(tensor, mode))


def _uniform_with(tensor: Tensor, deviation: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -sqrt(3) * deviation, sqrt(3) * deviation, generator)


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return _uniform_with(tensor, _xavier_deviation(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0, _xavier_deviation(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return _uniform_with(tensor, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)

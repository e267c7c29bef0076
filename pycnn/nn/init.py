"""Initial values for parameters. Each function changes its tensor in place and returns it."""

from math import prod, sqrt

import numpy as np

from pycnn.core import Tensor
from pycnn.core.context import no_grad
from pycnn.core.creation import assign
from pycnn.core.random import host_generator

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
    if tensor.ndim != 4 or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: {tensor.shape} is not (K, C, R, S) in {groups} groups.")
    k, c, r, s = tensor.shape
    values = np.zeros(tensor.shape, np.float32)
    values[:, :, r // 2, s // 2] = np.tile(np.eye(k // groups, c), (groups, 1))
    return _assign(tensor, values)


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return tensor.uniform_(a, b)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return tensor.normal_(mean, std)


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Normal values within [a, b]; the bounds are absolute, not multiples of `std`."""
    from statistics import NormalDist

    normal = NormalDist(mean, std)
    low, high = normal.cdf(a), normal.cdf(b)
    if not low < high:
        raise ValueError(f"trunc_normal_: {normal} has no values from {a} to {b}.")
    generator = host_generator()
    values = generator.normal(mean, std, tensor.numel())
    outside = (values < a) | (values > b)
    # Inverting the distribution is exact for any bounds but slow, so it only redraws the strays.
    levels = generator.uniform(low, high, outside.sum()).clip(1e-300, 1 - 1e-16)
    values[outside] = np.clip([normal.inv_cdf(level) for level in levels.tolist()], a, b)
    return _assign(tensor, values.reshape(tensor.shape))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    rows, columns = tensor.shape[0], _fans(tensor)["fan_in"]
    noise = host_generator().standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(noise)
    q *= gain * np.sign(np.diag(r))  # the signs make q uniform among orthogonal matrices
    return _assign(tensor, (q if rows >= columns else q.T).reshape(tensor.shape))


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(f"This initialiser needs two or more dimensions, not {tensor.shape}.")
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": inputs * prod(kernel), "fan_out": outputs * prod(kernel)}


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise ValueError(f"The mode is 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, a) / sqrt(fans[mode])


def _uniform_with(tensor: Tensor, deviation: float) -> Tensor:
    return uniform_(tensor, -sqrt(3) * deviation, sqrt(3) * deviation)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return _uniform_with(tensor, _xavier_deviation(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0, _xavier_deviation(tensor, gain))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return _uniform_with(tensor, _kaiming_deviation(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, 0, _kaiming_deviation(tensor, a, mode, nonlinearity))

"""The activation layers."""

from typing import Any

from pycnn.core import Parameter, Tensor
from pycnn.core.creation import Where, empty
from pycnn.nn import functional as F
from pycnn.nn.init import constant_
from pycnn.nn.members import Shortcut
from pycnn.nn.module import Module
from pycnn.nn.stateless import Stateless, layer


@layer
class _Activation(Stateless):
    """A subclass looks its `_function` up at each call, so that a patch of it takes effect."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, self.inplace)


class ReLU(_Activation):
    _function = property(lambda _: F.relu)


class ReLU6(_Activation):
    _function = property(lambda _: F.relu6)


class SiLU(_Activation):
    _function = property(lambda _: F.silu)


class Mish(_Activation):
    _function = property(lambda _: F.mish)


class Hardswish(_Activation):
    _function = property(lambda _: F.hardswish)


class Hardsigmoid(_Activation):
    _function = property(lambda _: F.hardsigmoid)


@layer
class LeakyReLU(Stateless):
    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    weight: Any = Shortcut("_parameters")

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Where = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(empty(num_parameters, dtype=dtype, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


@layer
class Hardtanh(Stateless):
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


@layer
class Softplus(Stateless):
    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


@layer
class ELU(Stateless):
    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


@layer
class GELU(Stateless):
    approximate: str = "none"

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


class Tanh(Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.tanh()


class Sigmoid(Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.sigmoid()


@layer
class Softmax(Stateless):
    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


@layer
class LogSoftmax(Stateless):
    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)

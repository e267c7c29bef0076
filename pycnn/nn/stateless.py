"""The layers that only hold the arguments of a function."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

from pycnn.core import Tensor
from pycnn.core.layout import checked_dim
from pycnn.nn import functional as F
from pycnn.nn.functional.arguments import Size, pair
from pycnn.nn.module import Module

M = TypeVar("M", bound="Stateless")


class Stateless(Module):
    def __post_init__(self) -> None:
        super().__init__()

    def extra_repr(self) -> str:
        names = getattr(self, "__dataclass_fields__", ())
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


@dataclass_transform(eq_default=False)
def layer(cls: type[M]) -> type[M]:
    """Makes a layer's annotated fields its arguments."""
    return dataclass(eq=False, repr=False)(cls)


class Identity(Module):
    def __init__(self, *ignored: Any, **also_ignored: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


@layer
class Flatten(Stateless):
    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


@layer
class Unflatten(Stateless):
    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: Tensor) -> Tensor:
        at, shape = checked_dim("Unflatten", self.dim, input.ndim), input.shape
        return input.reshape(*shape[:at], *self.unflattened_size, *shape[at + 1 :])


@layer
class ZeroPad2d(Stateless):
    padding: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.padding = (
            (*self.padding,) if isinstance(self.padding, Iterable) else (self.padding,) * 4
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding)


@layer
class ReLU(Stateless):
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


@layer
class ReLU6(Stateless):
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu6(input, self.inplace)


@layer
class LeakyReLU(Stateless):
    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


@layer
class SiLU(Stateless):
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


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


@layer
class Dropout(Stateless):
    p: float = 0.5
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


@layer
class Dropout2d(Stateless):
    p: float = 0.5
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


@layer
class LocalResponseNorm(Stateless):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


@layer
class _Pool(Stateless):
    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stride = self.kernel_size if self.stride is None else self.stride

    @property
    def _window(self) -> tuple[Size, Size | None, Size]:
        return self.kernel_size, self.stride, self.padding


@layer
class MaxPool2d(_Pool):
    dilation: Size = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Any:
        return F.max_pool2d(
            input, *self._window, self.dilation, self.ceil_mode, self.return_indices
        )


@layer
class AvgPool2d(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        counting = self.count_include_pad, self.divisor_override
        return F.avg_pool2d(input, *self._window, self.ceil_mode, *counting)


@layer
class SumPool2d(_Pool):
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.sum_pool2d(input, *self._window, self.ceil_mode)


class MaxUnpool2d(_Pool):
    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("kernel_size", "stride", "padding"):
            setattr(self, name, pair(name, getattr(self, name)))

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Tensor:
        return F.max_unpool2d(input, indices, *self._window, output_size)


@layer
class AdaptiveAvgPool2d(Stateless):
    output_size: Any

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)


@layer
class AdaptiveMaxPool2d(Stateless):
    output_size: Any
    return_indices: bool = False

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)

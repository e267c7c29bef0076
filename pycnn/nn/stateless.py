"""The layers that only hold the arguments of a function."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar, dataclass_transform

from pycnn.core import Tensor
from pycnn.core.layout import checked_dim
from pycnn.nn import functional as F
from pycnn.nn.functional.arguments import Size
from pycnn.nn.module import Module

M = TypeVar("M", bound="Stateless")


class Stateless(Module):
    def __post_init__(self) -> None:
        super().__init__()

    def extra_repr(self) -> str:
        names: list[str] = [field.name for field in fields(self)] if is_dataclass(self) else []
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
class Upsample(Stateless):
    size: Any = None
    scale_factor: Any = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *options)


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


@layer
class PixelShuffle(Stateless):
    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


@layer
class PixelUnshuffle(Stateless):
    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


@layer
class Unfold(Stateless):
    kernel_size: Size
    dilation: Size = 1
    padding: Size = 0
    stride: Size = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@layer
class Fold(Stateless):
    output_size: Size
    kernel_size: Size
    dilation: Size = 1
    padding: Size = 0
    stride: Size = 1

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return F.fold(input, self.output_size, *window)


@layer
class _Dropout(Stateless):
    p: float = 0.5
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, self.p, self.training, self.inplace)


class Dropout(_Dropout):
    _function = staticmethod(F.dropout)


class Dropout1d(_Dropout):
    _function = staticmethod(F.dropout1d)


class Dropout2d(_Dropout):
    _function = staticmethod(F.dropout2d)


class Dropout3d(_Dropout):
    _function = staticmethod(F.dropout3d)


@layer
class LocalResponseNorm(Stateless):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

"""The pooling layers."""

from typing import Any

from pycnn.core import Tensor
from pycnn.nn import functional as F
from pycnn.nn.functional.arguments import Size, pair
from pycnn.nn.stateless import Stateless, layer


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
class _MaxPool(_Pool):
    dilation: Size = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Any:
        return self._function(
            input, *self._window, self.dilation, self.ceil_mode, self.return_indices
        )


class MaxPool1d(_MaxPool):
    _function = property(lambda _: F.max_pool1d)


class MaxPool2d(_MaxPool):
    _function = property(lambda _: F.max_pool2d)


class MaxPool3d(_MaxPool):
    _function = property(lambda _: F.max_pool3d)


@layer
class AvgPool1d(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, input: Tensor) -> Tensor:
        return F.avg_pool1d(input, *self._window, self.ceil_mode, self.count_include_pad)


@layer
class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        counting = self.count_include_pad, self.divisor_override
        return self._function(input, *self._window, self.ceil_mode, *counting)


class AvgPool2d(_AvgPool):
    _function = property(lambda _: F.avg_pool2d)


class AvgPool3d(_AvgPool):
    _function = property(lambda _: F.avg_pool3d)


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
class _AdaptiveAvgPool(Stateless):
    output_size: Any

    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _function = property(lambda _: F.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _function = property(lambda _: F.adaptive_avg_pool2d)


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _function = property(lambda _: F.adaptive_avg_pool3d)


@layer
class _AdaptiveMaxPool(Stateless):
    output_size: Any
    return_indices: bool = False

    def forward(self, input: Tensor) -> Any:
        return self._function(input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _function = property(lambda _: F.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _function = property(lambda _: F.adaptive_max_pool2d)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _function = property(lambda _: F.adaptive_max_pool3d)

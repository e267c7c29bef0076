"""The layers that have parameters."""

from math import prod, sqrt
from typing import Any

from pycnn.core import Parameter, Tensor
from pycnn.core.creation import Where, empty, ones, zeros
from pycnn.dtypes import int64
from pycnn.nn import functional as F
from pycnn.nn import init
from pycnn.nn.functional.arguments import Size, pair
from pycnn.nn.functional.convolution import as_padding
from pycnn.nn.module import Module
from pycnn.problems import Shape


class _Affine(Module):
    def __init__(self, shape: Shape, outputs: int, bias: bool, device: Where, dtype: Any) -> None:
        super().__init__()
        if min(shape) < 1:
            raise ValueError(f"{type(self).__name__}: every size must be positive, not {shape}.")
        self.weight = Parameter(empty(shape, dtype=dtype, device=device))
        self.bias = Parameter(empty(outputs, dtype=dtype, device=device)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / sqrt(prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", bias=False" if self.bias is None else "")


class Linear(_Affine):
    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Where = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((out_features, in_features), out_features, bias, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class _Convolution(_Affine):
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "groups")

    def _arrange(
        self, inputs: int, outputs: int, groups: int, mode: str, algorithm: str, **sizes: Size
    ) -> None:
        layer = type(self).__name__
        if mode != "zeros":
            raise ValueError(f"{layer}: only padding_mode='zeros' is supported, not {mode!r}.")
        if groups < 1 or inputs % groups or outputs % groups:
            raise ValueError(f"{layer}: {inputs} and {outputs} channels are not {groups} groups.")
        self.in_channels, self.out_channels, self.groups = inputs, outputs, groups
        self.algorithm = algorithm
        for name, size in sizes.items():
            setattr(self, name, pair(name, size))


class Conv2d(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Where = None,
        dtype: Any = None,
        algorithm: str = "auto",
    ) -> None:
        sizes = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        self._arrange(in_channels, out_channels, groups, padding_mode, algorithm, **sizes)
        self.padding = as_padding(padding)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        super().__init__(shape, out_channels, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return F.conv2d(input, self.weight, self.bias, *geometry, self.algorithm)


class ConvTranspose2d(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Where = None,
        dtype: Any = None,
        algorithm: str = "auto",
    ) -> None:
        sizes = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        sizes |= {"padding": padding, "output_padding": output_padding}
        self._arrange(in_channels, out_channels, groups, padding_mode, algorithm, **sizes)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        super().__init__(shape, out_channels, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(input, self.weight, self.bias, *geometry, self.algorithm)


class _BatchNorm(Module):
    _shown = ("num_features", "eps", "momentum", "affine")
    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Where = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        one, zero = (make(num_features, dtype=dtype, device=device) for make in (ones, zeros))
        self.weight = Parameter(one.clone()) if affine else None
        self.bias = Parameter(zero.clone()) if affine else None
        count = zeros((), dtype=int64, device=device)
        buffers = {"running_mean": zero, "running_var": one, "num_batches_tracked": count}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for name, buffer in self.named_buffers():
            buffer.fill_(int(name == "running_var"))

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for name, parameter in self.named_parameters():
            init.constant_(parameter, int(name == "weight"))

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{type(self).__name__}: {input.shape} must have {ranks} dimensions.")
        tracking = self.training and self.track_running_stats
        mean, var = self.running_mean, self.running_var
        if self.training and not tracking:
            mean = var = None
        momentum = self.momentum or 0.0
        if tracking and self.momentum is None:  # the plain average of all batches so far
            momentum = 1 / (int(self.num_batches_tracked) + 1)
        from_batch = self.training or mean is None
        y = F.batch_norm(input, mean, var, self.weight, self.bias, from_batch, momentum, self.eps)
        if tracking:
            self.num_batches_tracked.add_(1)
        return y


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)

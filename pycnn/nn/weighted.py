"""The layers that have parameters."""

from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

from pycnn.core import Parameter, Tensor
from pycnn.core.creation import Where, empty, ones, zeros
from pycnn.dtypes import int64
from pycnn.nn import functional as F
from pycnn.nn import init
from pycnn.nn.functional.arguments import Size, pair
from pycnn.nn.functional.convolution import as_padding
from pycnn.nn.members import Shortcut
from pycnn.nn.module import Module
from pycnn.problems import Shape


class _Affine(Module):
    weight: Any = Shortcut("_parameters")
    bias: Any = Shortcut("_parameters")

    def _create_parameters(
        self, shape: Shape, outputs: int, bias: bool, device: Where, dtype: Any
    ) -> None:
        """The last act of a constructor, as a subclass's `reset_parameters` may read the rest."""
        if min(shape) < 1:
            raise ValueError(f"{type(self).__name__}: every size must be positive, not {shape}.")
        self.weight = Parameter(empty(shape, dtype=dtype, device=device))
        self.register_parameter("bias", None)
        if bias:
            self.bias = Parameter(empty(outputs, dtype=dtype, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / sqrt(prod(self.weight.shape[1:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)


class Linear(_Affine):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Where = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._create_parameters((out_features, in_features), out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class _ConvNd(_Affine):
    def __init__(
        self, inputs: int, outputs: int, groups: int, mode: str, algorithm: str, **sizes: Size
    ) -> None:
        super().__init__()
        if groups < 1 or inputs % groups or outputs % groups:
            layer = type(self).__name__
            raise ValueError(f"{layer}: {inputs} and {outputs} channels are not {groups} groups.")
        self.in_channels, self.out_channels, self.groups = inputs, outputs, groups
        self.padding_mode, self.algorithm = mode, algorithm
        self._require_zero_padding()
        for name, size in sizes.items():
            setattr(self, name, pair(name, size))

    def _require_zero_padding(self) -> None:
        if (mode := self.padding_mode) != "zeros":
            layer = type(self).__name__
            raise ValueError(f"{layer}: only padding_mode='zeros' is supported, not {mode!r}.")

    def extra_repr(self) -> str:
        usual = {"kernel_size": None, "stride": None, "padding": (0, 0), "dilation": (1, 1)}
        shown = [
            f"{name}={getattr(self, name)}"
            for name, value in (usual | {"output_padding": (0, 0), "groups": 1}).items()
            if getattr(self, name) != value
        ]
        shown += ["bias=False"] * (self.bias is None)
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class Conv2d(_ConvNd):
    transposed, output_padding = False, (0, 0)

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
        super().__init__(in_channels, out_channels, groups, padding_mode, algorithm, **sizes)
        self.padding = padding if padding == "valid" else as_padding(padding)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._create_parameters(shape, out_channels, bias, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._require_zero_padding()
        geometry = self.stride, self.padding, self.dilation, self.groups
        return F.conv2d(input, weight, bias, *geometry, self.algorithm)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class ConvTranspose2d(_ConvNd):
    transposed = True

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
        super().__init__(in_channels, out_channels, groups, padding_mode, algorithm, **sizes)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._create_parameters(shape, out_channels, bias, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        self._require_zero_padding()
        extra = self.output_padding
        if output_size is not None:
            extra = [self._padding_to(output_size[at], input.shape[at], at) for at in (-2, -1)]
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return F.conv_transpose2d(input, self.weight, self.bias, *geometry, self.algorithm)

    def _padding_to(self, wanted: int, size: int, axis: int) -> int:
        """The output padding that gives an axis the wanted size."""
        span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
        least = (size - 1) * self.stride[axis] - 2 * self.padding[axis] + span
        if not least <= wanted < (limit := least + self.stride[axis]):
            raise ValueError(f"ConvTranspose2d: {size} gives {least} to {limit - 1}, not {wanted}.")
        return wanted - least


class _BatchNorm(Module):
    _version = 2
    _ranks: tuple[int, ...]
    weight, bias = (Shortcut("_parameters") for _ in range(2))
    running_mean, running_var, num_batches_tracked = (Shortcut("_buffers") for _ in range(3))

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Where = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        one, zero = (make(num_features, dtype=dtype, device=device) for make in (ones, zeros))
        self.register_parameter("weight", Parameter(one.clone()) if affine else None)
        self.register_parameter("bias", Parameter(zero.clone()) if affine and bias else None)
        count = zeros((), dtype=int64, device=device)
        buffers = {"running_mean": zero, "running_var": one, "num_batches_tracked": count}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.affine:
            init.ones_(self.weight)
            if self.bias is not None:
                init.zeros_(self.bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{type(self).__name__}: {input.shape} must have {ranks} dimensions.")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var = self.running_mean, self.running_var
        if self.training and not self.track_running_stats:
            mean = var = None
        count = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum = self.momentum or 0.0
        if count is not None and self.momentum is None:  # the plain average of all batches so far
            momentum = 1 / (int(count) + 1)
        from_batch = self.training or (mean is None and var is None)
        y = F.batch_norm(input, mean, var, self.weight, self.bias, from_batch, momentum, self.eps)
        if count is not None:
            count.add_(1)
        return y

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **options: Any,
    ) -> None:
        # Published weights often leave out the count, which only `momentum=None` reads.
        if local_metadata.get("version", 1) < 2 and self.track_running_stats:
            state_dict.setdefault(prefix + "num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **options)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)

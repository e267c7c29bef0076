"""The layers that multiply by weights or look them up."""

from collections.abc import Sequence
from math import prod, sqrt
from typing import Any, Self

from pycnn.core import Parameter, Tensor
from pycnn.core.creation import Where, empty
from pycnn.core.layout import of_filters
from pycnn.nn import functional as F
from pycnn.nn import init
from pycnn.nn.functional.arguments import Size, sizes
from pycnn.nn.functional.convolution import as_padding
from pycnn.nn.functional.embedding import checked_padding
from pycnn.nn.functional.padding import EDGES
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
        weight = empty(shape, dtype=dtype, device=device)
        self.weight = Parameter(
            Tensor(weight.root, weight.shape, weight.dtype, of_filters(weight.shape))
        )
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
    transposed: bool
    _count: int  # of the dimensions after the channels
    _function: Any

    def __init__(
        self, inputs: int, outputs: int, groups: int, mode: str, algorithm: str, **given: Size
    ) -> None:
        super().__init__()
        if groups < 1 or inputs % groups or outputs % groups:
            layer = type(self).__name__
            raise ValueError(f"{layer}: {inputs} and {outputs} channels are not {groups} groups.")
        self.in_channels, self.out_channels, self.groups = inputs, outputs, groups
        self.padding_mode, self.algorithm = mode, algorithm
        self._check_padding_mode()
        for name, size in given.items():
            setattr(self, name, sizes(name, size, self._count))

    def _check_padding_mode(self) -> None:
        modes = ("zeros",) if self.transposed else ("zeros", *EDGES)
        if (mode := self.padding_mode) not in modes:
            raise ValueError(
                f"{type(self).__name__}: padding_mode is one of {modes}, not {mode!r}."
            )

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._count, (1,) * self._count
        usual = {"kernel_size": None, "stride": None, "padding": zeros, "dilation": ones}
        shown = [
            f"{name}={getattr(self, name)}"
            for name, value in (usual | {"output_padding": zeros, "groups": 1}).items()
            if getattr(self, name) != value
        ]
        shown += ["bias=False"] * (self.bias is None)
        shown += [f"padding_mode={self.padding_mode}"] * (self.padding_mode != "zeros")
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class _Conv(_ConvNd):
    transposed = False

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
        given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        super().__init__(in_channels, out_channels, groups, padding_mode, algorithm, **given)
        self.padding = padding if padding == "valid" else as_padding(padding, self._count)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._create_parameters(shape, out_channels, bias, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            self._check_padding_mode()
            input, padding = F.pad(input, self._ends(input, weight), self.padding_mode), 0
        geometry = self.stride, padding, self.dilation, self.groups
        return self._function(input, weight, bias, *geometry, self.algorithm)

    def _ends(self, x: Tensor, weight: Tensor) -> list[int]:
        """The padding, as `F.pad` takes it."""
        ends: list[int] = []
        for at in range(-1, -self._count - 1, -1):
            if self.padding == "same":
                size, stride = x.shape[at], self.stride[at]
                span = (weight.shape[at] - 1) * self.dilation[at] + 1
                missing = max(0, (size - 1) // stride * stride + span - size)
                ends += missing // 2, missing - missing // 2
            else:
                ends += [as_padding(self.padding, self._count)[at]] * 2
        return ends

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Conv):
    _count, _function, output_padding = 1, property(lambda _: F.conv1d), (0,)


class Conv2d(_Conv):
    _count, _function, output_padding = 2, property(lambda _: F.conv2d), (0, 0)


class Conv3d(_Conv):
    _count, _function, output_padding = 3, property(lambda _: F.conv3d), (0, 0, 0)


class _ConvTranspose(_ConvNd):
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
        given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        given |= {"padding": padding, "output_padding": output_padding}
        super().__init__(in_channels, out_channels, groups, padding_mode, algorithm, **given)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._create_parameters(shape, out_channels, bias, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        self._check_padding_mode()
        extra = self.output_padding
        if output_size is not None:
            axes = range(-self._count, 0)
            extra = [self._padding_to(output_size[at], input.shape[at], at) for at in axes]
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return self._function(input, self.weight, self.bias, *geometry, self.algorithm)

    def _padding_to(self, wanted: int, size: int, axis: int) -> int:
        """The output padding that gives an axis the wanted size."""
        span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
        least = (size - 1) * self.stride[axis] - 2 * self.padding[axis] + span
        if not least <= wanted < (limit := least + self.stride[axis]):
            layer = type(self).__name__
            raise ValueError(f"{layer}: {size} gives {least} to {limit - 1}, not {wanted}.")
        return wanted - least


class ConvTranspose1d(_ConvTranspose):
    _count, _function = 1, property(lambda _: F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose):
    _count, _function = 2, property(lambda _: F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    _count, _function = 3, property(lambda _: F.conv_transpose3d)


class Embedding(Module):
    weight: Any = Shortcut("_parameters")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        _weight: Tensor | None = None,
        device: Where = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shape = self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx and checked_padding(padding_idx, num_embeddings)
        self.weight = Parameter(
            empty(shape, dtype=dtype, device=device) if _weight is None else _weight
        )
        if _weight is None:
            self.reset_parameters()
        elif _weight.shape != shape:
            raise ValueError(f"Embedding: the weight must be {shape}, not {_weight.shape}.")

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        layer = cls(len(embeddings), embeddings.size(-1), padding_idx, _weight=embeddings)
        return layer.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

"""The layers that normalise, and then scale and shift."""

from collections.abc import Sequence
from typing import Any

from pycnn.core import Parameter, Tensor
from pycnn.core.creation import Where, ones, zeros
from pycnn.core.layout import as_shape
from pycnn.dtypes import int64
from pycnn.nn import functional as F
from pycnn.nn import init
from pycnn.nn.members import Shortcut
from pycnn.nn.module import Module


class _Norm(Module):
    weight: Any = Shortcut("_parameters")
    bias: Any = Shortcut("_parameters")

    def __init__(self, shape: Any, affine: bool, bias: bool, **options: Any) -> None:
        super().__init__()
        self.register_parameter("weight", Parameter(ones(shape, **options)) if affine else None)
        self.register_parameter(
            "bias", Parameter(zeros(shape, **options)) if affine and bias else None
        )

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Where = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels are not {num_groups} groups.")
        super().__init__(num_channels, affine, bias, dtype=dtype, device=device)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, {options}"


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Where = None,
        dtype: Any = None,
    ) -> None:
        shape = as_shape((normalized_shape,))
        super().__init__(shape, elementwise_affine, bias, dtype=dtype, device=device)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = f"elementwise_affine={self.elementwise_affine}, bias={self.bias is not None}"
        return f"{self.normalized_shape}, eps={self.eps}, {options}"


class _Tracking(_Norm):
    """A norm that can keep running statistics."""

    _version = 2
    _ranks: tuple[int, ...]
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
        super().__init__(num_features, affine, bias, dtype=dtype, device=device)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        one, zero = (make(num_features, dtype=dtype, device=device) for make in (ones, zeros))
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
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{type(self).__name__}: {input.shape} must have {ranks} dimensions.")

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


class _BatchNorm(_Tracking):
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


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, *args, **options)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        x = input.unsqueeze(0) if input.ndim == self._ranks[0] else input
        state = self.running_mean, self.running_var, self.weight, self.bias
        own = self.training or not self.track_running_stats
        y = F.instance_norm(x, *state, own, self.momentum or 0.0, self.eps)
        return y if x is input else y.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)

"""The padding layers."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pycnn.core import Tensor
from pycnn.nn import functional as F
from pycnn.nn.stateless import Stateless, layer


@layer
class _Pad(Stateless):
    _count: ClassVar[int]  # of the dimensions that one number pads
    _mode: ClassVar[str] = "constant"
    padding: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        several = isinstance(self.padding, Iterable)
        self.padding = tuple(self.padding) if several else (self.padding,) * 2 * self._count

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)


@layer
class _ConstantPad(_Pad):
    value: float

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, value=self.value)


class ZeroPad1d(_Pad):
    _count = 1


class ZeroPad2d(_Pad):
    _count = 2


class ZeroPad3d(_Pad):
    _count = 3


class ConstantPad1d(_ConstantPad):
    _count = 1


class ConstantPad2d(_ConstantPad):
    _count = 2


class ConstantPad3d(_ConstantPad):
    _count = 3


class ReflectionPad1d(_Pad):
    _count, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _count, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    _count, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    _count, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _count, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    _count, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    _count, _mode = 1, "circular"


class CircularPad2d(_Pad):
    _count, _mode = 2, "circular"


class CircularPad3d(_Pad):
    _count, _mode = 3, "circular"

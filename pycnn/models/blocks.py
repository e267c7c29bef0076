"""What the nets with skip connections are made of. Layers have timm's names, for its weights."""

from collections import OrderedDict
from functools import cache
from types import SimpleNamespace
from typing import Any


def conv(
    nn: Any, channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> Any:
    layer = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return layer


def unit(
    nn: Any, name: str, number: int, layer: Any, activation: Any = None
) -> OrderedDict[str, Any]:
    """A convolution, its batch norm and perhaps an activation."""
    layers = OrderedDict({name: layer, f"bn{number}": nn.BatchNorm2d(layer.out_channels)})
    if activation:
        layers[f"act{number}"] = activation()
    return layers


def pooling(nn: Any) -> dict[str, Any]:
    return {"global_pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}


@cache
def modules(nn: Any) -> SimpleNamespace:
    """Classes that derive from the Module of whichever `nn` builds the net."""

    class Branch(nn.Module):
        def __init__(self, branch: dict[str, Any]) -> None:
            super().__init__()
            self.branch = tuple(branch)
            for name, layer in branch.items():
                setattr(self, name, layer)

        def through(self, x: Any) -> Any:
            for name in self.branch:
                x = getattr(self, name)(x)
            return x

    class Residual(Branch):
        """activation(branch(x) + downsample(x)), where a missing part changes nothing."""

        def __init__(self, branch: dict[str, Any], downsample: Any, activation: Any) -> None:
            super().__init__(branch)
            self.downsample, self.activation = downsample, activation

        def forward(self, x: Any) -> Any:
            y = self.through(x) + (x if self.downsample is None else self.downsample(x))
            return y if self.activation is None else self.activation(y)

    class ScaledResidual(Branch):
        """x + gamma * branch(x), with a `gamma` for each channel."""

        def __init__(self, branch: dict[str, Any], gamma: Any) -> None:
            super().__init__(branch)
            self.gamma = nn.Parameter(gamma)

        def forward(self, x: Any) -> Any:
            return x + self.through(x) * self.gamma.view(-1, 1, 1)

    class Gate(Branch):
        def forward(self, x: Any) -> Any:
            return x * self.through(x)

    class Permute(nn.Module):
        def __init__(self, *dims: int) -> None:
            super().__init__()
            self.dims = dims

        def forward(self, x: Any) -> Any:
            return x.permute(self.dims)

    class LayerNorm2d(nn.LayerNorm):
        """Over the channels of each pixel."""

        def forward(self, x: Any) -> Any:
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    classes = Residual, ScaledResidual, Gate, Permute, LayerNorm2d
    return SimpleNamespace(**{each.__name__: each for each in classes})

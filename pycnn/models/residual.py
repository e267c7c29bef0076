"""The nets with skip connections, under timm's names so that its published weights load."""

from collections import OrderedDict
from functools import cache
from typing import Any

from pycnn.problems import Shape

# Each stage of MobileNetV2: expansion, output channels, blocks, and the first block's stride.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet18(nn: Any, shape: Shape, classes: int) -> Any:
    layers = _unit(nn, "conv1", 1, _conv(nn, shape[0], 64, 7, 2), nn.ReLU)
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    channels = 64
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        first = _basic_block(nn, channels, filters, stride=1 if stage == 1 else 2)
        layers[f"layer{stage}"] = nn.Sequential(first, _basic_block(nn, filters, filters, 1))
        channels = filters
    return nn.Sequential(layers | _pooling(nn) | {"fc": nn.Linear(channels, classes)})


def mobilenetv2(nn: Any, shape: Shape, classes: int) -> Any:
    layers = _unit(nn, "conv_stem", 1, _conv(nn, shape[0], 32, 3, 2), nn.ReLU6)
    channels, stages = 32, []
    for expansion, filters, depth, stride in _MOBILENET_STAGES:
        first = _inverted_block(nn, channels, filters, stride, expansion)
        rest = (_inverted_block(nn, filters, filters, 1, expansion) for _ in range(depth - 1))
        stages.append(nn.Sequential(first, *rest))
        channels = filters
    layers["blocks"] = nn.Sequential(*stages)
    layers |= _unit(nn, "conv_head", 2, _conv(nn, channels, 1280, 1), nn.ReLU6)
    return nn.Sequential(layers | _pooling(nn) | {"classifier": nn.Linear(1280, classes)})


def _basic_block(nn: Any, channels: int, filters: int, stride: int) -> Any:
    branch = _unit(nn, "conv1", 1, _conv(nn, channels, filters, 3, stride), nn.ReLU)
    branch |= _unit(nn, "conv2", 2, _conv(nn, filters, filters, 3))
    downsample = None
    if stride > 1:
        downsample = nn.Sequential(_conv(nn, channels, filters, 1, stride), nn.BatchNorm2d(filters))
    return _residual(nn)(branch, downsample, nn.ReLU())


def _inverted_block(nn: Any, channels: int, filters: int, stride: int, expansion: int) -> Any:
    wide = channels * expansion
    depthwise = _conv(nn, wide, wide, 3, stride, groups=wide)
    narrow = _conv(nn, wide, filters, 1)
    if expansion == 1:
        branch = _unit(nn, "conv_dw", 1, depthwise, nn.ReLU6) | _unit(nn, "conv_pw", 2, narrow)
    else:
        branch = _unit(nn, "conv_pw", 1, _conv(nn, channels, wide, 1), nn.ReLU6)
        branch |= _unit(nn, "conv_dw", 2, depthwise, nn.ReLU6) | _unit(nn, "conv_pwl", 3, narrow)
    keeps_shape = stride == 1 and channels == filters
    return _residual(nn)(branch, None, None) if keeps_shape else nn.Sequential(branch)


def _conv(
    nn: Any, channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> Any:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
    return conv


def _unit(
    nn: Any, name: str, number: int, conv: Any, activation: Any = None
) -> OrderedDict[str, Any]:
    layers = OrderedDict({name: conv, f"bn{number}": nn.BatchNorm2d(conv.out_channels)})
    if activation:
        layers[f"act{number}"] = activation()
    return layers


def _pooling(nn: Any) -> dict[str, Any]:
    return {"global_pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}


@cache
def _residual(nn: Any) -> type:
    """The block's class, which derives from the Module of whichever `nn` builds the net."""

    class Residual(nn.Module):
        """activation(branch(x) + downsample(x)), where a missing part changes nothing."""

        def __init__(self, branch: dict[str, Any], downsample: Any, activation: Any) -> None:
            super().__init__()
            self.branch = tuple(branch)
            for name, layer in branch.items():
                setattr(self, name, layer)
            self.downsample, self.activation = downsample, activation

        def forward(self, x: Any) -> Any:
            y = x
            for name in self.branch:
                y = getattr(self, name)(y)
            y = y + (x if self.downsample is None else self.downsample(x))
            return y if self.activation is None else self.activation(y)

    return Residual

"""ResNets. Each takes (nn, input shape, classes)."""

from functools import partial
from typing import Any

from pycnn.models.blocks import conv, modules, pooling, unit
from pycnn.problems import Shape


def _resnet(block: Any, depths: Shape, nn: Any, shape: Shape, classes: int) -> Any:
    layers = unit(nn, "conv1", 1, conv(nn, shape[0], 64, 7, 2), nn.ReLU)
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    channels = 64
    for stage, (width, depth) in enumerate(zip((64, 128, 256, 512), depths, strict=True), 1):
        blocks = []
        for stride in (1 if stage == 1 else 2, *[1] * (depth - 1)):
            branch = block(nn, channels, width, stride)
            filters, downsample = next(reversed(branch.values())).num_features, None
            if filters != channels:
                shortcut = conv(nn, channels, filters, 1, stride)
                downsample = nn.Sequential(shortcut, nn.BatchNorm2d(filters))
            blocks.append(modules(nn).Residual(branch, downsample, nn.ReLU()))
            channels = filters
        layers[f"layer{stage}"] = nn.Sequential(*blocks)
    return nn.Sequential(layers | pooling(nn) | {"fc": nn.Linear(channels, classes)})


def _basic(nn: Any, channels: int, width: int, stride: int) -> Any:
    branch = unit(nn, "conv1", 1, conv(nn, channels, width, 3, stride), nn.ReLU)
    return branch | unit(nn, "conv2", 2, conv(nn, width, width, 3))


def _bottleneck(nn: Any, channels: int, width: int, stride: int) -> Any:
    branch = unit(nn, "conv1", 1, conv(nn, channels, width, 1), nn.ReLU)
    branch |= unit(nn, "conv2", 2, conv(nn, width, width, 3, stride), nn.ReLU)
    return branch | unit(nn, "conv3", 3, conv(nn, width, 4 * width, 1))


resnet18 = partial(_resnet, _basic, (2, 2, 2, 2))
resnet34 = partial(_resnet, _basic, (3, 4, 6, 3))
resnet50 = partial(_resnet, _bottleneck, (3, 4, 6, 3))

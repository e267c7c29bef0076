"""The nets of inverted residual blocks: MobileNetV2 and V3, and EfficientNet."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from pycnn.models.blocks import conv, modules, pooling, unit
from pycnn.problems import Shape


class _Block(NamedTuple):
    wide: int  # the channels of its depthwise layer
    filters: int
    kernel: int
    stride: int
    activation: str
    squeezed: int = 0  # the channels within its squeeze-and-excitation, if it has one


Stages = Sequence[Sequence[_Block]]

# Each stage: expansion, output channels, blocks, the first block's stride, and the kernel's size.
_V2 = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
_B0 = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


def _relu(*sizes: int, se: int = 0) -> _Block:
    return _Block._make((*sizes, "ReLU", se))


def _hard(*sizes: int, se: int = 0) -> _Block:
    return _Block._make((*sizes, "Hardswish", se))


_V3_SMALL: Stages = (
    [_relu(16, 16, 3, 2, se=8)],
    [_relu(72, 24, 3, 2), _relu(88, 24, 3, 1)],
    [_hard(96, 40, 5, 2, se=24), *[_hard(240, 40, 5, 1, se=64)] * 2],
    [_hard(120, 48, 5, 1, se=32), _hard(144, 48, 5, 1, se=40)],
    [_hard(288, 96, 5, 2, se=72), *[_hard(576, 96, 5, 1, se=144)] * 2],
)
_V3_LARGE: Stages = (
    [_relu(16, 16, 3, 1)],
    [_relu(64, 24, 3, 2), _relu(72, 24, 3, 1)],
    [_relu(72, 40, 5, 2, se=24), *[_relu(120, 40, 5, 1, se=32)] * 2],
    [_hard(240, 80, 3, 2), _hard(200, 80, 3, 1), *[_hard(184, 80, 3, 1)] * 2],
    [_hard(480, 112, 3, 1, se=120), _hard(672, 112, 3, 1, se=168)],
    [_hard(672, 160, 5, 2, se=168), *[_hard(960, 160, 5, 1, se=240)] * 2],
)


def _uniform(
    table: Sequence[Shape], activation: str, squeezes: bool, nn: Any, shape: Shape, classes: int
) -> Any:
    stages: list[list[_Block]] = []
    channels = 32
    for expansion, filters, depth, first_stride, kernel in table:
        stages.append(stage := [])
        for stride in (first_stride, *[1] * (depth - 1)):
            squeezed = channels // 4 * squeezes
            stage.append(
                _Block(channels * expansion, filters, kernel, stride, activation, squeezed)
            )
            channels = filters
    act = getattr(nn, activation)
    layers = unit(nn, "conv_stem", 1, conv(nn, shape[0], 32, 3, 2), act)
    layers["blocks"] = _body(nn, 32, stages, (act, nn.Sigmoid))
    layers |= unit(nn, "conv_head", 2, conv(nn, channels, 1280, 1), act)
    return nn.Sequential(layers | pooling(nn) | {"classifier": nn.Linear(1280, classes)})


def _v3(stages: Stages, features: int, nn: Any, shape: Shape, classes: int) -> Any:
    layers = unit(nn, "conv_stem", 1, conv(nn, shape[0], 16, 3, 2), nn.Hardswish)
    wide, narrow = stages[-1][-1][:2]
    layers["blocks"] = _body(nn, 16, stages, (nn.ReLU, nn.Hardsigmoid))
    last = nn.Sequential(unit(nn, "conv", 1, conv(nn, narrow, wide, 1), nn.Hardswish))
    layers["blocks"].append(nn.Sequential(last))
    layers |= {"global_pool": nn.AdaptiveAvgPool2d(1), "conv_head": nn.Conv2d(wide, features, 1)}
    layers |= {"act2": nn.Hardswish(), "flatten": nn.Flatten()}
    return nn.Sequential(layers | {"classifier": nn.Linear(features, classes)})


def _body(nn: Any, channels: int, stages: Stages, excitation: tuple[Any, Any]) -> Any:
    body = nn.Sequential(*(nn.Sequential() for _ in stages))
    for layers, stage in zip(body, stages, strict=True):
        for block in stage:
            layers.append(_inverted(nn, channels, block, excitation))
            channels = block.filters
    return body


def _inverted(nn: Any, channels: int, block: _Block, excitation: tuple[Any, Any]) -> Any:
    wide, filters, kernel, stride, activation, squeezed = block
    act, gate = getattr(nn, activation), {}
    depthwise, narrow = conv(nn, wide, wide, kernel, stride, wide), conv(nn, wide, filters, 1)
    if squeezed:
        squeeze = {"pool": nn.AdaptiveAvgPool2d(1), "conv_reduce": nn.Conv2d(wide, squeezed, 1)}
        excite = {"conv_expand": nn.Conv2d(squeezed, wide, 1), "gate": excitation[1]()}
        gate["se"] = modules(nn).Gate(squeeze | {"act1": excitation[0]()} | excite)
    if wide == channels:
        branch = unit(nn, "conv_dw", 1, depthwise, act) | gate | unit(nn, "conv_pw", 2, narrow)
    else:
        branch = unit(nn, "conv_pw", 1, conv(nn, channels, wide, 1), act)
        branch |= unit(nn, "conv_dw", 2, depthwise, act) | gate | unit(nn, "conv_pwl", 3, narrow)
    keeps_shape = stride == 1 and channels == filters
    return modules(nn).Residual(branch, None, None) if keeps_shape else nn.Sequential(branch)


mobilenetv2 = partial(_uniform, _V2, "ReLU6", False)
efficientnet_b0 = partial(_uniform, _B0, "SiLU", True)
mobilenetv3_small, mobilenetv3_large = partial(_v3, _V3_SMALL, 1024), partial(_v3, _V3_LARGE, 1280)

"""ConvNeXt, in the sizes that have published weights."""

from collections import OrderedDict
from typing import Any

from pycnn.models.blocks import modules, pooling
from pycnn.problems import Shape

# The first stage's channels, and each stage's blocks.
SIZES = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
}
_EPS, _FIRST_SCALE = 1e-6, 1e-6
_REDUCTION = 32


def convnext(size: str, nn: Any, shape: Shape, classes: int) -> Any:
    if min(shape[1:]) < _REDUCTION:
        raise ValueError(f"all, its layers shrink an image {_REDUCTION} times.")
    (channels, depths), norm = SIZES[size], modules(nn).LayerNorm2d
    # timm holds the smaller nets' dense layers as 1x1 filters.
    as_filters = channels < SIZES["tiny"][0]
    stem = nn.Sequential(nn.Conv2d(shape[0], channels, 4, 4), norm(channels, _EPS))
    stages = nn.Sequential()
    for at, depth in enumerate(depths):
        stage = OrderedDict()
        if at:
            halving = nn.Conv2d(channels, 2 * channels, 2, 2)
            stage["downsample"], channels = (
                nn.Sequential(norm(channels, _EPS), halving),
                2 * channels,
            )
        stage["blocks"] = nn.Sequential(*(_block(nn, channels, as_filters) for _ in range(depth)))
        stages.append(nn.Sequential(stage))
    head = {"norm": nn.LayerNorm(channels, _EPS), "fc": nn.Linear(channels, classes)}
    model = nn.Sequential(OrderedDict(stem=stem, stages=stages) | pooling(nn) | head)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
    return model


def _block(nn: Any, channels: int, as_filters: bool) -> Any:
    def dense(inputs: int, outputs: int) -> Any:
        return nn.Conv2d(inputs, outputs, 1) if as_filters else nn.Linear(inputs, outputs)

    own = modules(nn)
    mlp = OrderedDict(
        fc1=dense(channels, 4 * channels), act=nn.GELU(), fc2=dense(4 * channels, channels)
    )
    if not as_filters:
        mlp = OrderedDict(to_rows=own.Permute(0, 2, 3, 1), **mlp, to_maps=own.Permute(0, 3, 1, 2))
    branch = {
        "conv_dw": nn.Conv2d(channels, channels, 7, padding=3, groups=channels),
        "norm": own.LayerNorm2d(channels, _EPS),
        "mlp": nn.Sequential(mlp),
    }
    return own.ScaledResidual(branch, branch["norm"].weight.detach() * _FIRST_SCALE)

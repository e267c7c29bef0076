"""Named sets of convolution and dense layers."""

from itertools import pairwise

from pycnn.problems import ConvShape
from pycnn.problems.window import Pair


def layer(
    n: int,
    c: int,
    image: int | Pair,
    k: int,
    kernel: int | Pair,
    stride: int | Pair = 1,
    pad: int | Pair | None = None,
    groups: int = 1,
    dilation: int | Pair = 1,
) -> ConvShape:
    """n images of c channels under k filters, padded by half the kernel unless told otherwise."""
    r, s = _pair(kernel)
    padding = (r // 2, s // 2) if pad is None else _pair(pad)
    x, w = (n, c, *_pair(image)), (k, c // groups, r, s)
    return ConvShape.checked(x, w, _pair(stride), padding, _pair(dilation), groups)


def _pair(value: int | Pair) -> Pair:
    return (value, value) if isinstance(value, int) else value


def label(shape: ConvShape) -> str:
    """Such as `32x3x227x227 k96 11x11 s4`: the input, the filters, then what is not the default."""
    rows, cols = shape.window
    if shape == ConvShape.dense(shape.n, shape.c, shape.k):
        return f"{shape.n}x{shape.c} k{shape.k}"
    words = [f"{shape.n}x{shape.c}x{rows.size}x{cols.size} k{shape.k} {rows.taps}x{cols.taps}"]
    options = (
        ("s", rows.stride, cols.stride, 1),
        ("p", rows.pad, cols.pad, 0),
        ("d", rows.dilation, cols.dilation, 1),
        ("g", shape.groups, shape.groups, 1),
    )
    for letter, down, across, default in options:
        if (down, across) != (default, default):
            words.append(f"{letter}{down}" if down == across else f"{letter}{down}x{across}")
    return " ".join(words)


def _resnet50(n: int) -> list[ConvShape]:
    """Version 1.5, whose 3x3 layers do the striding."""
    layers = [layer(n, 3, 224, 64, 7, 2)]
    c, image = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        out = image // stride
        layers += [
            layer(n, c, image, width, 1),
            layer(n, width, image, width, 3, stride),
            layer(n, width, out, 4 * width, 1),
            layer(n, c, image, 4 * width, 1, stride),
            layer(n, 4 * width, out, width, 1),
            layer(n, width, out, width, 3),
        ]
        c, image = 4 * width, out
    return layers


def _stages(n: int, c: int, image: int, widths: tuple[int, ...]) -> list[ConvShape]:
    """The 3x3 layers of a VGG-like net, which halves the image after each stage."""
    layers = []
    for width in widths:
        layers += [layer(n, c, image, width, 3), layer(n, width, image, width, 3)]
        c, image = width, image // 2
    return layers


def _speedrun(n: int) -> list[ConvShape]:
    layers = [layer(n, 3, 32, 24, 2, pad=0)]
    for c, image, width in ((24, 31, 64), (64, 15, 256), (256, 7, 256)):
        layers += [layer(n, c, image, width, 3), layer(n, width, image // 2, width, 3)]
    return layers


def _deepbench() -> list[ConvShape]:
    """The training convolutions of Baidu's DeepBench: `layer` arguments, by batch sizes."""
    # fmt: off
    table: dict[tuple[int, ...], list[tuple]] = {
        (4, 8, 16, 32): [(1, (161, 700), 32, (5, 20), 2, 0), (32, (79, 341), 32, (5, 10), 2, 0)],
        (8,): [
            (3, 108, 64, 3, 2), (64, 54, 64, 3), (128, 27, 128, 3), (128, 14, 256, 3),
            (256, 7, 512, 3),
        ],
        (16,): [
            (1, (48, 480), 16, 3), (16, (24, 240), 32, 3), (32, (12, 120), 64, 3),
            (64, (6, 60), 128, 3), (3, 224, 64, 7, 2), (192, 28, 32, 5), (192, 28, 64, 1),
            (512, 14, 48, 5), (512, 14, 192, 1), (832, 7, 256, 1), (832, 7, 128, 5),
            (1, (161, 700), 64, 5, 2, 1), (64, (80, 350), 64, 3), (64, (80, 350), 128, 5, 2, 1),
            (128, (40, 175), 128, 3), (128, (40, 175), 256, 5, 2, 1), (256, (20, 84), 256, 3),
            (256, (20, 84), 512, 5, 2, 1), (512, (10, 42), 512, 3),
        ],
        (8, 16): [
            (3, 224, 64, 3), (64, 112, 128, 3), (128, 56, 256, 3), (256, 28, 512, 3),
            (512, 14, 512, 3), (512, 7, 512, 3), (64, 56, 64, 3), (64, 56, 256, 1, 2),
            (128, 28, 128, 3), (128, 28, 512, 1, 2), (256, 14, 256, 1), (256, 14, 256, 3),
            (256, 14, 1024, 1, 2), (512, 7, 512, 1), (2048, 7, 512, 1, 2, 3), (64, 112, 64, 1),
            (64, 56, 256, 1), (256, 56, 64, 1), (256, 56, 128, 1, 2), (128, 28, 512, 1),
            (512, 28, 128, 1), (512, 28, 256, 1, 2), (256, 14, 1024, 1), (512, 28, 1024, 1, 2),
            (1024, 14, 256, 1), (1024, 14, 512, 1, 2), (512, 7, 2048, 1), (1024, 14, 2048, 1, 2),
            (2048, 7, 512, 1),
        ],
    }
    # fmt: on
    return [layer(n, *row) for batches, rows in table.items() for row in rows for n in batches]


def _untuned() -> list[ConvShape]:
    """Shapes that no model here has: odd channel counts and image sizes, strides, depthwise."""
    return [
        layer(6, 21, (19, 23), 35, (3, 5), pad=0),
        layer(37, 3, (45, 51), 19, 3),
        layer(23, 2, 61, 13, 7, 2),
        layer(19, 27, (29, 31), 45, 3),
        layer(13, 50, 17, 70, 5),
        layer(17, 44, (37, 27), 58, 3, 2),
        layer(11, 150, 11, 210, 3),
        layer(21, 72, (23, 19), 108, 1),
        layer(9, 90, 27, 54, 1, 2),
        layer(15, 30, 33, 30, 3, pad=2, dilation=2),
        layer(14, 60, 21, 84, 3, groups=3),
        layer(25, 40, (41, 35), 40, 3, groups=40),
        layer(18, 116, 27, 116, 5, 2, groups=116),
        layer(1, 48, (75, 53), 56, 3),
    ]


def _dense(n: int, *widths: int) -> list[ConvShape]:
    return [ConvShape.dense(n, c, k) for c, k in pairwise(widths)]


_MODELS = {
    "lenet5": [layer(64, 1, 28, 6, 5), layer(64, 6, 14, 16, 5, pad=0)],
    "deep-mnist": [layer(50, 1, 28, 32, 5), layer(50, 32, 14, 64, 5)],
    "shapes": [layer(32, 1, 72, 16, 3, pad=0), layer(32, 16, 35, 32, 3, pad=0)],
    "cifar-vgg": _stages(128, 3, 32, (32, 64, 128)),
    "alexnet": [
        layer(32, 3, 227, 96, 11, 4, 0),
        layer(32, 96, 27, 256, 5, groups=2),
        layer(32, 256, 13, 384, 3),
        layer(32, 384, 13, 384, 3, groups=2),
        layer(32, 384, 13, 256, 3, groups=2),
    ],
}
_LAYERS = {
    **_MODELS,
    "small": [*_MODELS["lenet5"], *_MODELS["deep-mnist"], *_MODELS["shapes"]],
    "models": [shape for layers in _MODELS.values() for shape in layers],
    "speedrun": _speedrun(1024),
    "resnet50": _resnet50(128),
    "vgg16": _stages(128, 3, 224, (64, 128, 256, 512, 512)),
    "deepbench": _deepbench(),
    "untuned": _untuned(),
    "tiny": [layer(2, 32, 8, 32, 3), layer(2, 1, 12, 8, 5)],
    "dense": [
        *_dense(64, 400, 120, 84, 10),
        *_dense(50, 3136, 1024, 10),
        *_dense(32, 8192, 64, 3),
        *_dense(32, 9216, 4096, 4096, 1000),
        *_dense(1024, 1024, 1024),
    ],
}

# Each suite's distinct layers, by label.
SUITES = {name: {label(shape): shape for shape in layers} for name, layers in _LAYERS.items()}

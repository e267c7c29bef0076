"""Well-known designs that are not among the models, to show what a user's own net can expect."""

from typing import Any

from pycnn.models.blocks import modules
from pycnn.models.stack import Stack
from pycnn.problems import Shape


def _pooled(net: Stack, classes: int) -> Any:
    net.add(net.nn.AdaptiveAvgPool2d(1)).shape = (net.shape[0], 1, 1)
    return net.flatten().classify(classes)


def _residual(net: Stack, branch: Stack, shortcut: Any = None) -> None:
    body = {"body": net.nn.Sequential(*branch.layers)}
    net.add(modules(net.nn).Residual(body, shortcut, None)).shape = branch.shape


def _network_in_network(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for kernel, widths in ((5, (192, 160, 96)), (5, (192, 192, 192)), (3, (192, 192))):
        net.conv(widths[0], kernel, padding=kernel // 2).relu()
        for filters in widths[1:]:
            net.conv(filters, 1).relu()
        if kernel == 5:
            net.pool(3, 2, 1)
    return _pooled(net, classes)


def _all_convolutional(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters in (96, 192):
        for stride in (1, 1, 2):
            net.conv(filters, 3, stride, 1).relu()
    return _pooled(net.conv(192, 3).relu().conv(192, 1).relu(), classes)


def _vgg11(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for filters in stage:
            net.conv(filters, 3, padding=1).norm().relu()
        net.pool()
    return net.flatten().classify(classes)


def _wide_resnet(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(16, 3, padding=1, bias=False)
    for filters, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        branch, channels = Stack(nn, net.shape), net.shape[0]
        for step in (stride, 1):
            branch.norm().relu().conv(filters, 3, step, 1, bias=False)
        shortcut = nn.Conv2d(channels, filters, 1, stride) if channels != filters else None
        _residual(net, branch, shortcut)
    return _pooled(net.norm().relu(), classes)


def _convmixer(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(256, 2, 2).add(nn.GELU()).norm()
    for _ in range(4):
        _residual(net, Stack(nn, net.shape).conv(256, 5, 1, 2, groups=256).add(nn.GELU()).norm())
        net.conv(256, 1).add(nn.GELU()).norm()
    return _pooled(net, classes)


def _darknet(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters in (16, 32, 64, 128, 256, 512):
        net.conv(filters, 3, padding=1, bias=False).norm().add(nn.LeakyReLU(0.1)).pool()
    return _pooled(net.conv(1024, 3, padding=1, bias=False).norm().add(nn.LeakyReLU(0.1)), classes)


def _mobilenet(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(32, 3, 2, 1, bias=False).norm().relu()
    for filters in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        channels = net.shape[0]
        stride = 2 if filters > channels > 32 else 1
        net.conv(channels, 3, stride, 1, groups=channels, bias=False).norm().relu()
        net.conv(filters, 1, bias=False).norm().relu()
    return _pooled(net, classes)


def _discriminator(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(64, 4, 2, 1, bias=False).add(nn.LeakyReLU(0.2))
    for filters in (128, 256, 512):
        net.conv(filters, 4, 2, 1, bias=False).norm().add(nn.LeakyReLU(0.2))
    return net.flatten().classify(classes)


def _digits(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(32, 3).relu().conv(64, 3).relu().pool().dropout(0.25)
    return net.flatten().dense(128).relu().dropout(0.5).classify(classes)


# The name, layers, batch and classes of each.
NETS = (
    ("digits", _digits, (64, 1, 28, 28), 10),
    ("network-in-network", _network_in_network, (64, 3, 32, 32), 10),
    ("all-cnn", _all_convolutional, (64, 3, 32, 32), 10),
    ("vgg11-cifar", _vgg11, (64, 3, 32, 32), 10),
    ("wide-resnet", _wide_resnet, (64, 3, 32, 32), 10),
    ("convmixer", _convmixer, (64, 3, 32, 32), 10),
    ("dcgan-discriminator", _discriminator, (64, 3, 64, 64), 2),
    ("mobilenetv1", _mobilenet, (32, 3, 128, 128), 100),
    ("darknet", _darknet, (16, 3, 256, 256), 100),
)

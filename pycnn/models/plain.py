"""The nets without skip connections. Each takes (nn, input shape, classes)."""

from typing import Any

from pycnn.models.stack import Stack
from pycnn.problems import Shape


def lenet5(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(6, 5, padding=2).relu().pool().conv(16, 5).relu().pool()
    return net.flatten().dense(120).relu().dense(84).relu().classify(classes)


def deep_mnist(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters in (32, 64):
        net.conv(filters, 5, padding=2).relu().pool()
    model = net.flatten().dense(1024).relu().dropout(0.5).classify(classes)
    for layer in _weighted(nn, model):
        nn.init.trunc_normal_(layer.weight, std=0.1, a=-0.2, b=0.2)
        nn.init.constant_(layer.bias, 0.1)
    return model


def shapes(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(16, 3).relu().pool().conv(32, 3).relu().pool()
    return net.flatten().dense(64).relu().classify(classes)


def mnist_bn(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters, kernel in ((32, 5), (64, 3)):
        net.conv(filters, kernel, padding=kernel // 2).relu().pool().norm()
    return net.flatten().dropout(0.3).dense(128).relu().classify(classes)


def cifar_vgg(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters in (32, 64, 128):
        for _ in range(2):
            net.conv(filters, 3, padding=1, bias=False).norm().relu()
        net.pool()
    return net.flatten().classify(classes)


def speedrun(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(24, 2).add(nn.GELU())
    for filters in (64, 256, 256):
        net.conv(filters, 3, padding=1, bias=False).pool().norm().add(nn.GELU())
        net.conv(filters, 3, padding=1, bias=False).norm().add(nn.GELU())
    return net.pool(3).flatten().classify(classes)


def alexnet(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(96, 11, stride=4).relu().add(_response_norm(nn)).pool(3, 2)
    net.conv(256, 5, padding=2, groups=2).relu().add(_response_norm(nn)).pool(3, 2)
    for filters, groups in ((384, 1), (384, 2), (256, 2)):
        net.conv(filters, 3, padding=1, groups=groups).relu()
    return _wide_head(net.pool(3, 2), classes)


def zfnet(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters, kernel, padding in ((96, 7, 1), (256, 5, 0)):
        net.conv(filters, kernel, 2, padding).relu().pool(3, 2, 1).add(_response_norm(nn))
    for filters in (384, 384, 256):
        net.conv(filters, 3, padding=1).relu()
    return _wide_head(net.pool(3, 2), classes)


def vgg16(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            net.conv(filters, 3, padding=1).relu()
        net.pool()
    return _wide_head(net, classes)


def _response_norm(nn: Any) -> Any:
    # The 2012 paper's alpha of 1e-4 multiplies a sum of five; the layer's multiplies their mean.
    return nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2.0)


def _wide_head(net: Stack, classes: int) -> Any:
    net.flatten()
    for _ in range(2):
        net.dense(4096).relu().dropout(0.5)
    model = net.classify(classes)
    # Without batch norm, the default initialisation lets the signal die in a net this deep.
    for layer in _weighted(net.nn, model)[:-1]:
        net.nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        net.nn.init.zeros_(layer.bias)
    return model


def _weighted(nn: Any, model: Any) -> list[Any]:
    return [layer for layer in model if isinstance(layer, nn.Conv2d | nn.Linear)]

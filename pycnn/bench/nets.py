"""Training steps: of the models, and of nets whose shapes nothing here was tuned for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycnn.bench import classics
from pycnn.bench.cases import Case
from pycnn.models import ARCHITECTURES, Architecture, Recipe
from pycnn.models.stack import Stack
from pycnn.problems import Shape
from pycnn.reference import Values


def _odd_channels(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(19, 3).relu().pool().conv(37, 3).relu().pool()
    return net.flatten().dense(75).relu().classify(classes)


def _strided(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(22, 5, 2, 2).relu().conv(44, 3, 2, 1).relu().conv(58, 3, 2).relu()
    return net.flatten().classify(classes)


def _separable(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(20, 3, 2, 1, bias=False).norm().relu()
    for filters, stride in ((40, 1), (72, 2), (116, 2)):
        channels = net.shape[0]
        net.conv(channels, 3, stride, 1, groups=channels, bias=False).norm().relu()
        net.conv(filters, 1, bias=False).norm().relu()
    return net.flatten().classify(classes)


def _normalised(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape)
    for filters in (27, 45, 70):
        net.conv(filters, 3, padding=1, bias=False).norm().relu().pool()
    return net.flatten().dropout(0.25).classify(classes)


def _overlapping(nn: Any, shape: Shape, classes: int) -> Any:
    net = Stack(nn, shape).conv(13, 7, padding=3).add(nn.Tanh()).pool(3, 2)
    net.conv(50, 4).relu().pool(3, 2, 1).conv(30, 3, padding=1, groups=2).relu()
    return net.flatten().dense(90).relu().classify(classes)


def _architectures(*rows: tuple[str, Any, Shape, int]) -> dict[str, Architecture]:
    return {row[0]: Architecture(*row, Recipe()) for row in rows}


UNTUNED = _architectures(
    ("odd-channels", _odd_channels, (37, 3, 45, 51), 7),
    ("strided", _strided, (29, 3, 67, 59), 11),
    ("separable", _separable, (24, 3, 75, 61), 13),
    ("normalised", _normalised, (43, 2, 38, 42), 5),
    ("overlapping", _overlapping, (21, 1, 53, 53), 17),
)
CLASSICS = _architectures(*classics.NETS)
NETS = ARCHITECTURES | UNTUNED | CLASSICS
NET_SUITES = {
    "small": ("lenet5", "deep-mnist", "shapes"),
    "models": ("lenet5", "deep-mnist", "shapes", "cifar-vgg", "alexnet"),
    "untuned": tuple(UNTUNED),
    "classics": tuple(CLASSICS),
}


@dataclass(frozen=True)
class TrainingStep(Case):
    """Forward, cross-entropy, backward and Adam, on one batch of the net called `name`."""

    batch_size: int | None = None

    @property
    def net(self) -> Architecture:
        return NETS[self.name]

    def prepare(self) -> tuple[Values, None]:
        """The values are the net's state dict, and the batch as `x` and `labels`."""
        import pycnn

        pycnn.manual_seed(0)
        state = self.net.build(pycnn.nn).state_dict()
        n, *image = self.net.batch_shape
        n = self.batch_size or n
        rng = np.random.default_rng(0)
        batch: Values = {
            "x": rng.random((n, *image), np.float32),
            "labels": rng.integers(0, self.net.num_classes, n),
        }
        return {name: tensor.numpy().copy() for name, tensor in state.items()} | batch, None

"""Builds a plain chain of layers, keeping track of the shape that flows through it."""

from math import prod
from typing import Any, Self

from pycnn.problems import Shape, Window


class Stack:
    """`nn` is `pycnn.nn`, or any namespace with the same layers."""

    def __init__(self, nn: Any, shape: Shape) -> None:
        self.nn = nn
        self.shape = shape  # of one example, after the layers so far
        self.layers: list[Any] = []

    def add(self, layer: Any) -> Self:
        """Appends a layer that keeps the shape."""
        self.layers.append(layer)
        return self

    def conv(
        self, filters: int, kernel: int, stride: int = 1, padding: int = 0, **options: Any
    ) -> Self:
        self.add(self.nn.Conv2d(self.shape[0], filters, kernel, stride, padding, **options))
        return self._slide(filters, kernel, stride, padding)

    def pool(self, kernel: int = 2, stride: int | None = None, padding: int = 0) -> Self:
        self.add(self.nn.MaxPool2d(kernel, stride, padding))
        return self._slide(self.shape[0], kernel, stride or kernel, padding)

    def relu(self) -> Self:
        return self.add(self.nn.ReLU())

    def norm(self) -> Self:
        return self.add(self.nn.BatchNorm2d(self.shape[0]))

    def dropout(self, rate: float) -> Self:
        return self.add(self.nn.Dropout(rate))

    def flatten(self) -> Self:
        self.shape = (prod(self.shape),)
        return self.add(self.nn.Flatten())

    def dense(self, features: int) -> Self:
        self.add(self.nn.Linear(self.shape[0], features))
        self.shape = (features,)
        return self

    def classify(self, classes: int) -> Any:
        """Adds the head, and gives the finished model."""
        return self.nn.Sequential(*self.dense(classes).layers)

    def _slide(self, channels: int, kernel: int, stride: int, padding: int) -> Self:
        _, height, width = self.shape
        layer = f"layer {len(self.layers)}"
        pairs = ((each, each) for each in (kernel, stride, padding))
        self.shape = (channels, *Window.checked(layer, (height, width), *pairs).out)  # type: ignore[arg-type]
        return self

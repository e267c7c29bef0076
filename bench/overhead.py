"""What an eager op costs on tiny CPU tensors, beside PyTorch: python bench/overhead.py"""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pycnn
from pycnn.bench.timing import race


def ops(library: Any) -> dict[str, Callable[[], Any]]:
    """Each records its gradient, as in training."""
    nn, F = library.nn, library.nn.functional
    x, rows = (
        library.rand(*shape, device="cpu").requires_grad_() for shape in ((2, 4, 4, 4), (2, 4))
    )
    labels = library.randint(4, (2,), device="cpu")
    layers = {
        "Conv2d": nn.Conv2d(4, 4, 3),
        "ConvTranspose2d": nn.ConvTranspose2d(4, 4, 2),
        "BatchNorm2d": nn.BatchNorm2d(4),
        "BatchNorm2d, eval": nn.BatchNorm2d(4).eval(),
        "LocalResponseNorm": nn.LocalResponseNorm(3),
        "MaxPool2d": nn.MaxPool2d(2),
        "AvgPool2d": nn.AvgPool2d(2),
        "AdaptiveAvgPool2d": nn.AdaptiveAvgPool2d(1),
        "ReLU": nn.ReLU(),
        "GELU": nn.GELU(),
        "Dropout": nn.Dropout(),
        "Flatten": nn.Flatten(),
    }
    return {name: partial(layer.to("cpu"), x) for name, layer in layers.items()} | {
        "Linear": partial(nn.Linear(4, 4).to("cpu"), rows),
        "softmax": lambda: F.softmax(rows, 1),
        "cross_entropy": lambda: F.cross_entropy(rows, labels),
        "mse_loss": lambda: F.mse_loss(rows, rows),
        "add": lambda: x + x,
        "scale": lambda: x * 2,
        "sum": lambda: x.sum(),
        "argmax": lambda: rows.argmax(1),
        "cat": lambda: library.cat([x, x], 1),
        "slice": lambda: x[:1],
    }


def seconds(op: Callable[[], Any], calls: int) -> float:
    return timeit.timeit(op, number=calls)


if __name__ == "__main__":
    ours, theirs = ops(pycnn), ops(torch)
    for name in ours:
        timers = {"pycnn": partial(seconds, ours[name]), "torch": partial(seconds, theirs[name])}
        times = "  ".join(f"{key} {t.seconds * 1e6:5.1f} us" for key, t in race(timers, 5).items())
        print(f"{name:20}{times}")

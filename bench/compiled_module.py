"""A compiled model in an eager loop, beside the whole compiled step.

python bench/compiled_module.py [MODEL...]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pycnn
import pycnn.nn.functional as F
from pycnn import nn, optim
from pycnn.models import ARCHITECTURES

WARM_UP, ROUNDS, STEPS = 3, 12, 3


def step(model: nn.Module, optimiser: optim.Optimizer, x: Any, y: Any) -> pycnn.Tensor:
    optimiser.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimiser.step()
    return loss


def variants(name: str) -> dict[str, Callable[[], pycnn.Tensor]]:
    shape = ARCHITECTURES[name].batch_shape
    batch = pycnn.randn(shape), pycnn.randint(10, shape[:1])

    def built() -> tuple[nn.Module, optim.Optimizer]:
        model = ARCHITECTURES[name].build(nn)
        return model, optim.Adam(model.parameters(), 1e-4)

    model, optimiser = built()
    return {
        "compiled step": partial(pycnn.compile(partial(step, *built())), *batch),
        "compiled model": partial(step, pycnn.compile(model), optimiser, *batch),
        "eager": partial(step, *built(), *batch),
    }


def seconds(run: Callable[[], pycnn.Tensor], steps: int) -> float:
    pycnn.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        run()
    pycnn.synchronize()
    return (time.perf_counter() - start) / steps


def compare(name: str) -> str:
    """The variants take turns, and each is judged by its best round."""
    runs = variants(name)
    for run in runs.values():
        seconds(run, WARM_UP)
    rounds = [[seconds(run, STEPS) for run in runs.values()] for _ in range(ROUNDS)]
    best = list(map(min, zip(*rounds, strict=True)))
    pairs = zip(runs, best, strict=True)
    return f"{name}: " + ", ".join(f"{k} {t * 1e3:.2f} ms ({t / best[0]:.2f}x)" for k, t in pairs)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["cifar-vgg"]:
        print(compare(name))

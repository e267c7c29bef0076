"""The few timings that the CUDA planner's cost model and kernels most depend on."""

from collections.abc import Iterator
from functools import partial

from pycnn.bench.cases import Case, Chain, Kernel, Setup
from pycnn.bench.suites import label, layer
from pycnn.problems import Conv, ConvShape, ConvWgrad, Epilogue, Map, Problem

_TRIVIAL_ELEMENTS = 256


def probes(setup: Setup) -> Iterator[Case]:
    if not (setup.on_gpu or setup.simulated):
        raise ValueError("The probes time CUDA kernels: use --device cuda, or sim for counts.")
    n, image, vgg_image = (1, 8, 12) if setup.simulated else (128, 56, 224)

    # What a launch costs in a graph, and how much of that dependent launch hides.
    trivial = Map.dense("relu", _TRIVIAL_ELEMENTS, setup.dtype)
    for name in ("overlap", "no-overlap"):
        yield Chain(f"each of {Chain.LENGTH} trivial kernels", name, setup, 1, trivial, trivial)

    expansion = layer(n, 64, image, 256, 1)
    for name, shape in (
        ("forward", layer(n, 64, image, 64, 3)),  # bound by the rate of L2
        ("forward", expansion),
        ("statistics", expansion),  # what batch norm's statistics add to an epilogue
        ("wgrad", layer(n, 64, vgg_image, 64, 3)),  # the longest sum that the tuner must admit
    ):
        yield Kernel.of(label(shape), name, setup, n, partial(_problem, setup, name, shape))


def _problem(setup: Setup, name: str, shape: ConvShape, n: int) -> Problem:
    if name == "wgrad":
        return setup.conv(ConvWgrad, shape._replace(n=n))
    return setup.conv(Conv, shape._replace(n=n), epilogue=Epilogue(statistics=name == "statistics"))

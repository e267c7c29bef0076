"""Turns a kind of benchmark and a suite, shape or model into cases."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from pycnn.bench import dimensions, ops
from pycnn.bench.cases import Case, Kernel, Layer, Setup, conv_passes
from pycnn.bench.nets import NET_SUITES, NETS, TrainingStep
from pycnn.bench.probes import probes
from pycnn.bench.suites import SUITES, label
from pycnn.problems import ConvShape, PoolShape, Problem, Window

T = TypeVar("T")

_TABLES = {"pool": ops.pool, "relu": ops.relu, "softmax": ops.softmax, "ops": ops.others}
# Those that any device runs. The kind "probes" is for CUDA alone.
KINDS = ("conv", "gemm", "block", *_TABLES, "step")

# "large" is at least 256 MiB in a 16-bit type, and "tiny" suits the simulator.
_IMAGES = {
    "small": ("n=50,c=32,h=28", "n=128,c=64,h=16", "n=23,c=37,h=29,w=31"),
    "large": ("n=256,c=64,h=96",),
    "tiny": ("n=2,c=16,h=8",),
}
_ROWS = {
    "small": ("n=64,c=10", "n=256,c=1000", "n=4096,c=37", "n=32,c=50000"),
    "large": ("n=131072,c=1024", "n=16384,c=8192"),
    "tiny": ("n=8,c=40",),
}
_TENSOR_SUITES = {"softmax": _ROWS, "ops": _IMAGES | {"small": _IMAGES["small"][:1]}}


def cases(
    kind: str,
    setup: Setup,
    suite: str | None = None,
    shape: str | None = None,
    models: Sequence[str] = (),
    batch_size: int | None = None,
    passes: Collection[str] = (),
) -> list[Case]:
    choose("benchmark", kind, dict.fromkeys((*KINDS, "probes")))
    if sum(map(bool, (suite, shape is not None, models))) > 1:
        raise ValueError("Give only one of --suite, --shape and --model.")
    if kind == "step":
        if shape is not None or setup.algorithm != "auto":
            raise ValueError("A step takes --model or --suite, and no --shape or --algorithm.")
        if setup.cold:
            raise ValueError("--cache cold is for single kernels; a step reuses its own buffers.")
        found = _steps(setup, suite, models, batch_size)
    elif models or batch_size:
        raise ValueError("--model and --batch-size are for `step`; use --suite or --shape.")
    elif kind == "probes":
        if suite or shape is not None:
            raise ValueError(
                "The probes have their own shapes, so they take no --suite or --shape."
            )
        found = probes(setup)
    elif kind in _TABLES:
        found = _memory_bound(kind, setup, suite, shape)
    else:
        found = _convolutions(kind, setup, suite, shape)
    return _only(passes, list(found))


def choose(what: str, name: str, options: Mapping[str, T]) -> T:
    if name not in options:
        raise ValueError(f"There is no {what} {name!r}. Choose from {', '.join(options)}.")
    return options[name]


def _only(passes: Collection[str], found: list[Case]) -> list[Case]:
    for name in passes:
        choose("pass", name, dict.fromkeys(case.pass_name for case in found))
    return [case for case in found if not passes or case.pass_name in passes]


def _steps(
    setup: Setup, suite: str | None, models: Sequence[str], batch_size: int | None
) -> Iterator[Case]:
    if setup.simulated and not (suite or models):
        models, batch_size = ["lenet5"], batch_size or 2
    for name in models or choose("suite", suite or "small", NET_SUITES):
        choose("model", name, NETS)
        yield TrainingStep(name, "step", setup, batch_size)


def _convolutions(kind: str, setup: Setup, suite: str | None, text: str | None) -> Iterator[Case]:
    if text is None:
        default = "tiny" if setup.simulated else "dense" if kind == "gemm" else "small"
        shapes = list(choose("suite", suite or default, SUITES).values())
    else:
        sizes = dimensions.parse(text)
        shapes = [dimensions.product(sizes) if kind == "gemm" else dimensions.convolution(sizes)]
    for shape in shapes:
        yield from _passes(dimensions.as_product(shape) if kind == "gemm" else shape, setup, kind)


def _passes(shape: ConvShape, setup: Setup, kind: str) -> Iterator[Case]:
    block = kind == "block"
    yield from _kernels(
        label(shape), setup, shape.n, lambda n: conv_passes(setup, shape._replace(n=n), block)
    )
    if shape.window.image != (1, 1):
        yield Layer.of(label(shape), setup, shape, block)


def _memory_bound(kind: str, setup: Setup, suite: str | None, text: str | None) -> Iterator[Case]:
    if setup.algorithm != "auto":
        raise ValueError("--algorithm is for conv, gemm and block.")
    suite = suite or ("tiny" if setup.simulated else "small")
    suites = _TENSOR_SUITES.get(kind, _IMAGES)
    for each in choose("suite", suite, suites) if text is None else [text]:
        name, shape = _images(dimensions.parse(each), pooled=kind in ("pool", "ops"))
        yield from _kernels(name, setup, shape.n, partial(_rows, kind, shape, setup))


def _rows(kind: str, shape: PoolShape, setup: Setup, n: int) -> ops.Rows:
    return _TABLES[kind](shape._replace(n=n), setup.dtype)


def _images(sizes: dimensions.Dimensions, pooled: bool) -> tuple[str, PoolShape]:
    n, c = dimensions.require(sizes, "nc")
    image = dimensions.pair(sizes, "hw", 1)
    _require_memory(n * c * image[0] * image[1])
    name = "x".join(map(str, (n, c) if image == (1, 1) else (n, c, *image)))
    if not pooled:
        return name, PoolShape(n, c, Window.checked("bench", image, (1, 1)))
    kernel, pad = dimensions.pair(sizes, "rs", 2), sizes.get("pad", 0)
    stride = (sizes["stride"],) * 2 if "stride" in sizes else kernel
    window = Window.checked("pool", image, kernel, stride, (pad, pad))
    return f"{name} {kernel[0]}x{kernel[1]}", PoolShape.checked("pool", n, c, window)


def _kernels(
    name: str, setup: Setup, n: int, rows: Callable[[int], Mapping[str, Problem]]
) -> Iterator[Case]:
    for row, problem in rows(n).items():
        _require_memory(problem.traffic)
        yield Kernel.of(name, row, setup, n, partial(lambda row, n: rows(n)[row], row))


def _require_memory(nbytes: int) -> None:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > installed:
        raise ValueError(
            f"That shape needs over {nbytes / 1e9:.3g} GB; this machine has {installed / 1e9:.3g}."
        )

"""The sizes given on the command line, such as `n=6,c=21,h=19,w=23,k=35,r=3,s=5`."""

import re

from pycnn.bench.suites import layer
from pycnn.problems import ConvShape

Dimensions = dict[str, int]

_KEYS = ("n", "c", "h", "w", "k", "r", "s", "stride", "pad", "dilation", "groups", "m")
_ENTRY = re.compile(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*")


def parse(text: str) -> Dimensions:
    sizes: Dimensions = {}
    for entry in text.lower().split(","):
        match = _ENTRY.fullmatch(entry)
        if not match or match[1] not in _KEYS:
            raise ValueError(
                f"--shape: {entry!r} is not NAME=SIZE, with a name from {', '.join(_KEYS)} and a "
                "whole number of up to nine digits."
            )
        key, size = match[1], int(match[2])
        if key in sizes:
            raise ValueError(f"--shape gives {key} twice.")
        if size == 0 and key != "pad":
            raise ValueError(f"--shape: {key} must be positive.")
        sizes[key] = size
    return sizes


def require(sizes: Dimensions, keys: str) -> list[int]:
    if missing := [key for key in keys if key not in sizes]:
        raise ValueError(f"--shape lacks {', '.join(missing)}; this needs {', '.join(keys)}.")
    return [sizes[key] for key in keys]


def pair(sizes: Dimensions, keys: str, default: int) -> tuple[int, int]:
    """A height and width; either stands for both."""
    first, second = (sizes.get(key) for key in keys)
    return first or second or default, second or first or default


def convolution(sizes: Dimensions) -> ConvShape:
    n, c, k = require(sizes, "nck")
    groups = sizes.get("groups", 1)
    if c % groups:
        raise ValueError(f"--shape: {c} channels do not form {groups} groups.")
    stride, pad, dilation = sizes.get("stride", 1), sizes.get("pad", 0), sizes.get("dilation", 1)
    return layer(n, c, pair(sizes, "hw", 1), k, pair(sizes, "rs", 1), stride, pad, groups, dilation)


def product(sizes: Dimensions) -> ConvShape:
    """With m, an (m, k) matrix times a (k, n) one."""
    return ConvShape.dense(*require(sizes, "mkn")) if "m" in sizes else convolution(sizes)


def as_product(shape: ConvShape) -> ConvShape:
    """The matrix product that a convolution amounts to."""
    n, p, q, _ = shape.y
    return ConvShape.dense(n * p * q, shape.group_c * shape.window.taps, shape.k)

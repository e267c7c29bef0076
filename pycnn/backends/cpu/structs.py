"""The structs of kernels/cpu that the kernels of several planners take."""

from typing import NamedTuple

from pycnn.backends.plan import Pointer


class Images(NamedTuple):
    data: Pointer
    mask: Pointer | None
    number: int
    height: int
    width: int
    channels: int


class Strides(NamedTuple):
    row: int
    column: int = 1


class Layout(NamedTuple):
    """How far apart a result's images, rows and columns of pixels are."""

    image: int
    row: int
    column: int

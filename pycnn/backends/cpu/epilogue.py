"""The arguments of kernels/cpu/epilogue.h, and the statistics that it can gather."""

from typing import NamedTuple

from pycnn.backends.cpu.target import Launch, Target
from pycnn.backends.plan import Pointer, round_up
from pycnn.problems import Operand
from pycnn.problems.elementwise import MONOTONE_ACTIVATIONS

MOMENTS = Pointer("moments")


class EpilogueArgs(NamedTuple):
    y: Pointer
    channels: int
    bias: Pointer | None = None
    mask: Pointer | None = None
    activated: Pointer | None = None
    activation: int = 0
    key: Pointer | None = None
    threshold: int = 0
    scale: float = 1.0
    moments: Pointer | None = None


def activation_code(name: str | None) -> int:
    return (None, *MONOTONE_ACTIVATIONS).index(name)


def merging_moments(target: Target, threads: int, channels: int) -> tuple[Launch, Operand]:
    """The launch that turns each thread's moments into `mean` and `var`, and where they lie."""
    launch = target.launch(
        "merge_moments", MOMENTS, threads, channels, Pointer("mean"), Pointer("var")
    )
    return launch, Operand(
        MOMENTS.name, (threads, 3, round_up(channels, target.lanes)), target.real
    )

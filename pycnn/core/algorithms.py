"""The switch that keeps every convolution and matrix product to exact algorithms."""

from pycnn.core.context import context
from pycnn.core.recorder import interrupt_recording


def use_exact_algorithms(mode: bool = True) -> None:
    """Makes `algorithm="auto"` mean `"exact"`, in every thread.

    Each output is then a plain sum of its own window's products, so equal windows tie.
    """
    if not isinstance(mode, bool):
        raise TypeError(f"use_exact_algorithms takes True or False, not {mode!r}.")
    interrupt_recording("changing the algorithms")
    type(context).exact = mode


def resolve_algorithm(name: str) -> str:
    return "exact" if context.exact and name == "auto" else name

"""The planners of everything but convolution. Each problem has one plan."""

from pycnn.backends.cuda.ops.base import plan

__all__ = ["plan"]

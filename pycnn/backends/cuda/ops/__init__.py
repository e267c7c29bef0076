"""The planners of everything but convolution. Each problem has one plan."""

from pycnn.backends.cuda.ops import elementwise, normalisation, optimiser, pooling, rows, sampling
from pycnn.backends.cuda.ops.base import plan

__all__ = ["elementwise", "normalisation", "optimiser", "plan", "pooling", "rows", "sampling"]

"""The planners of everything but convolution. Each problem has one plan."""

from pycnn.backends.cuda.ops import (  # noqa: F401
    elementwise,
    indexing,
    normalisation,
    optimiser,
    pooling,
    random,
    rows,
    sampling,
    sort,
)
from pycnn.backends.cuda.ops.base import plan

__all__ = ["plan"]

"""The planners of everything but convolution. Each problem has one plan."""

from pycnn.backends.cuda.ops import (  # noqa: F401
    elementwise,
    group_norm,
    indexing,
    normalisation,
    optimiser,
    pooling,
    random,
    resampling,
    rows,
    sampling,
    sort,
)
from pycnn.backends.cuda.ops.base import plan

__all__ = ["plan"]

"""The specification of every problem: plain NumPy in float64. It imports no back end."""

from pycnn.reference import (  # noqa: F401
    conv,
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
)
from pycnn.reference.accuracy import relative_error, tolerance
from pycnn.reference.comparison import first_excess, mismatch
from pycnn.reference.registry import Values, solve

__all__ = ["Values", "first_excess", "mismatch", "relative_error", "solve", "tolerance"]

"""The specification of every problem: plain NumPy in float64. It imports no back end."""

from pycnn.reference import conv, elementwise, normalisation, optimiser, pooling, rows, sampling  # noqa: F401
from pycnn.reference.accuracy import relative_error, tolerance
from pycnn.reference.registry import Values, solve

__all__ = ["Values", "relative_error", "solve", "tolerance"]

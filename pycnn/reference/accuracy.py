"""How close to the reference a kernel must come."""

import numpy as np

from pycnn.dtypes import Array, DType, bfloat16, float16, float32, float64
from pycnn.problems import BatchNormGrad, BatchNormSums, Conv, ConvDgrad, ConvPass, Problem

_BY_TYPE = {float64: 1e-11, float32: 1e-5, float16: 4e-3, bfloat16: 2e-2}
_LONG_FLOAT32_SUM = 1e-4
_TF32 = 4e-3


def tolerance(problem: Problem, dtype: DType) -> float:
    """The largest `relative_error` allowed in an output of that type; integers are exact."""
    allowed = _BY_TYPE.get(dtype, 0.0)
    if isinstance(problem, ConvPass) and dtype == float32:
        allowed = _TF32 if problem.tf32 else _LONG_FLOAT32_SUM
    if allowed and (stored := _summed_after_rounding(problem)) is not None:
        allowed = max(allowed, _BY_TYPE[stored])
    return allowed


def _summed_after_rounding(problem: Problem) -> DType | None:
    """The type of values that the problem works out, and may round before it takes their sums."""
    match problem:
        case Conv() | ConvDgrad() | BatchNormSums(activation_grad=str()):
            return problem.dtype
        case BatchNormGrad() if problem.pooled:  # a pixel's gradient may come from several windows
            return None if problem.pool_shape(problem.pooled).is_two_by_two else problem.dtype
    return None


def relative_error(got: Array, expected: Array) -> float:
    """The largest error over the largest expected value; infinite if NaNs or infinities differ."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if got.shape != expected.shape or not np.isfinite(got[finite]).all():
        return np.inf
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = np.abs(got[finite] - expected[finite]).max(initial=0)
    return float(error / (np.abs(expected[finite]).max(initial=0) or 1))

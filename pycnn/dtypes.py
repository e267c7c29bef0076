"""The element types that a tensor can hold, as NumPy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]

bool_: DType = np.dtype(np.bool_)
uint8: DType = np.dtype(np.uint8)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

INTEGERS = (bool_, uint8, int8, int16, int32, int64)
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
ALL = (*INTEGERS, *FLOATS)


def accumulator(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done, and in which its statistics are kept."""
    if dtype in INTEGERS:
        return int64
    return float32 if dtype in HALVES else dtype

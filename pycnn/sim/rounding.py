"""Fused multiply-add, and PTX's rounding modes on top of NumPy's round-to-nearest."""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import intrinsic

from pycnn.sim.types import BF16, F32, F64, U32

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@intrinsic
def _fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), lambda context, builder, signature, args: builder.fma(*args)


@njit(cache=True)
def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """a * b + c in float32 or float64, rounded once."""
    result = np.empty_like(a)
    for i in range(len(a)):
        result[i] = _fused(a[i], b[i], c[i])
    return result


def directed(nearest: np.ndarray, error: np.ndarray, mode: str) -> np.ndarray:
    """Move a result one step if `error`, the exact value minus it, shows it on the wrong side."""
    if mode == "rn":
        return nearest
    if mode == "rz":
        is_wrong, towards = np.sign(error) * np.sign(nearest.astype(F64)) < 0, 0.0
    else:
        is_wrong, towards = (error < 0, -np.inf) if mode == "rm" else (error > 0, np.inf)
    return np.where(is_wrong, np.nextafter(nearest, np.array(towards, nearest.dtype)), nearest)


def narrow(wide: np.ndarray, dtype: np.dtype, mode: str = "rn") -> np.ndarray:
    """Round floating-point values to a narrower type."""
    if dtype is BF16 and wide.dtype is F64:
        # The cast goes through float32. Rounding that step to odd keeps it from rounding twice.
        truncated = narrow(wide, F32, "rz")
        wide = (truncated.view(U32) | (truncated != wide)).view(F32)
    nearest = wide.astype(dtype)
    return nearest if mode == "rn" else directed(nearest, wide - nearest.astype(wide.dtype), mode)


def rounded_fma(a: np.ndarray, b: np.ndarray, c: np.ndarray, mode: str) -> np.ndarray:
    """a * b + c for any type and mode, from its parts in float64 and their exact errors."""
    x, y, z = a.astype(F64), b.astype(F64), c.astype(F64)
    nearest = fma(a, b, c) if a.itemsize > 2 else narrow(fma(x, y, z), a.dtype)
    if mode == "rn":
        return nearest
    product = x * y
    total = product + z
    absorbed = total - product
    lost = (product - (total - absorbed)) + (z - absorbed) + fma(x, y, -product)
    return directed(nearest, (total - nearest) + np.nan_to_num(lost), mode)


def flush_to_zero(values: np.ndarray) -> np.ndarray:
    """Replace subnormal numbers by zeros of the same sign."""
    smallest = np.finfo(F32 if values.dtype is BF16 else values.dtype).tiny
    return values * (np.abs(values) >= smallest).astype(values.dtype)


def saturate(values: np.ndarray) -> np.ndarray:
    """Clamp to [0, 1]; NaN gives 0."""
    return np.fmin(np.fmax(values, 0), 1).astype(values.dtype)

"""Choosing rows by number, as in `images[order[:64]]`."""

from math import prod
from typing import Any

from pycnn.core import creation
from pycnn.core.elementwise import cast, compute
from pycnn.core.precision import precision
from pycnn.core.storage import run_checked
from pycnn.core.tape import record
from pycnn.core.tensor import Tensor
from pycnn.dtypes import FLOATS, INTEGERS, bool_, float64, int64
from pycnn.problems import Take


def rows_of(x: Tensor, index: Any) -> Tensor:
    """x[index], for a list, array or tensor of integers."""
    rows = index if isinstance(index, Tensor) else creation.tensor(index, device=x.device)
    if (rows.numel() and (rows.dtype not in INTEGERS or rows.dtype == bool_)) or not x.ndim:
        raise TypeError(
            f"Rows of {x.shape} cannot be chosen by {rows.dtype} values: they need integers. "
            "To select by a mask, use pycnn.where."
        )
    (length, *rest), count, width = x.shape, rows.numel(), prod(x.shape[1:])
    if count and not length:
        raise IndexError(f"A tensor of shape {x.shape} has no rows to choose.")
    flat = cast(rows, int64).to(x.device).reshape(count, 1)
    flat = compute("where", (flat < 0) & (flat >= -length), flat + length, flat)

    # Take moves floats, bit for bit. A row is contiguous in storage, whatever its own order.
    source = x.detach() if x.dtype in FLOATS else cast(x, int64)
    moved = source.dtype if x.dtype in FLOATS else float64
    indices = flat.expand(count, width).storage
    (taken,) = run_checked(Take(1, width, length, count, moved), x.device, source.storage, indices)
    result = cast(Tensor(taken, (count, *rest), source.dtype), x.dtype)
    result.storage.is_excerpt = True

    def backward(dy: Tensor) -> list[Tensor]:
        """A row chosen twice needs a sum, which a product with a 0/1 matrix does in fixed order."""
        choices = creation.arange(length, device=dy.device).reshape(length, 1) == flat.flatten()
        with precision("float32"):
            dx = cast(choices, dy.dtype) @ Tensor(dy.storage, (count, width), dy.dtype)
        return [Tensor(dx.storage, (length, *rest), dy.dtype)]

    record("index", result, (x,), backward)
    return result if rows.ndim == 1 else result.reshape(*rows.shape, *rest)

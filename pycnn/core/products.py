"""Convolution and its transpose, which are also the dense layer and the matrix product."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

from pycnn import core
from pycnn.core import layout
from pycnn.core.algorithms import resolve_algorithm
from pycnn.core.elementwise import cast
from pycnn.core.precision import arithmetic
from pycnn.core.primitives.convolution import Passes
from pycnn.core.primitives.views import repacked
from pycnn.core.storage import CACHED
from pycnn.problems import ConvShape, Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

dense_shape = lru_cache(CACHED)(ConvShape.dense)
_passes = lru_cache(CACHED)(Passes)


def convolve(
    op: str,
    shape: ConvShape,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    out: Shape,
    algorithm: str = "auto",
    order: Shape | None = None,
) -> Tensor:
    """The forward pass, as a tensor of shape `out`."""
    shapes = x.shape, w.shape, out
    passes = _passes(op, shape, shapes, arithmetic(op, x, w), resolve_algorithm(algorithm), order)
    x = cast(x, passes.dtype)
    if bias is None:
        return passes.conv[False].apply(x, w, None)[0]
    if bias.shape != (shape.k,):
        raise ValueError(f"{op}: the bias must have shape {(shape.k,)}, not {bias.shape}.")
    return passes.conv[True].apply(x, w, cast(bias, passes.real))[0]


def convolve_transposed(
    op: str,
    shape: ConvShape,
    x: Tensor,
    w: Tensor,
    out: Shape,
    algorithm: str = "auto",
    order: Shape | None = None,
) -> Tensor:
    """The input gradient of `shape`, as a forward pass that takes x for dy."""
    shapes = out, w.shape, x.shape
    passes = _passes(op, shape, shapes, arithmetic(op, x, w), resolve_algorithm(algorithm), order)
    return passes.dgrad(cast(x, passes.dtype), w)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = input, other
    if not isinstance(b, core.Tensor):
        raise TypeError(f"matmul: expected a tensor, not {type(b).__name__}.")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(
            f"matmul: {a.shape} and {b.shape} cannot be multiplied. The first needs as many "
            "columns as the second has rows."
        )
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if not a.numel() or not b.numel():
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2, dtype=a.dtype)
    if b.ndim > 2:
        return _batched(a, b)
    (inner, columns), rows = b.shape, prod(a.shape[:-1])
    if a.ndim > 2:
        return repacked(matmul(a.reshape(rows, inner), b), (*a.shape[:-1], columns))
    return convolve_transposed("matmul", dense_shape(rows, columns, inner), a, b, (rows, columns))


def _batched(a: Tensor, b: Tensor) -> Tensor:
    """Each pair of matrices is one group of a dense layer."""
    batch = layout.broadcast_shape("matmul", a.shape[:-2], b.shape[:-2])
    groups, rows, (inner, columns) = prod(batch), a.shape[-2], b.shape[-2:]
    a, b = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (a, b))
    product = convolve_transposed(
        "matmul",
        dense_shape(rows, groups * columns, groups * inner, groups),
        a.reshape(groups, rows, inner).transpose(0, 1),
        b.reshape(groups * inner, columns),
        (rows, groups, columns),
    )
    return repacked(product.transpose(0, 1), (*batch, rows, columns))


def _of_rank(op: str, rank: int, a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim == b.ndim == rank or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"{op}: {a.shape} and {b.shape} must have {rank} dimensions. Use matmul.")
    return matmul(a, b)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return _of_rank("dot", 1, input, tensor)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_rank("mm", 2, input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_rank("bmm", 3, input, mat2)

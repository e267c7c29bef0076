"""Convolution and its transpose, which are also the dense layer and the matrix product."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from pycnn.core import layout
from pycnn.core.elementwise import cast
from pycnn.core.precision import arithmetic, weights_as
from pycnn.core.storage import CACHED, run
from pycnn.core.tape import record
from pycnn.core.tensor import Tensor
from pycnn.dtypes import DType, accumulator
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Epilogue, Reduce, Shape


class _Passes(NamedTuple):
    forward: Conv
    dgrad: ConvDgrad
    wgrad: ConvWgrad
    bias_only: Reduce


@lru_cache(CACHED)
def _passes(shape: ConvShape, dtype: DType, tf32: bool, algorithm: str, bias: bool) -> _Passes:
    common = shape, dtype, algorithm, tf32
    return _Passes(
        Conv(*common, Epilogue(bias=bias)),
        ConvDgrad(*common),
        ConvWgrad(*common, bias=bias),
        Reduce(1, prod(shape.y[:3]), shape.k, dtype, "sum"),
    )


dense_shape = lru_cache(CACHED)(ConvShape.dense)


def convolve(
    op: str,
    shape: ConvShape,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    out: Shape,
    algorithm: str = "auto",
) -> Tensor:
    """The forward pass, as a tensor of shape `out`."""
    dtype, tf32 = arithmetic(op, x, w)
    passes = _passes(shape, dtype, tf32, algorithm, bias is not None)
    x, device, real = cast(x, dtype), x.device, accumulator(dtype)
    operands = [x.storage, weights_as(w, dtype)]
    if bias is not None:
        if bias.shape != (shape.k,):
            raise ValueError(f"{op}: the bias must have shape {(shape.k,)}, not {bias.shape}.")
        bias = cast(bias, real)
        operands.append(bias.storage)
    (y,) = run(passes.forward, device, *operands)

    images, weights = operands[:2]
    x_shape, w_shape, w_dtype = x.shape, w.shape, w.dtype
    wants_x, wants_w = x._requires_grad, w._requires_grad
    wants_bias = bias is not None and bias._requires_grad

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dw = None
        db = []
        if wants_w:
            found, *db = run(passes.wgrad, device, dy.storage, images)
            dw = cast(Tensor(found, w_shape, real), w_dtype)
        elif wants_bias:
            db = run(passes.bias_only, device, dy.storage)
        if wants_x:
            dx = Tensor(run(passes.dgrad, device, dy.storage, weights)[0], x_shape, dtype)
        return dx, dw, Tensor(db[0], (shape.k,), real) if wants_bias else None

    return record(op, Tensor(y, out, dtype), (x, w, bias), backward, (images, w.storage), shape)


def convolve_transposed(
    op: str, shape: ConvShape, x: Tensor, w: Tensor, out: Shape, algorithm: str = "auto"
) -> Tensor:
    """The input gradient of `shape`, as a forward pass that takes x for dy."""
    dtype, tf32 = arithmetic(op, x, w)
    passes = _passes(shape, dtype, tf32, algorithm, False)
    x, device = cast(x, dtype), x.device
    images, weights = x.storage, weights_as(w, dtype)
    (y,) = run(passes.dgrad, device, images, weights)
    x_shape, w_shape, w_dtype = x.shape, w.shape, w.dtype
    wants_x, wants_w = x._requires_grad, w._requires_grad

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dw = None
        if wants_w:
            (found,) = run(passes.wgrad, device, images, dy.storage)
            dw = cast(Tensor(found, w_shape, accumulator(dtype)), w_dtype)
        if wants_x:
            dx = Tensor(run(passes.forward, device, dy.storage, weights)[0], x_shape, dtype)
        return dx, dw

    return record(op, Tensor(y, out, dtype), (x, w), backward, (images, w.storage), shape)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = input, other
    if not isinstance(b, Tensor):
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
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    if b.ndim > 2:
        return _batched(a, b)
    (inner, columns), rows = b.shape, prod(a.shape[:-1])
    if a.ndim > 2:
        return matmul(a.reshape(rows, inner), b).reshape(*a.shape[:-1], columns)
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
    result = product.transpose(0, 1).reshape(*batch, rows, columns)
    result.storage.origin = None
    return result

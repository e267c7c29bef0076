"""Elementwise ops with broadcasting and PyTorch's type promotion, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from ml_dtypes import finfo

from pycnn.core import layout
from pycnn.core.context import context
from pycnn.core.storage import CACHED, run
from pycnn.core.tape import Node, tracks
from pycnn.core.tensor import Tensor
from pycnn.dtypes import FLOATS, HALVES, INTEGERS, DType, bool_, float32, int64
from pycnn.problems import Map, Shape
from pycnn.problems.elementwise import INTEGER_OPS

Value: TypeAlias = Tensor | float
# All that decides a problem about an argument: a tensor's shape and dtype, or a number itself.
_Form: TypeAlias = tuple[Shape, DType] | float

_COMPARISONS = ("eq", "ne", "lt", "le")


def compute(op: str, *args: Value, dtype: DType | None = None, out: Tensor | None = None) -> Tensor:
    """The op without any history. It is stored as `dtype`, or in `out`, if either is given."""
    storages = []
    forms: list[_Form] = []
    for arg in args:
        if isinstance(arg, Tensor):
            storages.append(arg.storage)
            forms.append((arg.shape, arg.dtype))
        else:
            forms.append(arg if type(arg) in (int, float) else _number(arg))
    if out is not None:
        run(_planned(op, out.shape, out.dtype, *forms)[0], out.device, *storages, out.storage)
        return out
    if not storages:
        raise TypeError(f"{op}: at least one argument must be a tensor.")
    problem, shape = _planned(op, None, dtype, *forms)
    return Tensor(run(problem, storages[0].device, *storages)[0], shape, problem.result.dtype)


def _number(value: Any) -> float:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(
            f"Expected a tensor or a number, not {type(value).__name__}. "
            "Make a tensor of it with pycnn.tensor."
        )
    return value


@lru_cache(4 * CACHED, typed=True)
def _planned(
    op: str, target: Shape | None, dtype: DType | None, *forms: _Form
) -> tuple[Map, Shape]:
    shapes = [form[0] for form in forms if isinstance(form, tuple)]
    shape = layout.broadcast_shape(op, *shapes, *([] if target is None else [target]))
    if target is not None and shape != target:
        raise ValueError(f"{op}: a result of shape {shape} does not fit in place in {target}.")
    natural = _result_type(op, forms)
    if dtype is None:
        dtype = natural
    elif op != "copy" and natural in FLOATS and dtype not in FLOATS:
        raise TypeError(f"{op}: a {natural} result cannot be stored in place as {dtype}.")
    args = [
        layout.broadcast_view(*form, shape) if isinstance(form, tuple) else float(form)
        for form in forms
    ]
    return Map.strided(op, shape, args, layout.view_of(shape, dtype)), shape


def _result_type(op: str, forms: tuple[_Form, ...]) -> DType:
    if op in _COMPARISONS:
        return bool_
    dtype = promoted(forms[1:] if op == "where" else forms)
    return float32 if dtype in INTEGERS and op not in INTEGER_OPS else dtype


def promoted(forms: tuple[_Form, ...]) -> DType:
    """The highest kind wins (bool, integer, float). Within it arrays outrank scalars."""

    def ranked(form: _Form) -> tuple[tuple[int, int], DType]:
        if isinstance(form, tuple):
            dtype, standing = form[1], 2 if form[0] else 1
        else:
            whole = bool_ if isinstance(form, bool) else int64
            dtype, standing = float32 if isinstance(form, float) else whole, 0
        return ((dtype != bool_) + (dtype in FLOATS), standing), dtype

    ranks = [ranked(form) for form in forms]
    top = max(rank for rank, _ in ranks)
    leading = {dtype for rank, dtype in ranks if rank == top}
    if leading >= set(HALVES):
        leading = leading - set(HALVES) | {float32}
    return np.result_type(*leading)


def _power_grad(dy: Tensor, a: Tensor, b: Value) -> Tensor:
    return compute("where", b == 0, 0.0, dy * b * compute("pow", a, b - 1))


def _exponent_grad(dy: Tensor, a: Value, y: Tensor) -> Tensor:
    log = a.log() if isinstance(a, Tensor) else math.log(a) if a > 0 else math.nan
    return compute("where", a == 0, 0.0, dy * y * log)


def _winner_grad(dy: Tensor, low: Value, high: Value) -> Tensor:
    """dy unless `high` is below `low`; a tie gives each side half."""
    share = compute("where", compute("eq", low, high), dy * 0.5, dy)
    return compute("where", compute("lt", high, low), 0.0, share)


# The gradient of each argument of an op. The names of a function's parameters after dy say what
# must be saved for it: the arguments a, b and c, or the result y.
_PARTIALS: dict[str, tuple[Callable[..., Tensor] | None, ...]] = {
    "copy": (lambda dy: dy,),
    "neg": (lambda dy: -dy,),
    "abs": (lambda dy, a: dy * a.sign(),),
    "sign": (lambda dy: compute("where", False, dy, 0.0),),
    "exp": (lambda dy, y: dy * y,),
    "log": (lambda dy, a: dy / a,),
    "sqrt": (lambda dy, y: dy / (y * 2),),
    "relu": (lambda dy, y: compute("relu_grad", dy, y),),
    "relu6": (lambda dy, y: compute("relu6_grad", dy, y),),
    "tanh": (lambda dy, y: compute("tanh_grad", dy, y),),
    "sigmoid": (lambda dy, y: compute("sigmoid_grad", dy, y),),
    "gelu": (lambda dy, a: compute("gelu_grad", dy, a),),
    "gelu_tanh": (lambda dy, a: compute("gelu_tanh_grad", dy, a),),
    "leaky_relu": (lambda dy, a, b: compute("leaky_relu_grad", dy, a, b), None),
    "add": (lambda dy: dy, lambda dy: dy),
    "sub": (lambda dy: dy, lambda dy: -dy),
    "mul": (lambda dy, b: dy * b, lambda dy, a: dy * a),
    "div": (lambda dy, b: dy / b, lambda dy, b, y: -dy * y / b),
    "pow": (_power_grad, _exponent_grad),
    "maximum": (lambda dy, a, b: _winner_grad(dy, b, a), lambda dy, a, b: _winner_grad(dy, a, b)),
    "minimum": (lambda dy, a, b: _winner_grad(dy, a, b), lambda dy, a, b: _winner_grad(dy, b, a)),
    "bce": (lambda dy, a, b: compute("bce_grad", dy, a, b), lambda dy, a: -dy * a),
    "where": (
        None,
        lambda dy, a: compute("where", a, dy, 0.0),
        lambda dy, a: compute("where", a, 0.0, dy),
    ),
}


def _places(partial: Callable[..., Tensor]) -> list[int]:
    """Where the values that a partial needs lie in (*arguments, result)."""
    names = partial.__code__.co_varnames[1 : partial.__code__.co_argcount]
    return [-1 if name == "y" else "abc".index(name) for name in names]


_NEEDS = {partial: _places(partial) for row in _PARTIALS.values() for partial in row if partial}


def apply(op: str, *args: Value, dtype: DType | None = None) -> Tensor:
    result = compute(op, *args, dtype=dtype)
    if context.recorder is not None:
        context.recorder.note(op, result, args, result.dtype)
    if not tracks(*args) or result.dtype not in FLOATS:
        return result
    values, sources, pulls, saved = (*args, result), [], [], []
    for arg, partial in zip(args, _PARTIALS[op], strict=True):
        if partial and isinstance(arg, Tensor) and arg._requires_grad:
            needed = []
            for place in _NEEDS[partial]:
                if isinstance(value := values[place], Tensor):
                    saved.append(value.storage)
                    value = Tensor(value.storage, value.shape, value.dtype)
                needed.append(value)
            sources.append(arg.grad_fn or arg)
            pulls.append((partial, needed, arg.shape, arg.dtype))

    def backward(dy: Tensor) -> Iterator[Tensor]:
        for partial, needed, shape, dtype in pulls:
            dx = partial(dy, *needed)
            yield cast(dx if dx.shape == shape else dx.sum_to_size(shape), dtype)

    result.grad_fn, result._requires_grad = Node(op, sources, backward, saved), True
    return result


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else apply("copy", x, dtype=dtype)


def apply_in_place(op: str, x: Tensor, *args: Value) -> Tensor:
    """x = op(*args), where x may be among the arguments."""
    if not tracks(x, *args):
        return compute(op, *args, out=x)
    return supersede(x, lambda: apply(op, *args, dtype=x.dtype))


def supersede(x: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """Changes a tensor within a graph, by giving it the storage and history of a new one."""
    if x.requires_grad and x.grad_fn is None:
        raise RuntimeError(
            "A leaf that requires a gradient cannot be changed in place while gradients are "
            "tracked. Do it under pycnn.no_grad()."
        )
    x.storage.version += 1  # what saved the old value is now stale; `make` itself is not
    result = make()
    if result.shape != x.shape:
        raise ValueError(f"A result of shape {result.shape} does not fit in place in {x.shape}.")
    x.storage, x.grad_fn, x._requires_grad = result.storage, result.grad_fn, result.requires_grad
    return x


def power(base: Tensor, exponent: Value) -> Tensor:
    """Squares, and whole powers of integers, are exact products."""
    if type(exponent) is int and (exponent == 2 or (exponent > 0 and base.dtype in INTEGERS)):
        result = base if exponent > 1 else base.clone()
        for _ in range(exponent - 1):
            result = result * base
        return result
    return apply("pow", base, exponent)


def rounded(x: Tensor) -> Tensor:
    """Halves go to even. From `whole` on, floats have no fraction, so a sum with it rounds."""
    if x.dtype not in FLOATS:
        return x.clone()
    size, whole = x.detach().abs(), 2.0 ** finfo(x.dtype).nmant
    return x.sign() * where(size < whole, size + whole - whole, size)


def where(condition: Tensor, input: Value, other: Value) -> Tensor:
    if condition.dtype != bool_:
        raise TypeError(f"where: the condition must be bool, not {condition.dtype}.")
    return apply("where", condition, input, other)


def logical(op: str, *args: Value) -> Tensor:
    for arg in args:
        if not (arg.dtype == bool_ if isinstance(arg, Tensor) else isinstance(arg, bool)):
            raise TypeError("The operators &, |, ^ and ~ apply to bool tensors only.")
    return compute(op, *args)

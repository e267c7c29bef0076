"""Running a `Map` on tensors: broadcasting, PyTorch's type promotion, and views as they lie."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pycnn import core
from pycnn.core import layout, views
from pycnn.core.layout import Layout
from pycnn.core.storage import CACHED, Storage, run
from pycnn.dtypes import FLOATS, HALVES, INTEGERS, DType, bool_, float32, int64
from pycnn.problems import Map, Shape, View
from pycnn.problems.expression import COMPARISONS, INTEGER_OPS

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

Value: TypeAlias = "Tensor | float"
# All that decides a problem about an argument: a tensor's shape, dtype and layout, or a number.
_Array: TypeAlias = tuple[Shape, DType, Layout | None]
_Form: TypeAlias = _Array | float


def compute(op: str, *args: Value, dtype: DType | None = None, out: Tensor | None = None) -> Tensor:
    """The op without any history. It is stored as `dtype`, or in `out`, if either is given."""
    if out is not None and out.layout is not None and _are_flattened_alike(out, args):
        whole = [_whole(arg) if isinstance(arg, core.Tensor) and arg.shape else arg for arg in args]
        compute(op, *whole, out=_whole(out))
        return out
    storages = []
    forms: list[_Form] = []
    for arg in args:
        if isinstance(arg, core.Tensor):
            if out is not None and arg is not out and _overlaps(arg, out):
                arg = compute("copy", arg)
            storages.append(arg.root if arg.layout is None or arg.layout.strided else arg.storage)
            forms.append((arg.shape, arg.dtype, arg.layout))
        else:
            forms.append(arg if type(arg) in (int, float) else number(arg))
    if out is not None:
        _store(op, out, storages, forms)
        return out
    if not storages:
        raise TypeError(f"{op}: at least one argument must be a tensor.")
    problem, shape, place = _planned(op, None, dtype, *forms)
    (storage,) = run(problem, storages[0].device, *storages)
    return core.Tensor(storage, shape, problem.result.dtype, place)


def _are_flattened_alike(out: Tensor, args: Sequence[Value]) -> bool:
    """Whether the op can be done on whole storages, though no strides describe its views."""
    place = out.layout
    if place is None or place.strided or not place.fills:
        return False
    return all(not isinstance(x, core.Tensor) or not x.shape or x.layout == place for x in args)


def _whole(x: Tensor) -> Tensor:
    return core.Tensor(x.root, (x.numel(),), x.dtype)


def _store(op: str, out: Tensor, storages: list[Storage], forms: list[_Form]) -> None:
    shape, dtype, place = out.shape, out.dtype, out.layout
    if place is not None and place.repeats:
        if storages:
            raise RuntimeError(f"This tensor cannot be changed in place. {views.REPEATS}")
        place = Layout(place.own.distinct(), place.root)  # a fill has one value for them all
        shape = place.own.shape
    problem = _planned(op, (shape, dtype, place), dtype, *forms)[0]
    if place is None or place.strided:
        run(problem, out.device, *storages, out.root)
    else:
        views.copy_in(run(problem, out.device, *storages)[0], out.root, place, dtype)


def _overlaps(arg: Tensor, out: Tensor) -> bool:
    """Whether writing an element of `out` could change another element of `arg`."""
    if arg.root is out.root:
        return (arg.shape, arg.layout) != (out.shape, out.layout)
    return may_share(arg, out)


def may_share(a: Tensor, b: Tensor) -> bool:
    return a.root is b.root or bool(a.root.sharers and b.root.sharers)


def number(value: Any) -> float:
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
    op: str, target: _Array | None, dtype: DType | None, *forms: _Form
) -> tuple[Map, Shape, Layout | None]:
    arrays = [form for form in (*forms, target) if isinstance(form, tuple)]
    shape = layout.broadcast_shape(op, *(form[0] for form in arrays))
    if target is not None and shape != target[0]:
        raise ValueError(f"{op}: a result of shape {shape} does not fit in place in {target[0]}.")
    common = promoted(forms[1:] if op == "where" else forms)
    if common == bool_ and op in ("sub", "neg"):
        raise TypeError(f"{op}: bool tensors have no minus. Use ~ or ^, or convert them.")
    natural = float32 if common in INTEGERS and op not in INTEGER_OPS else common
    natural = bool_ if op in COMPARISONS else natural
    if dtype is None:
        dtype = natural
    elif op != "copy" and _kind(natural) > _kind(dtype):
        raise TypeError(f"{op}: a {natural} result cannot be stored in place as {dtype}.")
    if op == "copy" and not isinstance(forms[0], tuple):
        require_fit(forms[0], dtype)
    args = [
        _view(form, len(shape)) if isinstance(form, tuple) else _constant(op, form, common)
        for form in forms
    ]
    place = None if target else layout.of_result(shape, [(form[0], form[2]) for form in arrays])
    problem = Map.strided(op, shape, args, _view(target or (shape, dtype, place), len(shape)))
    return problem, shape, place


def _view(form: _Array, rank: int) -> View:
    shape, dtype, place = form
    if place is None or place.strided is None:
        size, strides, offset = prod(shape), layout.stored_strides(shape), 0
    else:
        size, (_, strides, offset) = place.size, place.strided
    return View(dtype, size, layout.broadcast_strides(shape, strides, rank), offset)


def _constant(op: str, value: float, common: DType) -> float:
    """PyTorch compares with a number only after converting it to the tensor's type."""
    if op in (*COMPARISONS, "maximum", "minimum"):
        with np.errstate(over="ignore"):
            value = np.array(value).astype(common).item()
    return value if float(value) != value else float(value)  # a large integer stays exact


def require_fit(value: float, dtype: DType) -> None:
    """Of a number that is to be stored. As in PyTorch, a small negative one wraps in uint8."""
    if dtype in INTEGERS and dtype != bool_:
        limits = np.iinfo(dtype)
        if not (limits.min or -limits.max) <= value <= limits.max:
            raise OverflowError(f"The number {value} does not fit in {dtype}.")


def _kind(dtype: DType) -> int:
    return (dtype != bool_) + (dtype in FLOATS)


def promoted(forms: Sequence[Any]) -> DType:
    """The highest kind wins (bool, integer, float). Within it arrays outrank scalars."""

    def ranked(form: Any) -> tuple[tuple[int, int], DType]:
        if isinstance(form, tuple):
            dtype, standing = form[1], 2 if form[0] else 1
        else:
            whole = bool_ if isinstance(form, bool) else int64
            dtype, standing = float32 if isinstance(form, float) else whole, 0
        return (_kind(dtype), standing), dtype

    ranks = [ranked(form) for form in forms]
    top = max(rank for rank, _ in ranks)
    leading = {dtype for rank, dtype in ranks if rank == top}
    if leading >= set(HALVES):
        leading = leading - set(HALVES) | {float32}
    return np.result_type(*leading)


def result_type(*values: Any) -> DType:
    """The type of the sum of these tensors and numbers."""
    return promoted([(x.shape, x.dtype) if hasattr(x, "dtype") else x for x in values])

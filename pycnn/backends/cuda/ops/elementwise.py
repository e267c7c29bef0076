"""Plans for Map: kernels/cuda/map.cu."""

from dataclasses import replace
from math import prod
from typing import Any

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.expression import definitions
from pycnn.backends.cuda.launch import Launch, Plan, cpp
from pycnn.backends.cuda.ops.base import flat, in_turn, launch, pack_width, plan
from pycnn.backends.plan import Pointer, ceil_div, pointer_to
from pycnn.dtypes import int64
from pycnn.problems import Map, View

_SQUARE = 64
# A thinner matrix would leave most of a square empty, and its few runs already use whole sectors.
_MIN_TRANSPOSE_SIDE = 12


@plan.register
def _map(problem: Map, arch: Arch) -> Plan:
    merged = Map.strided(problem.op, problem.shape, problem.args, *problem.results)
    problem = replace(merged, checked=problem.checked)
    views = list(problem.views.values())
    index = arch.index_type(prod(problem.shape), *(view.size for view in views))
    transposed = _as_transpose(problem)
    return in_turn(_transpose(transposed, index) if transposed else _general(problem, views, index))


def _view(name: str, view: View) -> tuple[Any, ...]:
    return Pointer(name, view.offset if view.size else 0), view.strides


def _general(problem: Map, views: list[View], index: str) -> Launch:
    shape, real, rank = problem.shape, problem.arithmetic, len(problem.shape)
    streamed = [view for view in views if view.strides[-1] != 0]
    width = 1
    if all(view.strides[-1] == 1 for view in (*problem.results, *streamed)):
        starts = [step for view in streamed for step in (view.offset, *view.strides[:-1])]
        widest = max((view.dtype for view in streamed), key=lambda dtype: dtype.itemsize)
        width = pack_width(widest, *starts, shape[-1] if rank > 1 else 0)
    types: list[Any] = []
    args: list[Any] = []
    for position, arg in enumerate(problem.args):
        if isinstance(arg, View):
            types.append(f"View<const {cpp(arg.dtype)}, {index}, {rank}>")
            args.append(_view(f"x{position}", arg))
        else:
            types.append(real)
            args.append(int(arg) if real == int64 else float(arg))
    for name, view in zip(problem.result_names, problem.results, strict=True):
        types.append(f"View<{cpp(view.dtype)}, {index}, {rank}>")
        args.append(_view(name, view))
    return flat(
        "map:map",
        (real, width, problem.checked, len(problem.results), index, rank, *types),
        (prod(shape), shape, pointer_to(problem, "fault"), *args),
        ceil_div(prod(shape), width),
        definitions(problem.op),
    )


def _as_transpose(problem: Map) -> Map | None:
    """A copy that turns matrices over, with the dimension in which x is dense put last but one."""
    y, shape = problem.result, problem.shape
    if problem.op != "copy" or problem.checked or not isinstance(x := problem.args[0], View):
        return None
    if y.strides[-1] != 1 or x.strides[-1] in (0, 1) or 1 not in x.strides:
        return None
    row, column = x.strides.index(1), len(shape) - 1
    if min(shape[row], shape[column]) < _MIN_TRANSPOSE_SIDE:
        return None

    def reordered(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:row], *values[row + 1 : column], values[row], values[column])

    x, y = (view._replace(strides=reordered(view.strides)) for view in (x, y))
    return replace(problem, shape=reordered(shape), args=(x,), result=y)


def _transpose(problem: Map, index: str) -> Launch:
    x, y, (*batch, rows, columns) = problem.args[0], problem.result, problem.shape
    assert isinstance(x, View)
    read = pack_width(x.dtype, rows, x.offset, *x.strides[:-2], x.strides[-1])
    written = pack_width(y.dtype, columns, y.offset, *y.strides[:-1])
    return launch(
        "map:transpose",
        (problem.arithmetic, read, written, x.dtype, y.dtype, index, len(problem.shape)),
        (problem.shape, _view("y", y), _view("x0", x)),
        (prod(batch) * ceil_div(rows, _SQUARE) * ceil_div(columns, _SQUARE),),
    )

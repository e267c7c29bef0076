"""The rules that make one Map of a chain of them.

Each value is still rounded to the type that it would have been stored in, so the results are those
of the separate Maps.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pycnn.compile.graph import Buffer, Graph, Step
from pycnn.dtypes import HALVES, DType, bool_, float32
from pycnn.problems import Map, Shape, View
from pycnn.problems.elementwise import MAX_ARGS, MAX_RANK, MAX_RESULTS
from pycnn.problems.expression import COMPARISONS, MAX_SIZE, Builder, name_of, parse

# Gives a view's strides over the dimensions of a joined Map.
Move = Callable[[View], View]
# The result of each fits any float type that its first argument fits.
_KEEPING_DIGITS = ("neg", "abs", "relu", "relu6", "relu_grad", "relu6_grad")


class Access(NamedTuple):
    buffer: Buffer
    view: View


class Joined(NamedTuple):
    problem: Map
    buffers: dict[str, Buffer]


def join_with_reader(graph: Graph, first: Step) -> None:
    """A Map's only reader works the result out itself."""
    if isinstance(first.problem, Map) and len(set(first["y"].readers)) == 1:
        recompute(graph, first)


def recompute(graph: Graph, first: Step) -> None:
    """The Maps that read a Map's result work it out themselves, unless that moves more bytes.

    So a gradient works out an activation's intermediate values again, rather than keep them.
    """
    if not isinstance(first.problem, Map) or first.problem.others:
        return
    readers = list(dict.fromkeys(first["y"].readers))
    if graph.sole_maker(first["y"], *readers) is not first:
        return
    joins = []
    for reader in readers:
        if not isinstance(reader.problem, Map) or not graph.can_repeat(first, reader):
            return
        if (joined := _joined(first, reader, kept=[])) is None:
            return
        joins.append(joined)
    if _traffic(joins) <= _traffic((first, *readers)):
        graph.remove(first)
        for reader, joined in zip(readers, joins, strict=True):
            graph.replace(reader, *joined)


def join_with_results(graph: Graph, second: Step) -> None:
    """A Map also stores the results of one before it, which it then need not read."""
    if not isinstance(second.problem, Map):
        return
    written = [second[name] for name in second.problem.result_names]
    for first in _latest_writers(second):
        if not isinstance(first.problem, Map) or first.problem.checked != second.problem.checked:
            continue
        if not graph.can_delay(first, second, overwriting=True):
            continue
        replaced = written if _covers(second.problem) else []
        kept = [
            name
            for name in first.problem.result_names
            if first[name] not in replaced and graph.matters(first[name], second)
        ]
        if joined := _joined(first, second, kept):
            graph.remove(first)
            return join_with_results(graph, graph.replace(second, *joined))


def _latest_writers(step: Step) -> list[Step]:
    """Of what a step reads, the latest first."""
    found = set()
    for operand, buffer in step.operands():
        earlier = [writer for writer in buffer.writers if writer.at < step.at]
        if operand.access == "read" and earlier:
            found.add(max(earlier, key=lambda writer: writer.at))
    return sorted(found, key=lambda writer: -writer.at)


def _traffic(maps: Iterable[Step | Joined]) -> int:
    return sum(
        view.dtype.itemsize
        * prod(
            size for size, stride in zip(each.problem.shape, view.strides, strict=True) if stride
        )
        for each in maps
        for _, view, _ in {(each.buffers[n], v, n[0]) for n, v in each.problem.views.items()}
    )


def _covers(problem: Map) -> bool:
    return all(prod(problem.shape) == view.size for view in problem.results)


def _joined(first: Step, second: Step, kept: list[str]) -> Joined | None:
    """The second Map, with the first inside it. `kept` names the first's results to store."""
    early: Map = first.problem
    late: Map = second.problem
    made = {first[name]: name for name in early.result_names}
    links = [
        (early.views[made[second[name]]], view)
        for name, view in late.views.items()
        if name[0] == "x" and second[name] in made
    ]
    arithmetics = {each.arithmetic for each in (early, late) if not _is_logic(each)}
    if len(arithmetics) > 1 or not _covers(early) or 0 in (*early.shape, *late.shape):
        return None
    if not (common := _common_dimensions(early, late, links, whole=bool(kept))):
        return None
    shape, move_early, move_late = common
    builder, arithmetic = Builder(), next(iter(arithmetics), early.arithmetic)
    inputs: dict[Access, str] = {}

    def inline(step: Step, move: Move, known: dict[Buffer, str | None]) -> list[str]:
        names = []
        for at, arg in enumerate(step.problem.args):
            if not isinstance(arg, View):
                names.append(name_of(arg))
            elif (name := known.get(buffer := step[f"x{at}"])) is not None:
                names.append(name)
            else:
                names.append(inputs.setdefault(Access(buffer, move(arg)), f"x{len(inputs)}"))
        return builder.inline(step.problem.op, *names)

    values = dict(zip(early.result_names, inline(first, move_early, {}), strict=True))
    types = {name: access.view.dtype for access, name in inputs.items()}
    stored = {
        buffer: _as_stored(builder, values[name], early.views[name].dtype, arithmetic, types)
        for buffer, name in made.items()
    }
    if None in stored.values():
        return None
    found = [*inline(second, move_late, stored), *(values[name] for name in kept)]
    outputs = [Access(second[name], move_late(late.views[name])) for name in late.result_names]
    outputs += [Access(first[name], move_early(early.views[name])) for name in kept]
    text = builder.text(
        *(
            builder.without(f"round_{output.view.dtype}", value)
            for output, value in zip(outputs, found, strict=True)
        )
    )
    if not _fits(text, shape, list(inputs), outputs):
        return None
    args, results = ([access.view for access in each] for each in (inputs, outputs))
    problem = replace(Map.strided(text, shape, args, *results), checked=late.checked)
    if arithmetics - {problem.arithmetic} or _slows_a_transpose(early, late, problem):
        return None
    buffers = {name: access.buffer for access, name in inputs.items()}
    buffers |= zip(problem.result_names, (access.buffer for access in outputs), strict=True)
    return Joined(problem, second.buffers | buffers)


def _is_logic(problem: Map) -> bool:
    """Work on bools alone, which any arithmetic does alike."""
    return all(view.dtype == bool_ for view in problem.views.values())


def _as_stored(
    builder: Builder, value: str, dtype: DType, arithmetic: DType, types: dict[str, DType]
) -> str | None:
    """The value as it would be read back; None if no op does that. `types` are the inputs'."""
    if dtype == bool_:
        return value if builder.op_of(value) in COMPARISONS else builder.apply("ne", value, "0.0")
    if dtype in HALVES and arithmetic == float32:
        source = value
        while (op := builder.op_of(source)) in _KEEPING_DIGITS:
            source = builder.without(op, source)
        fits = op == f"round_{dtype}" or (source in types and types[source] == dtype)
        return value if fits else builder.apply(f"round_{dtype}", value)
    return value if dtype == arithmetic else None


def _fits(text: str, shape: Shape, inputs: list[Access], outputs: list[Access]) -> bool:
    parsed, written = parse(text), dict(outputs)
    return (
        parsed.size <= MAX_SIZE
        and parsed.arity == len(inputs) <= MAX_ARGS
        and len(written) == len(outputs) <= MAX_RESULTS
        and len(shape) <= MAX_RANK
        and all(written.get(buffer, view) == view for buffer, view in inputs)
    )


def _slows_a_transpose(early: Map, late: Map, joined: Map) -> bool:
    """A copy that turns its data over has a kernel of its own, which moves whole cache lines."""

    def turns(problem: Map) -> bool:
        return any(view.strides[-1] not in (0, 1) for view in problem.views.values())

    copies = any(each.op == "copy" and turns(each) for each in (early, late))
    return copies and joined.op != "copy" and turns(joined)


def _common_dimensions(
    early: Map, late: Map, links: list[tuple[View, View]], whole: bool
) -> tuple[Shape, Move, Move] | None:
    """Dimensions over which the early Map makes each element just where the late one reads it."""
    written, read = links[0]
    if any(a.dtype != b.dtype or a[1:] != written[1:] or b[1:] != read[1:] for a, b in links):
        return None
    made, used = _dense_steps(early.shape, written), _dense_steps(late.shape, read)
    if made and used and written.size == read.size:
        cuts = sorted({*made, *used, written.size})
        if all(outer % inner == 0 for inner, outer in pairwise(cuts)):
            shape = tuple(outer // inner for inner, outer in pairwise(cuts))
            return shape, _refining(made, cuts[:-1]), _refining(used, cuts[:-1])
    # Under a broadcast the early Map would run many times over, which only a cast can afford.
    affordable = early.op == "copy" or prod(late.shape) <= written.size
    if whole or not affordable or made != {1: 0} or len(early.shape) > 1:
        return None

    def through(view: View) -> View:
        (step,) = view.strides
        strides = tuple(step * stride for stride in read.strides)
        return view._replace(strides=strides, offset=view.offset + step * read.offset)

    return late.shape, through, lambda view: view


def _dense_steps(shape: Shape, view: View) -> dict[int, int] | None:
    """The dimension that has each stride, if the view visits each element of its buffer once."""
    steps, reached = {}, 1
    for dim in sorted(range(len(shape)), key=view.strides.__getitem__):
        if view.strides[dim] != reached:
            return None
        steps[reached], reached = dim, reached * shape[dim]
    return steps if reached == view.size and not view.offset else None


def _refining(steps: dict[int, int], cuts: list[int]) -> Move:
    """To dimensions whose strides in the linking buffer are the cuts."""
    within = [max(step for step in steps if step <= cut) for cut in cuts]
    pieces = [(steps[step], cut // step) for step, cut in zip(within, cuts, strict=True)]
    return lambda view: view._replace(strides=tuple(view.strides[dim] * n for dim, n in pieces))

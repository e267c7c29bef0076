"""Rules for a GPU, where a small copy costs a whole launch: its neighbour does it in passing."""

from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import attrgetter

from pycnn.compile.graph import Graph, Step
from pycnn.dtypes import FLOATS
from pycnn.problems import Conv, ConvDgrad, CrossEntropy, Draw, Map, Problem
from pycnn.problems.fusion import transposition
from pycnn.problems.random import Cast

# A transposed store takes a memory transaction for each element. Beyond this many, that costs more
# than the launch which it saves.
_MAX_SCATTERED = 2**19
_MAX_KEYS = 64


def store_transposed(graph: Graph, copy: Step) -> None:
    """A convolution stores its result in Flatten's order, and a gradient in the images' own."""
    problem = copy.problem
    if not isinstance(problem, Map) or len(problem.shape) < 2:
        return
    (cols, rows), result = problem.shape[-2:], problem.result
    if not 0 < result.size <= _MAX_SCATTERED:
        return
    if problem != transposition(result.size, rows, cols, result.dtype):
        return
    first = graph.sole_maker(copy["x0"], copy)
    if first is None or not isinstance(first.problem, Conv | ConvDgrad) or first.problem.transposed:
        return
    if first[name := first.problem.outputs[0].name] is copy["x0"]:
        _absorb(graph, first, name, copy, transposed=(rows, cols))


def narrow_loss_gradient(graph: Graph, cast: Step) -> None:
    """Cross-entropy stores its gradient in the type of its 16-bit input."""
    if not _as_cast(cast.problem):
        return
    loss = graph.sole_maker(cast["x0"], cast)
    if loss is None or not isinstance(loss.problem, CrossEntropy) or loss["dx"] is not cast["x0"]:
        return
    if cast.problem.result.dtype == loss.problem.dtype:
        _absorb(graph, loss, "dx", cast, narrow=True)


def draw_together(graph: Graph) -> None:
    """A generator's keys are all drawn at the start, in the launch that casts an input."""
    for generator in dict.fromkeys(s["generator"] for s in graph if isinstance(s.problem, Draw)):
        users = sorted({*generator.readers, *generator.writers}, key=attrgetter("at"))
        draws = list(takewhile(partial(_can_draw_first, graph), users[:_MAX_KEYS]))
        cast = next((step for step in graph if _casts_an_input(graph, step)), None)
        merged = [*draws, cast] if cast else draws
        if len(merged) < 2:
            continue
        problem = Draw(len(draws), _as_cast(cast.problem) if cast else None)
        keys = {name: draw["key"] for name, draw in zip(problem.keys, draws, strict=True)}
        for step in merged:
            graph.remove(step)
        graph.insert(0, problem, keys | {"generator": generator} | (cast.buffers if cast else {}))


def _can_draw_first(graph: Graph, step: Step) -> bool:
    return (
        step.problem == Draw() and step.at < graph.backward_from and bool(graph.maker(step["key"]))
    )


def _casts_an_input(graph: Graph, step: Step) -> bool:
    if step.at >= graph.backward_from or not _as_cast(step.problem):
        return False
    return not step["x0"].writers and graph.maker(step["y"]) is step


def _as_cast(problem: Problem) -> Cast | None:
    """The problem, if all that it does is to copy a whole buffer of floats to floats."""
    if not isinstance(problem, Map) or len(problem.operands) != 2:
        return None
    x, y = problem.operands
    cast = Cast(y.size, x.dtype, y.dtype)
    return cast if {x.dtype, y.dtype} <= {*FLOATS} and problem == Map.dense("copy", *cast) else None


def _absorb(graph: Graph, first: Step, name: str, copy: Step, **fields: object) -> None:
    """The first step, with those fields, writes the copy's result as its operand of that name."""
    if graph.maker(copy["y"]) and not graph.are_apart(first, copy):
        graph.remove(copy)
        graph.replace(first, replace(first.problem, **fields), first.buffers | {name: copy["y"]})


def absorb_copies(graph: Graph) -> None:
    for rule in (store_transposed, narrow_loss_gradient):
        for step in graph:
            rule(graph, step)
    draw_together(graph)

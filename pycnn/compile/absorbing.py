"""Rules for a GPU, where a small copy costs a whole launch: its neighbour does it in passing."""

from dataclasses import replace

from pycnn.compile.graph import Graph, Step
from pycnn.problems import Conv, ConvDgrad, CrossEntropy, Map
from pycnn.problems.fusion import transposition

# A transposed store takes a memory transaction for each element. Beyond this many, that costs more
# than the launch which it saves.
_MAX_SCATTERED = 2**19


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
    if not isinstance(cast.problem, Map) or "x0" not in cast.buffers:
        return
    loss = graph.sole_maker(cast["x0"], cast)
    if loss is None or not isinstance(loss.problem, CrossEntropy) or loss["dx"] is not cast["x0"]:
        return
    dx = loss.problem.operand("dx")
    if cast.problem == Map.dense("copy", dx.size, dx.dtype, loss.problem.dtype):
        _absorb(graph, loss, "dx", cast, narrow=True)


def _absorb(graph: Graph, first: Step, name: str, copy: Step, **fields: object) -> None:
    """The first step, with those fields, writes the copy's result as its operand of that name."""
    if graph.maker(copy["y"]) and not graph.are_apart(first, copy):
        graph.remove(copy)
        graph.replace(first, replace(first.problem, **fields), first.buffers | {name: copy["y"]})


def absorb_copies(graph: Graph) -> None:
    for rule in (store_transposed, narrow_loss_gradient):
        for step in graph:
            rule(graph, step)

"""What lets a GPU run a program's steps side by side: an early update, and room in the arena."""

from bisect import bisect_right
from itertools import accumulate

from pycnn.backends.order import ancestors
from pycnn.compile.graph import Graph, Step
from pycnn.problems import Update

# An update of fewer bytes takes little longer than the second launch would.
_MIN_EARLY_BYTES = 2**23
_EARLY_SHARE = 0.8
# A step's buffers are kept for it while later steps move this much, or twice what it moves itself.
_OVERLAP_BYTES = 2**27


def update_early(graph: Graph) -> None:
    """Most weights are in the last layers, so they can move while the first get their gradients."""
    for step in list(graph):
        if isinstance(step.problem, Update) and step.problem.traffic >= _MIN_EARLY_BYTES:
            _split(graph, step)


def _split(graph: Graph, update: Step) -> None:
    def part(numbers: list[int]) -> Step:
        problem, names = update.problem.only(numbers)
        return Step(update.at, problem, {name: update[whole] for name, whole in names.items()})

    sizes = update.problem.sizes
    ready = [_last_rival(part([number])) for number in range(len(sizes))]
    in_order = sorted(range(len(sizes)), key=ready.__getitem__)
    totals = list(accumulate(sizes[number] for number in in_order))
    cut = ready[in_order[bisect_right(totals, _EARLY_SHARE * totals[-1])]]
    early = [number for number, at in enumerate(ready) if at <= cut]
    late = [number for number, at in enumerate(ready) if at > cut]
    if late and not cut < graph.backward_from <= update.at:
        first, rest = part(early), part(late)
        graph.replace(update, rest.problem, rest.buffers)
        graph.insert(cut + 1, first.problem, first.buffers)


def _last_rival(step: Step) -> int:
    """The place of the last earlier step that it must follow."""
    rivals = (
        rival.at
        for operand, buffer in step.operands()
        for rival in buffer.writers + ([] if operand.access == "read" else buffer.readers)
    )
    return max((at for at in rivals if at < step.at), default=-1)


def horizons(graph: Graph) -> dict[Step, int]:
    """For each step, the place of the last one that may run beside it."""
    steps = list(graph)
    before = ancestors(
        [(buffer, operand.access != "read") for operand, buffer in step.operands()]
        for step in steps
    )
    moved = list(accumulate(step.problem.traffic for step in steps))
    found = {}
    for own, step in enumerate(steps):
        end = bisect_right(moved, moved[own] + max(_OVERLAP_BYTES, 2 * step.problem.traffic))
        window = reversed(range(own, min(end + 1, len(steps))))
        found[step] = next(steps[other].at for other in window if not before[other] >> own & 1)
    return found

"""The fusion rules. Each looks at one step, and only ever fills in the fields of problems."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pycnn.compile import backward_rules, chains
from pycnn.compile.activations import Activation, inputs_of, is_dense, results_of
from pycnn.compile.folding import fold_batch_norm
from pycnn.compile.graph import Buffer, Graph, Step, solves
from pycnn.dtypes import int64
from pycnn.problems import BatchNorm, Conv, Dropout, Map, MaxPool, Moments, View
from pycnn.problems.base import FAULT
from pycnn.problems.fusion import is_fusable

# What each kind of problem can do to its result, in the order in which it does it.
_STAGES = {
    Conv: ("pool", "activation", "dropout", "statistics"),
    BatchNorm: ("pool", "activation"),
}
_COUNTER = View(int64, 1, (1,))
_INCREMENT = Map("add", (1,), (_COUNTER, 1.0), _COUNTER)


def skip_copy(graph: Graph, copy: Step) -> None:
    """Reads a buffer itself rather than its copy, if neither changes afterwards."""
    if not isinstance(problem := copy.problem, Map):
        return
    if problem != Map.dense("copy", problem.result.size, problem.result.dtype):
        return
    source, twin = copy["x0"], copy["y"]
    is_exposed = source.outside or source in graph.inputs
    if is_exposed and any(graph.are_apart(copy, reader) for reader in twin.readers):
        return
    if graph.sole_maker(twin, *twin.readers) and all(w.at < copy.at for w in source.writers):
        for reader in set(twin.readers):
            buffers = {name: source if b is twin else b for name, b in reader.buffers.items()}
            graph.replace(reader, reader.problem, buffers)
        graph.remove(copy)


def count_in_passing(graph: Graph, step: Step) -> None:
    """A batch norm that moves its running statistics also counts the batch."""
    if not solves(step, Map) or step.problem.shape != (1,):
        return
    if replace(step.problem, checked=False) != _INCREMENT or step["x0"] is not step["y"]:
        return
    for earlier in graph.before(step):
        touches = step["y"] in earlier.buffers.values() or FAULT in earlier.problem.operands
        if touches or graph.are_apart(earlier, step):
            return
        if solves(earlier, BatchNorm):
            if earlier.problem.momentum is not None and not earlier.problem.counted:
                counted = replace(earlier.problem, counted=True)
                graph.remove(step)
                graph.replace(earlier, counted, earlier.buffers | {"count": step["y"]})
            return


def _with_stage(first: Step | None, source: Buffer, stage: str, **fields: Any) -> Any:
    """The problem of the step that makes `source`, if it can take one more stage at its end."""
    if first is None or stage not in (stages := _STAGES.get(type(first.problem), ())):
        return None
    problem = first.problem
    options = problem.epilogue if isinstance(problem, Conv) else problem
    later = stages[stages.index(stage) :]
    if first["y"] is not source or any(getattr(options, each) for each in later):
        return None
    if isinstance(problem, Conv):
        return replace(problem, epilogue=problem.epilogue._replace(**fields))
    return replace(problem, **fields)


def _absorb(graph: Graph, first: Step | None, step: Step, fused: Any, **buffers: Buffer) -> bool:
    """Puts the fused problem in place of both steps."""
    if first is None or fused is None or not graph.can_delay(first, step):
        return False
    graph.remove(first)
    graph.replace(step, fused, first.buffers | {"y": step["y"]} | buffers)
    return True


def _absorb_activation(graph: Graph, step: Step) -> None:
    makers = {first: each for each in inputs_of(step) if (first := graph.maker(each))}
    if set(inputs_of(step)) & set(results_of(step)):
        return
    for first in sorted(makers, key=lambda maker: -maker.at):
        if not solves(first, Conv | BatchNorm) or not is_dense(step, first.problem.dtype):
            continue
        source, results = makers[first], results_of(step)
        activation = Activation(source, first.problem.dtype)
        activation.add(step)
        results += [source] * graph.matters(source, step)
        if is_fusable(text := activation.text(*map(activation.values.__getitem__, results))):
            fused = _with_stage(first, source, "activation", activation=text)
            if _absorb(graph, first, step, fused, y1=results[-1], **activation.tensors):
                return


def extend_epilogue(graph: Graph, step: Step) -> None:
    """What follows a convolution or a batch norm happens before its result is stored."""
    problem = step.problem
    if is_dense(step):
        return _absorb_activation(graph, step)
    if not isinstance(problem, Dropout | MaxPool | Moments):
        return
    x = step["x"]
    first = graph.maker(x) if isinstance(problem, Moments) else graph.sole_maker(x, step)
    if first is None or not solves(first, Conv | BatchNorm):
        return
    shape = first.problem.operand("y").shape
    if isinstance(problem, Dropout):
        fused = _with_stage(first, x, "dropout", dropout=problem.rate)
        _absorb(graph, first, step, fused, key=step["key"])
    elif isinstance(problem, MaxPool):
        pool = problem.shape.is_two_by_two if solves(first, Conv) else problem.shape.window
        if pool and problem.shape.x == shape:
            fused = _with_stage(first, x, "pool", pool=pool, pool_key=problem.key)
            _absorb(graph, first, step, fused, mask=step["mask"])
    elif problem.channels == shape[3] and (
        fused := _with_stage(first, x, "statistics", statistics=True)
    ):
        graph.remove(step)
        graph.replace(first, fused, first.buffers | {"mean": step["mean"], "var": step["var"]})


Rule = Callable[[Graph, Step], None]

# Gradients come first: once they no longer read an intermediate value, it need not be stored.
RULES: tuple[Rule, ...] = (
    count_in_passing,
    skip_copy,
    chains.join_with_reader,
    chains.recompute,
    backward_rules.broadcast_global_pool,
    backward_rules.activate_after_pool,
    chains.recompute,
    backward_rules.activation_grad_before_unflattening,
    backward_rules.relu_grad_through_dropout,
    backward_rules.read_pooled_gradient,
    backward_rules.drop_out_in_dgrad,
    backward_rules.sum_in_passing,
    backward_rules.extend_dgrad,
    chains.join_with_results,
    extend_epilogue,
    fold_batch_norm,
)


def fuse(graph: Graph) -> None:
    graph.drop_dead_steps()
    for rule in RULES:
        # Whether to recompute a value depends on its readers, so they have their turn first.
        for step in graph.before(None) if rule is chains.recompute else graph:
            rule(graph, step)

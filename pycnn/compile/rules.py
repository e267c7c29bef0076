"""The fusion rules. Each looks at one step, and only ever fills in the fields of problems."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

from pycnn.compile.folding import fold_batch_norm
from pycnn.compile.graph import Buffer, Graph, Step
from pycnn.problems import (
    ActivationGrad,
    BatchNorm,
    BatchNormGrad,
    Conv,
    ConvDgrad,
    ConvWgrad,
    Dropout,
    Map,
    MaxPool,
    MaxPoolGrad,
    Moments,
    PoolShape,
    Problem,
    Shape,
    View,
)
from pycnn.problems.elementwise import MONOTONE_ACTIVATIONS

_GRADIENTS = {f"{name}_grad": name for name in MONOTONE_ACTIVATIONS}
# What each kind of problem can do to its result, in the order in which it does it.
_STAGES = {
    Conv: ("pool", "activation", "dropout", "statistics"),
    BatchNorm: ("residual", "pool", "activation"),
}


def _is(step: Step | None, kind: Any) -> bool:
    return step is not None and isinstance(step.problem, kind)


def _dense_op(step: Step | None) -> str:
    """The op of a Map over whole buffers of one type; for any other step, nothing."""
    if step is None or not isinstance(problem := step.problem, Map):
        return ""
    dense = problem == Map.dense(problem.op, problem.result.size, problem.result.dtype)
    return problem.op if dense else ""


def _is_two_by_two(pool: PoolShape, shape: Shape) -> bool:
    """Whether this is the pool that can be fused, on an (N, H, W, C) array of that shape."""
    n, h, w, c = shape
    return min(h, w) > 1 and pool == PoolShape.two_by_two(n, (h, w), c)


def skip_copy(graph: Graph, copy: Step) -> None:
    """Reads a buffer itself rather than its copy, if neither changes afterwards."""
    if _dense_op(copy) != "copy":
        return
    source, twin = copy["x0"], copy["y"]
    if source.outside and any(graph.are_apart(copy, reader) for reader in twin.readers):
        return
    if graph.sole_maker(twin, *twin.readers) and all(w.at < copy.at for w in source.writers):
        for reader in set(twin.readers):
            buffers = {name: source if b is twin else b for name, b in reader.buffers.items()}
            graph.replace(reader, reader.problem, buffers)
        graph.remove(copy)


def activate_after_pool(graph: Graph, pool: Step) -> None:
    """pool(f(z)) is f(pool(z)) for a rising f, which then has fewer elements, in both passes."""
    if not _is(pool, MaxPool):
        return
    activated, pooled, mask = pool["x"], pool["y"], pool["mask"]
    backwards = [step for step in activated.readers if step is not pool]
    activate = graph.sole_maker(activated, pool, *backwards)
    if activate is None or (op := _dense_op(activate)) not in MONOTONE_ACTIVATIONS:
        return
    if not all(_dense_op(backward) == f"{op}_grad" for backward in backwards):
        return
    # The mask breaks ties differently now, so only these gradients may depend on it.
    unpools: list[Any] = [graph.sole_maker(backward["x0"], backward) for backward in backwards]
    if set(unpools) != set(mask.readers) or not all(_is(step, MaxPoolGrad) for step in unpools):
        return
    if not graph.maker(pooled):
        return
    size, dtype, peak = prod(pool.problem.shape.y), pool.problem.dtype, Buffer(pooled.nbytes)
    graph.replace(activate, pool.problem, {"x": activate["x0"], "y": peak, "mask": mask})
    graph.replace(pool, Map.dense(op, size, dtype), {"x0": peak, "y": pooled})
    for unpool, backward in zip(unpools, backwards, strict=True):
        dx, fused = Buffer(pooled.nbytes), Map.dense(f"{op}_grad", size, dtype)
        graph.replace(unpool, fused, {"x0": unpool["dy"], "x1": pooled, "y": dx})
        graph.replace(backward, unpool.problem, {"dy": dx, "mask": mask, "dx": backward["y"]})


def activation_grad_before_unflattening(graph: Graph, backward: Step) -> None:
    """Takes an activation's gradient in Flatten's order, next to the dense layer's own."""
    if _dense_op(backward) not in _GRADIENTS or not graph.maker(backward["x1"]):
        return
    back = graph.sole_maker(backward["x0"], backward)
    if back is None or not _is(back, Map) or back.problem.op != "copy":
        return
    (flat,), image = back.problem.args, back.problem.result
    if not isinstance(flat, View) or (flat.dtype, flat.size) != (image.dtype, image.size):
        return
    inverse = Map.strided("copy", back.problem.shape, [image], flat)
    forth = _earlier_twin(graph, backward["x1"], back, inverse)
    if forth and _is(graph.maker(back["x0"]), ConvDgrad | Dropout):
        dx = Buffer(backward["y"].nbytes)
        graph.replace(back, backward.problem, {"x0": back["x0"], "x1": forth["y"], "y": dx})
        graph.replace(backward, back.problem, {"x0": dx, "y": backward["y"]})


def _earlier_twin(graph: Graph, buffer: Buffer, before: Step, problem: Problem) -> Step | None:
    """The forward pass of a gradient: an earlier step that made a lasting `y` of the buffer."""
    fitting = (step for step in buffer.readers if step.at < before.at and step.problem == problem)
    return next((step for step in fitting if graph.maker(step["y"])), None)


def fuse_activation_grad(graph: Graph, backward: Step) -> None:
    """An activation's gradient, and that of dropout after a ReLU, ride in ConvDgrad."""
    if (activation := _GRADIENTS.get(_dense_op(backward))) is None:
        return
    source, fused, x = (
        graph.sole_maker(backward["x0"], backward),
        ActivationGrad(activation),
        backward["x1"],
    )
    drop = source if activation == "relu" and _is(source, Dropout) else None
    if drop:
        forward = _earlier_twin(graph, x, drop, drop.problem)
        if forward is None or forward["key"] is not drop["key"] or not graph.maker(x):
            return
        source, x = graph.sole_maker(drop["x"], drop), forward["y"]
        fused = ActivationGrad(activation, drop.problem.scale)
    if source is None or not _is(source, ConvDgrad) or source.problem.activation_grad:
        return
    if graph.can_delay(source, backward, skipping=drop):
        for step in filter(None, (source, drop)):
            graph.remove(step)
        buffers = source.buffers | {"x": x, "dx": backward["y"]}
        graph.replace(backward, replace(source.problem, activation_grad=fused), buffers)


def read_pooled_gradient(graph: Graph, unpool: Step) -> None:
    """Gradients read a max pool's own gradient and its mask, not three quarters of zeros."""
    if not _is(unpool, MaxPoolGrad):
        return
    dx, readers = unpool["dx"], list(unpool["dx"].readers)
    for reader in readers:
        if not _is(reader, ConvDgrad | ConvWgrad | BatchNormGrad) or reader.problem.pooled:
            return
        only_as_dy = [name for name, buffer in reader.buffers.items() if buffer is dx] == ["dy"]
        if not (
            only_as_dy and _is_two_by_two(unpool.problem.shape, reader.problem.operand("dy").shape)
        ):
            return
    if graph.sole_maker(dx, *readers) and all(w.at < unpool.at for w in unpool["dy"].writers):
        graph.remove(unpool)
        for reader in readers:
            buffers = reader.buffers | {"dy": unpool["dy"], "mask": unpool["mask"]}
            graph.replace(reader, replace(reader.problem, pooled=True), buffers)


def _with_stage(first: Step | None, stage: str, value: Any) -> Any:
    """The step's problem with one more stage at its end, if it can take that stage there."""
    if first is None or stage not in (stages := _STAGES.get(type(first.problem), ())):
        return None
    problem = first.problem
    options = problem.epilogue if isinstance(problem, Conv) else problem
    if any(getattr(options, later) for later in stages[stages.index(stage) :]):
        return None
    if isinstance(problem, Conv):
        return replace(problem, epilogue=problem.epilogue._replace(**{stage: value}))
    return replace(problem, **{stage: value})


def _absorb(graph: Graph, step: Step, source: str, stage: str, value: Any, **extra: Buffer) -> bool:
    """Makes a step a stage of the one that computes its operand `source`."""
    first = graph.sole_maker(step[source], step)
    fused = _with_stage(first, stage, value)
    if first is None or fused is None or not graph.can_delay(first, step):
        return False
    graph.remove(first)
    graph.replace(step, fused, first.buffers | extra | {"y": step["y"]})
    return True


def extend_epilogue(graph: Graph, step: Step) -> None:
    """What follows a convolution or a batch norm happens before its result is stored."""
    problem, op = step.problem, _dense_op(step)
    if op in MONOTONE_ACTIVATIONS:
        _absorb(graph, step, "x0", "activation", op)
    elif op == "add" and len({*step.buffers.values()}) == 3:
        if not _absorb(graph, step, "x0", "residual", True, residual=step["x1"]):
            _absorb(graph, step, "x1", "residual", True, residual=step["x0"])
    elif isinstance(problem, Dropout):
        _absorb(graph, step, "x", "dropout", problem.rate, key=step["key"])
    elif isinstance(problem, MaxPool | Moments):
        first = graph.maker(step["x"])
        if first is None or not _is(first, Conv | BatchNorm):
            return
        shape = first.problem.operand("y").shape
        if isinstance(problem, MaxPool):
            if _is_two_by_two(problem.shape, shape):
                _absorb(graph, step, "x", "pool", True, mask=step["mask"])
        elif problem.channels == shape[3] and (fused := _with_stage(first, "statistics", True)):
            graph.remove(step)
            graph.replace(first, fused, first.buffers | {"mean": step["mean"], "var": step["var"]})


# Gradients come first: once they no longer read an intermediate value, it need not be stored.
RULES: tuple[Callable[[Graph, Step], None], ...] = (
    skip_copy,
    activate_after_pool,
    activation_grad_before_unflattening,
    fuse_activation_grad,
    read_pooled_gradient,
    extend_epilogue,
    fold_batch_norm,
)


def fuse(graph: Graph) -> None:
    graph.drop_dead_steps()
    for rule in RULES:
        for step in graph:
            rule(graph, step)

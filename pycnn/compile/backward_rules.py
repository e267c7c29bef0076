"""The rules that spare a backward pass its trips through memory."""

from dataclasses import replace
from math import prod
from typing import Any

from pycnn.compile.activations import (
    Activation,
    inputs_of,
    is_dense,
    is_linear,
    is_rising,
    text_of,
)
from pycnn.compile.chains import recompute
from pycnn.compile.graph import Buffer, Graph, Step, solves
from pycnn.dtypes import HALVES
from pycnn.problems import (
    ActivationGrad,
    AvgPoolGrad,
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    ConvDgrad,
    ConvWgrad,
    Dropout,
    Map,
    MaxPool,
    MaxPoolGrad,
    Problem,
    View,
)
from pycnn.problems.expression import MAX_SIZE, Builder, parse
from pycnn.problems.fusion import is_fusable, mapped

# A pool works out its key at every tap of every window: at most so many times for each input.
_MAX_KEYS = 3


def activate_after_pool(graph: Graph, pool: Step) -> None:
    """pool(f(z)) is f of the z where f is greatest. Then f has fewer elements, in both passes."""
    if not solves(pool, MaxPool) or pool.problem.key:
        return
    (shape, dtype), (activated, pooled, mask) = (
        (pool.problem.shape, pool.problem.dtype),
        pool.buffers.values(),
    )
    activate = graph.maker(activated)
    if activate is None or not is_dense(activate, dtype) or activate.problem.others:
        return
    if len(inputs_of(activate)) != 1 or not graph.maker(pooled) or mask in graph.results:
        return
    (z,), text = inputs_of(activate), text_of(activate, *inputs_of(activate))
    backwards = [_gradient_behind(graph, unpool, z, activated) for unpool in mask.readers]
    if not all(backwards) or not graph.sole_maker(activated, pool, *filter(None, backwards)):
        return
    if any(writer.at > activate.at for writer in z.writers):
        return
    key = None
    if not is_rising(text):
        builder = Builder()
        (value,) = builder.inline(text, "x0")
        key = builder.text(builder.apply(f"round_{dtype}", value) if dtype in HALVES else value)
        if parse(key).size > MAX_SIZE or prod(shape.y) * shape.window.taps > _MAX_KEYS * prod(
            shape.x
        ):
            return

    y, peak = pool.problem.operand("y"), Buffer(pooled.nbytes)
    for unpool, backward in list(zip(mask.readers, filter(None, backwards), strict=True)):
        gradient, dx = Activation(unpool["dx"], dtype), Buffer(pooled.nbytes)
        problem = mapped(gradient.text(*gradient.add(backward)), y)
        saved = {name: peak if each is z else pooled for name, each in gradient.tensors.items()}
        graph.replace(unpool, problem, saved | {"x0": unpool["dy"], "y": dx})
        graph.replace(backward, unpool.problem, {"dy": dx, "mask": mask, "dx": backward["y"]})
    graph.replace(activate, replace(pool.problem, key=key), {"x": z, "y": peak, "mask": mask})
    graph.replace(pool, mapped(text, y), {"x0": peak, "y": pooled})


def _gradient_behind(graph: Graph, unpool: Step, *saved: Buffer) -> Step | None:
    """The Map that takes a pool's gradient further, if it needs only those saved values."""
    if not solves(unpool, MaxPoolGrad) or not (dx := unpool["dx"]).readers:
        return None
    backward = dx.readers[0]
    if not is_dense(backward, unpool.problem.dtype) or not graph.sole_maker(dx, backward):
        return None
    fits = not backward.problem.others and set(inputs_of(backward)) <= {dx, *saved}
    return backward if fits and is_linear(text_of(backward, dx)) else None


def broadcast_global_pool(graph: Graph, unpool: Step) -> None:
    """A Map that already broadcasts, as in squeeze-and-excitation, does so for this gradient too.

    A dense Map is left so, since other problems can take it in.
    """
    if not solves(unpool, AvgPoolGrad) or not (broadcast := unpool.problem.as_broadcast()):
        return
    readers = unpool["dx"].readers
    if readers and all(solves(reader, Map) and not is_dense(reader) for reader in readers):
        recompute(graph, graph.replace(unpool, broadcast, {"x0": unpool["dy"], "y": unpool["dx"]}))


def activation_grad_before_unflattening(graph: Graph, backward: Step) -> None:
    """Takes an activation's gradient in Flatten's order, next to the dense layer's own."""
    if not is_dense(backward) or backward.problem.others or len(inputs_of(backward)) != 2:
        return
    for dy, y in (inputs_of(backward), reversed(inputs_of(backward))):
        back = graph.sole_maker(dy, backward)
        if back is None or not solves(back, Map) or back.problem.op != "copy":
            continue
        (flat,), image = back.problem.args, back.problem.result
        if not isinstance(flat, View) or (flat.dtype, flat.size) != (image.dtype, image.size):
            continue
        inverse = Map.strided("copy", back.problem.shape, [image], flat)
        forth = graph.maker(y) and _earlier_twin(graph, y, back, inverse)
        if forth and solves(graph.maker(back["x0"]), ConvDgrad | Dropout):
            moved = {dy: back["x0"], y: forth["y"]}
            buffers = {name: moved.get(each, each) for name, each in backward.buffers.items()}
            dx = Buffer(backward["y"].nbytes)
            graph.replace(back, backward.problem, buffers | {"y": dx})
            graph.replace(backward, back.problem, {"x0": dx, "y": backward["y"]})
            return


def _earlier_twin(graph: Graph, buffer: Buffer, before: Step, problem: Problem) -> Step | None:
    """The forward pass of a gradient: an earlier step that made a lasting `y` of the buffer."""
    fitting = (step for step in buffer.readers if step.at < before.at and step.problem == problem)
    return next((step for step in fitting if graph.maker(step["y"])), None)


def relu_grad_through_dropout(graph: Graph, backward: Step) -> None:
    """Dropout's result after a ReLU is positive just where both pass, so it serves as one mask."""
    if not is_dense(backward) or backward.problem.op != "relu_grad":
        return
    if len(inputs_of(backward)) != 2 or not solves(graph.maker(backward["x0"]), Dropout):
        return
    drop = graph.sole_maker(backward["x0"], backward)
    if drop is None or not graph.maker(backward["x1"]):
        return
    forward = _earlier_twin(graph, backward["x1"], drop, drop.problem)
    if forward and forward["key"] is drop["key"] and graph.can_delay(drop, backward):
        scaled = mapped(f"relu_grad(x0, x1) * {drop.problem.scale}", drop.problem.operand("y"))
        graph.remove(drop)
        graph.replace(backward, scaled, {"x0": drop["x"], "x1": forward["y"], "y": backward["y"]})


def read_pooled_gradient(graph: Graph, unpool: Step) -> None:
    """Gradients read a max pool's own gradient and its mask, rather than mostly zeros.

    Those whose kernels cannot do so share one unpooled copy.
    """
    if not solves(unpool, MaxPoolGrad) or graph.maker(dx := unpool["dx"]) is not unpool:
        return
    for reader in list(dx.readers):
        only_as_dy = [name for name, buffer in reader.buffers.items() if buffer is dx] == ["dy"]
        pooled = only_as_dy and graph.can_repeat(unpool, reader) and _pooled(reader, unpool)
        if pooled and not any(
            each.name.endswith("unpooled") for each in graph.device.plans(pooled)[0].scratch
        ):
            buffers = reader.buffers | {"dy": unpool["dy"], "mask": unpool["mask"]}
            graph.replace(reader, pooled, buffers)
    if not graph.matters(dx, unpool):
        graph.remove(unpool)


def _pooled(reader: Step, unpool: Step) -> Any:
    problem, pool = reader.problem, unpool.problem.shape
    if not solves(reader, ConvDgrad | ConvWgrad | BatchNormGrad) or problem.pooled:
        return None
    if problem.operand("dy").shape != pool.x:
        return None
    if solves(reader, BatchNormGrad):
        return replace(problem, pooled=pool.window)
    return pool.is_two_by_two and replace(problem, pooled=True)


def sum_in_passing(graph: Graph, norm: Step) -> None:
    """What makes a batch norm's gradient also sums it, and works out the norm's result again."""
    if not solves(norm, BatchNormGrad) or norm.problem.pooled or norm.problem.summed:
        return
    problem, first = norm.problem, graph.maker(norm["dy"])
    if first is None or graph.are_apart(first, norm):
        return
    read = {name: norm[name] for name in ("x", "mean", "var", "gamma")}
    sums = {name: norm[name] for name in ("dgamma", "dbeta")}
    late = any(first.at <= writer.at < norm.at for each in read.values() for writer in each.writers)
    if late or not all(map(graph.maker, sums.values())):
        return
    if solves(first, ConvDgrad) and not first.problem.activation_grad:
        if not _same_channels(first, norm):
            return
        fused: Problem = replace(first.problem, activation_grad=ActivationGrad("copy", problem.eps))
        buffers = first.buffers
    elif is_dense(first, problem.dtype) and not first.problem.others:
        if not (found := _from_normalised(graph, first, norm)):
            return
        text, buffers = found
        fused = BatchNormSums(problem.shape, problem.dtype, problem.eps, text)
    else:
        return
    graph.replace(first, fused, read | buffers | sums)
    graph.replace(norm, replace(problem, summed=True), norm.buffers)


def _same_channels(dgrad: Step, norm: Step) -> bool:
    return bool(dgrad.problem.shape.c == norm.problem.channels)


def _from_normalised(
    graph: Graph, backward: Step, norm: Step
) -> tuple[str, dict[str, Buffer]] | None:
    """A Map as BatchNormSums' expression, with z for all that follows from the norm's result."""
    forward, again = _forward_of(graph, norm, backward), {}
    for buffer in inputs_of(backward) if forward else ():
        maker = graph.maker(buffer)
        if maker is forward or (is_dense(maker) and _reads_only(maker, forward)):
            again[buffer] = maker
    others = [buffer for buffer in inputs_of(backward) if buffer not in again]
    if not others:
        return None
    gradient = Activation(others[0], norm.problem.dtype)
    buffers = {"dy": others[0], "dx": backward["y"]}
    if forward:
        gradient.values[forward["y"]] = "z"
    for maker in again.values():
        if maker and maker is not forward:
            gradient.add(maker)
    text = gradient.text(*gradient.add(backward))
    if not is_fusable(text):
        return None
    if forward:
        buffers["beta"] = forward["beta"]
        if graph.are_apart(forward, backward) and "z" in parse(text).names:
            buffers |= _kept_affine(graph, forward)
    return text, buffers | gradient.tensors


def _kept_affine(graph: Graph, forward: Step) -> dict[str, Buffer]:
    """Copies of a batch norm's weight and bias, which may be changed between the passes."""
    vector = forward.problem.operand("gamma")
    view, gamma, beta = (
        View(vector.dtype, vector.size, (1,)),
        Buffer(vector.nbytes),
        Buffer(vector.nbytes),
    )
    both = Map("x0, x1", (vector.size,), (view, view), view, others=(view,))
    graph.insert(
        forward.at, both, {"x0": forward["gamma"], "x1": forward["beta"], "y": gamma, "y1": beta}
    )
    return {"gamma": gamma, "beta": beta}


def _reads_only(step: Step | None, first: Step | None) -> bool:
    return step is not None and first is not None and inputs_of(step) == [first["y"]]


def _forward_of(graph: Graph, norm: Step, until: Step) -> Step | None:
    """The batch norm whose gradient this is, if it would still give the same result."""
    for step in norm["x"].readers:
        if solves(step, BatchNorm) and graph.maker(step["y"]) and step.at < until.at:
            names = "x", "mean", "var", "gamma"
            same = all(step[name] is norm[name] for name in names)
            same &= (step.problem.shape, step.problem.eps) == (norm.problem.shape, norm.problem.eps)
            writers = (writer for name in (*names, "beta") for writer in step[name].writers)
            if same and not any(step.at <= writer.at < until.at for writer in writers):
                return step
    return None


def drop_out_in_dgrad(graph: Graph, drop: Step) -> None:
    """On a GPU, an input gradient also applies the mask of the dropout before its layer."""
    if not solves(drop, Dropout) or graph.device.type == "cpu":
        return
    first = graph.sole_maker(drop["x"], drop)
    if first is None or not solves(first, ConvDgrad) or not graph.can_delay(first, drop):
        return
    if not (first.problem.activation_grad or first.problem.dropout):
        fused = replace(first.problem, dropout=drop.problem.rate)
        graph.remove(first)
        graph.replace(drop, fused, first.buffers | {"key": drop["key"], "dx": drop["y"]})


def extend_dgrad(graph: Graph, step: Step) -> None:
    """What follows an input gradient happens before that is stored."""
    problem, sums = step.problem, solves(step, BatchNormSums)
    if sums and problem.activation_grad:
        args = [
            step["dy"],
            *(step[f"x{at}"] for at in range(1, parse(problem.activation_grad).arity)),
        ]
    elif is_dense(step) and not problem.others:
        args = inputs_of(step)
    else:
        return
    makers = (graph.sole_maker(buffer, step) for buffer in args)
    for first in sorted(filter(None, makers), key=lambda maker: -maker.at):
        if not solves(first, ConvDgrad) or first.problem.activation_grad:
            continue
        if not graph.can_delay(first, step) or (sums and not _same_channels(first, step)):
            continue
        gradient = Activation(first["dx"], first.problem.dtype)
        if sums:
            results, buffers = gradient.inline(problem.activation_grad, *args), step.buffers
        elif is_dense(step, first.problem.dtype):
            results, buffers = gradient.add(step), {"dx": step["y"]}
        else:
            continue
        if is_fusable(text := gradient.text(*results)):
            fused = ActivationGrad(text, problem.eps if sums else None)
            read = {name: each for name, each in first.buffers.items() if name != "dx"}
            graph.remove(first)
            graph.replace(
                step,
                replace(first.problem, activation_grad=fused),
                buffers | read | gradient.tensors,
            )
            return

"""Whether one node can be lowered. Anything in doubt is left to PyTorch."""

from __future__ import annotations

from typing import Any

from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from pycnn.core import Tensor, layout
from pycnn.core.layout import Strided
from pycnn.interop import torch_memory
from pycnn.interop.dynamo.facts import Facts, Form, Unsupported, example, tensors_of
from pycnn.interop.dynamo.ops import DROPOUTS, Op, arguments_of, look_up
from pycnn.interop.dynamo.recording import Recorder


def _statistics(node: Node) -> list[Node]:
    given = arguments_of(node)
    found = [each for name in ("running_mean", "running_var") if (each := given.get(name))]
    is_training = given.get("training", given.get("use_input_stats"))
    if is_training and any(each.op != "placeholder" for each in found):
        raise Unsupported("its running statistics are the results of other ops")
    return found


def has_doubtful_strides(name: str, x: Form) -> bool:
    """Whether Dynamo may predict other strides than the real op gives, for an input like x."""
    rank, given = len(x.shape), Strided(x.shape, x.strides)
    if name == "batch_norm" and rank > 3:
        usual = layout.dense_strides(x.shape, layout.channels_last(rank))
        return not (given.is_contiguous or given.steps_like(usual))
    return name in ("batch_norm", "group_norm") and not given.is_contiguous


def lower(node: Node, facts: Facts) -> Op:
    """Raises Unsupported unless a trial shows that pycnn takes the arguments as PyTorch does."""
    name, function, in_place = look_up(node)
    if function is None:
        raise Unsupported("it draws random numbers" if name in DROPOUTS else "it is not supported")
    if (arguments_of(node) or node.kwargs).get("out") is not None:
        raise Unsupported("it writes to an `out` argument")
    inputs = [each for each in node.all_input_nodes if tensors_of(each)]
    if name == "getitem" and isinstance(inputs and inputs[0].target, HigherOrderOperator):
        raise Unsupported("it is not supported")  # Dynamo may take that op's tuple for a tensor
    results = list(facts.forms(node))
    if not inputs or not results:
        raise Unsupported("it does not make tensors of tensors")
    for form in (*results, *(form for each in inputs for form in facts.forms(each))):
        if form.dtype not in torch_memory.DTYPES or 0 in form.shape:
            raise Unsupported("it has tensors that are empty or not of floating-point numbers")
        if form.device != results[0].device or form.device.type not in ("cpu", "cuda"):
            raise Unsupported("its tensors are not all on the CPU or on one CUDA device")
    op = Op(name, function, in_place, _statistics(node), results[0])
    _try(op, node, facts, [form.shape for form in results])
    return op


def _try(op: Op, node: Node, facts: Facts, shapes: list[Any]) -> None:
    with Recorder(torch_memory.device_of(op.result.device)) as recorder:

        def fake(value: Any) -> Tensor:
            form = facts.form(value)
            return recorder.fake(form.shape, torch_memory.DTYPES[form.dtype])

        def argument(each: Node) -> Any:
            return map_aggregate(example(each), fake) if tensors_of(each) else facts.constant(each)

        args, options = map_arg((node.args, node.kwargs), argument)
        try:
            result = op(*args, **options)
        except Exception as error:  # PyTorch has taken these arguments, so it can run the op
            raise Unsupported(f"its arguments are not supported: {error}") from error
    if [each.shape for each in (result if isinstance(result, tuple) else [result])] != shapes:
        raise Unsupported("pycnn would give it another shape")

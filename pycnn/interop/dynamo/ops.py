"""The ops that are lowered. pycnn has PyTorch's names, so most need only to be listed."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from pycnn.core import Tensor, layout, shaping
from pycnn.core.layout import Strided
from pycnn.core.precision import precision
from pycnn.interop import torch_memory
from pycnn.interop.dynamo.facts import Facts, Form, Unsupported, example, tensors_of
from pycnn.interop.dynamo.recording import Recorder
from pycnn.nn import functional as F


def _names(text: str) -> set[str]:
    return set(text.split())


_CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
_PRODUCTS = _CONVOLUTIONS | _names("linear matmul mm bmm")  # which autocast and TF32 speed up
# Only these repay the copies into and out of a region, so a region starts with one.
HEAVY = _PRODUCTS | _names("batch_norm group_norm instance_norm layer_norm")
FUNCTIONAL = _CONVOLUTIONS | _names("""
    linear pad interpolate pixel_shuffle pixel_unshuffle
    max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    batch_norm group_norm instance_norm layer_norm local_response_norm normalize
    relu relu6 leaky_relu prelu elu gelu silu mish softplus sigmoid tanh
    hardtanh hardswish hardsigmoid softmax log_softmax
""")
# Methods of a tensor, which are also functions of `torch`.
_METHODS = _names("""
    add sub mul div pow neg abs square sqrt rsqrt reciprocal exp log addcmul
    relu sigmoid tanh clamp clip clamp_min clamp_max maximum minimum
    matmul mm bmm softmax log_softmax sum mean var std amax amin norm
    reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t
    expand expand_as repeat narrow select split chunk unbind flip detach
""")
_OPERATORS = {"add", "sub", "mul", "truediv", "pow", "neg", "matmul", "getitem"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}


def _unchanged(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Strides matter only at a region's edge, and every result is given PyTorch's type."""
    return input


def _hardtanh(input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Any:
    """nn.ReLU6 comes this way, and relu6 can be fused."""
    return F.relu6(input) if (min_val, max_val) == (0, 6) else F.hardtanh(input, min_val, max_val)


_METHODS_SPELT_OTHERWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*_CASTS, "contiguous"), _unchanged),
    "clone": lambda input, **hints: input.clone(),
    "view": Tensor.reshape,
    "view_as": Tensor.reshape_as,
    "cat": shaping.cat,
    "concat": shaping.cat,
    "stack": shaping.stack,
}


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "?")


def _is_from(node: Node, module: Any) -> bool:
    return getattr(module, name_of(node), None) is node.target


def _arguments(node: Node) -> dict[str, Any]:
    """By name, for the functions of torch.nn.functional that are written in Python."""
    if not (_is_from(node, torch.nn.functional) and inspect.isfunction(node.target)):
        return {}
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def is_idle_dropout(node: Node) -> bool:
    """Active dropout is left to PyTorch, so that its seed and its saved states go on working."""
    if name_of(node) not in _DROPOUTS or not (given := _arguments(node)):
        return False
    return not given["training"] or given["p"] == 0


class Op(NamedTuple):
    """pycnn's form of a node. It never changes its first argument, even if the node does."""

    name: str
    function: Callable[..., Any]
    in_place: bool
    statistics: list[Node]  # a norm's running ones
    result: Form

    def __call__(self, *args: Any, **options: Any) -> Any:
        dtype = torch_memory.DTYPES[self.result.dtype]
        on_cpu = torch_memory.device_of(self.result.device).type == "cpu"

        def translated(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return (
                    torch_memory.DTYPES.get(value, value)
                    if isinstance(value, torch.dtype)
                    else value
                )
            # Autocast widens the arguments of some ops. On a GPU, `precision` narrows a product's.
            is_cast = value.dtype.itemsize < dtype.itemsize or (on_cpu and self.name in _PRODUCTS)
            return value.to(dtype) if is_cast else value

        args, options = map_aggregate((args, options), translated)
        with precision("float32" if on_cpu else self._precision()):
            result = self.function(*args, **options)
        return result.to(dtype) if isinstance(result, Tensor) else result

    def _precision(self) -> str:
        if self.name not in _PRODUCTS:
            return "float32"
        if self.result.dtype in (torch.bfloat16, torch.float16):
            return str(torch_memory.DTYPES[self.result.dtype])
        for_convolutions, for_matrices = allowed_tf32()
        is_allowed = for_convolutions if self.name in _CONVOLUTIONS else for_matrices
        return "tf32" if is_allowed else "float32"


def allowed_tf32() -> tuple[bool, bool]:
    """For convolutions, and for matrix products."""
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    return cudnn.conv.fp32_precision == "tf32", cuda.matmul.fp32_precision == "tf32"


def _without_inplace(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    def called(*args: Any, **options: Any) -> Any:
        return function(**dict(zip(names, args, strict=False)) | options | {"inplace": False})

    return called


def _look_up(node: Node) -> tuple[str, Any, bool]:
    """The op's name, pycnn's function or None, and whether the node works in place."""
    spelt = name_of(node)
    name = spelt.removesuffix("_")
    if _is_from(node, operator):
        name = spelt.removeprefix("i")
        return name, getattr(operator, name) if name in _OPERATORS else None, name != spelt
    if node.target is torch._C._nn.pad:  # Dynamo looks inside torch.nn.functional.pad
        return name, F.pad, False
    if _is_from(node, torch.nn.functional) and name in FUNCTIONAL:
        function = _hardtanh if name == "hardtanh" else getattr(F, name, None)
        if function and (given := _arguments(node)).get("inplace"):
            return name, _without_inplace(function, list(given)), True
        return name, function, name != spelt
    if node.op == "call_method" or _is_from(node, torch):
        function = getattr(Tensor, name) if name in _METHODS else _METHODS_SPELT_OTHERWISE.get(name)
        return name, function, name != spelt
    return name, None, False


def is_in_place(node: Node) -> bool:
    """Of the ops that can be lowered."""
    _, function, in_place = _look_up(node)
    return function is not None and in_place


def _statistics(node: Node) -> list[Node]:
    given = _arguments(node)
    found = [each for name in ("running_mean", "running_var") if (each := given.get(name))]
    is_training = given.get("training", given.get("use_input_stats"))
    if is_training and any(each.op != "placeholder" for each in found):
        raise Unsupported("its running statistics are the results of other ops")
    return found


def _has_doubtful_strides(name: str, x: Form) -> bool:
    """Whether Dynamo may predict other strides than the real op gives, for an input like x."""
    rank, given = len(x.shape), Strided(x.shape, x.strides)
    if name == "batch_norm" and rank > 3:
        usual = layout.dense_strides(x.shape, layout.channels_last(rank))
        return not (given.is_contiguous or given.steps_like(usual))
    return name in ("batch_norm", "group_norm") and not given.is_contiguous


def _shapes_a_result(node: Node) -> bool:
    """Whether a result of the graph may inherit its strides. A product's are its own."""
    seen, unseen = set(), list(node.users)
    while unseen:
        if (user := unseen.pop()) not in seen and name_of(user) not in _PRODUCTS:
            seen.add(user)
            unseen += user.users
    return any(user.op == "output" for user in seen)


def lower(node: Node, facts: Facts) -> Op:
    """Raises Unsupported unless a trial shows that pycnn takes the arguments as PyTorch does."""
    name, function, in_place = _look_up(node)
    if function is None:
        raise Unsupported("it draws random numbers" if name in _DROPOUTS else "it is not supported")
    if (_arguments(node) or node.kwargs).get("out") is not None:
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
    if _has_doubtful_strides(name, next(facts.forms(inputs[0]))) and _shapes_a_result(node):
        raise Unsupported("the strides of its result cannot be foreseen")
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

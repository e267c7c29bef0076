"""The ops that are lowered. pycnn has PyTorch's names, so most need only to be listed."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pycnn.core import Tensor, shaping
from pycnn.core.precision import precision
from pycnn.interop import torch_memory
from pycnn.interop.dynamo.facts import Form
from pycnn.nn import functional as F


def names(text: str) -> set[str]:
    return set(text.split())


_CONVOLUTIONS = names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
PRODUCTS = _CONVOLUTIONS | names("linear matmul mm bmm")  # which autocast and TF32 speed up
# Only these repay the copies into and out of a region, so a region starts with one.
HEAVY = PRODUCTS | names("batch_norm group_norm instance_norm layer_norm")
FUNCTIONAL = _CONVOLUTIONS | names("""
    linear pad interpolate pixel_shuffle pixel_unshuffle
    max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    batch_norm group_norm instance_norm layer_norm local_response_norm normalize
    relu relu6 leaky_relu prelu elu gelu silu mish softplus sigmoid tanh
    hardtanh hardswish hardsigmoid softmax log_softmax
""")
# Methods of a tensor, which are also functions of `torch`.
_METHODS = names("""
    add sub mul div pow neg abs square sqrt rsqrt reciprocal exp log sin cos erf addcmul
    relu sigmoid tanh clamp clip clamp_min clamp_max maximum minimum
    matmul mm bmm softmax log_softmax sum mean var std amax amin norm
    reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t
    expand expand_as repeat narrow select split chunk unbind flip movedim detach
""")
_OPERATORS = {"add", "sub", "mul", "truediv", "pow", "neg", "matmul", "getitem"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
CONVERSIONS = names("to type type_as float double half bfloat16 contiguous")


def _unchanged(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Strides matter only at a region's edge, and every result is given PyTorch's type."""
    return input


def clone(input: Tensor, *args: Any, **hints: Any) -> Tensor:
    return input.clone()


def _hardtanh(input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Any:
    """nn.ReLU6 comes this way, and relu6 can be fused."""
    return F.relu6(input) if (min_val, max_val) == (0, 6) else F.hardtanh(input, min_val, max_val)


_METHODS_SPELT_OTHERWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(CONVERSIONS, _unchanged),
    "clone": clone,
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


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, for the functions of torch.nn.functional that are written in Python."""
    if not (_is_from(node, torch.nn.functional) and inspect.isfunction(node.target)):
        return {}
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def is_idle_dropout(node: Node) -> bool:
    """Active dropout is left to PyTorch, so that its seed and its saved states go on working."""
    if name_of(node) not in DROPOUTS or not (given := arguments_of(node)):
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
            is_cast = value.dtype.itemsize < dtype.itemsize or (on_cpu and self.name in PRODUCTS)
            return value.to(dtype) if is_cast else value

        args, options = map_aggregate((args, options), translated)
        with precision("float32" if on_cpu else self._precision()):
            result = self.function(*args, **options)
        return result.to(dtype) if isinstance(result, Tensor) else result

    def _precision(self) -> str:
        if self.name not in PRODUCTS:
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


def _without_inplace(function: Callable[..., Any], keys: list[str]) -> Callable[..., Any]:
    def called(*args: Any, **options: Any) -> Any:
        return function(**dict(zip(keys, args, strict=False)) | options | {"inplace": False})

    return called


def look_up(node: Node) -> tuple[str, Any, bool]:
    """The op's name, pycnn's function or None, and whether the node works in place."""
    spelt = name_of(node)
    name = spelt.removesuffix("_")
    if _is_from(node, operator):
        name = spelt.removeprefix("i")
        return name, getattr(operator, name) if name in _OPERATORS else None, name != spelt
    if node.target is torch._C._nn.pad:  # Dynamo looks inside torch.nn.functional.pad
        return name, F.pad, False
    if _is_from(node, torch.nn.functional) and name in FUNCTIONAL:
        function = _hardtanh if name == "hardtanh" else getattr(F, name)
        if (given := arguments_of(node)).get("inplace"):
            return name, _without_inplace(function, list(given)), True
        return name, function, name != spelt
    if node.op == "call_method" or _is_from(node, torch):
        function = getattr(Tensor, name) if name in _METHODS else _METHODS_SPELT_OTHERWISE.get(name)
        return name, function, name != spelt
    return name, None, False


def is_in_place(node: Node) -> bool:
    """Of the ops that can be lowered."""
    _, function, in_place = look_up(node)
    return function is not None and in_place

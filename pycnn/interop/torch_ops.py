"""pycnn's convolution and fused block as differentiable PyTorch ops, in `torch.ops.pycnn`."""

from typing import Any

import torch

from pycnn.core import Tensor, layout
from pycnn.core.algorithms import resolve_algorithm
from pycnn.core.mapping import compute
from pycnn.core.sharing import from_dlpack, locate
from pycnn.core.storage import run
from pycnn.dtypes import accumulator, bfloat16
from pycnn.interop.torch_memory import DTYPES, on_current_stream
from pycnn.nn.functional.arguments import Size, pair
from pycnn.problems import Conv, ConvDgrad, ConvPass, ConvShape, ConvWgrad, Epilogue

# A graph would not keep our scratch memory alive, so torch.compile must leave the ops out of one.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _ours(tensor: torch.Tensor) -> Tensor:
    arranged = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    tensor = tensor.detach().contiguous(memory_format=arranged)
    if tensor.dtype != torch.bfloat16:
        return from_dlpack(tensor)
    bits = from_dlpack(tensor.view(torch.int16))  # NumPy's DLPack lacks bfloat16
    return Tensor(bits.storage, bits.shape, bfloat16)


def _empty(like: torch.Tensor, stored: Any, dtype: Any = None) -> torch.Tensor:
    """A tensor that is stored as ours are. It is not a view, which autograd would guard."""
    shape, order = layout.visible_shape(stored), tuple(layout.order(len(stored)))
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)


def _solve(problem: ConvPass, like: torch.Tensor, *inputs: Tensor) -> list[torch.Tensor]:
    """PyTorch allocates the outputs, as only it knows which streams will still be reading them."""
    outputs = [_empty(like, out.shape, getattr(torch, str(out.dtype))) for out in problem.outputs]
    run(problem, inputs[0].device, *(each.storage for each in (*inputs, *map(_ours, outputs))))
    return outputs


def _shape(x: torch.Tensor, w: torch.Tensor, geometry: list[int]) -> ConvShape:
    """`geometry` is the stride, padding and dilation, each for rows and columns, then groups."""
    if x.dtype != w.dtype or x.dtype not in DTYPES:
        raise TypeError(f"conv2d: x and w need one floating-point type, not {x.dtype}, {w.dtype}.")
    stride, padding, dilation = ((geometry[at], geometry[at + 1]) for at in (0, 2, 4))
    return ConvShape.checked(tuple(x.shape), tuple(w.shape), stride, padding, dilation, geometry[6])


@torch.library.custom_op("pycnn::convolve", mutates_args=(), tags=_TAGS)
def convolve(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: list[int], block: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and, for a block (with ReLU and a 2x2 max pool), the pool's mask."""
    epilogue = Epilogue(bias is not None, block, "relu" if block else None)
    problem = Conv(
        _shape(x, w, geometry), DTYPES[x.dtype], resolve_algorithm("auto"), epilogue=epilogue
    )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(f"conv2d: bias must have shape ({len(w)},), not {tuple(bias.shape)}.")
    with on_current_stream(locate(x)):
        biases = [] if bias is None else [_ours(bias).to(accumulator(problem.dtype))]
        y, *mask = _solve(problem, x, _ours(x), _ours(w), *biases)
    return y, mask[0] if block else x.new_empty(0, dtype=torch.uint8)


@convolve.register_fake
def _convolve_shapes(x: Any, w: Any, bias: Any, geometry: list[int], block: bool) -> Any:
    shape = _shape(x, w, geometry)
    if not block:
        return _empty(x, shape.y), x.new_empty(0, dtype=torch.uint8)
    return _empty(x, shape.pool.y), _empty(x, shape.pool.y, torch.uint8)


@torch.library.custom_op("pycnn::convolve_backward", mutates_args=(), tags=_TAGS)
def convolve_backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    w: torch.Tensor,
    block: list[torch.Tensor],
    geometry: list[int],
    of_x: bool,
    of_weights: bool,
) -> list[torch.Tensor]:
    """dx if asked, then dw and db if asked. For a block, `block` is its result and its mask."""
    common, pooled = (
        (_shape(x, w, geometry), DTYPES[x.dtype], resolve_algorithm("auto")),
        bool(block),
    )
    found = []
    with on_current_stream(locate(x)):
        source = [_ours(dy)]
        if block:
            source = [compute("relu_grad", source[0], _ours(block[0])), _ours(block[1])]
        if of_x:
            found += _solve(ConvDgrad(*common, pooled=pooled), x, *source, _ours(w))
        if of_weights:
            found += _solve(ConvWgrad(*common, pooled=pooled, bias=True), x, *source, _ours(x))
    return [gradient.to(x.dtype) for gradient in found]


@convolve_backward.register_fake
def _gradient_shapes(
    dy: Any, x: Any, w: Any, block: Any, geometry: Any, of_x: bool, of_weights: bool
) -> Any:
    dx, dw = (_empty(each, layout.stored_shape(each.shape)) for each in (x, w))
    return [dx] * of_x + [dw, w.new_empty(w.shape[0])] * of_weights


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, w, _, ctx.geometry, block = inputs
    ctx.save_for_backward(x, w, *(output if block else ()))


def _backward(ctx: Any, dy: torch.Tensor, _: Any) -> Any:
    x, w, *block = ctx.saved_tensors
    of_x, of_w, of_bias = (*ctx.needs_input_grad, False)[:3]
    found = convolve_backward(dy, x, w, block, ctx.geometry, of_x, of_w or of_bias)
    dx, dw = found[0] if of_x else None, found[-2] if of_w else None
    return dx, dw, found[-1] if of_bias else None, None, None


convolve.register_autograd(_backward, setup_context=_save)


def _with_block(block: bool, documentation: str) -> Any:
    def op(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        sizes = *pair("stride", stride), *pair("padding", padding), *pair("dilation", dilation)
        return convolve(input, weight, bias, [*sizes, groups], block)[0]

    op.__doc__ = documentation
    return op


conv2d = _with_block(False, "In the place of torch.nn.functional.conv2d.")
conv_relu_pool = _with_block(True, "In the place of max_pool2d(relu(conv2d(...)), 2).")

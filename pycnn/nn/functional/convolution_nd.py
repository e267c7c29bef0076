"""Convolution of signals and volumes, by the kernels for images.

A signal is an image one row high. In a volume, the planes under a filter become more channels of
one image, so that a 3x3x3 layer is a 3x3 one, with all of its algorithms.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from pycnn.core import Tensor
from pycnn.core.context import context, setting
from pycnn.core.layout import PLANES_AS_CHANNELS, channels_last, row_major
from pycnn.core.primitives.base import Graph, Primitive
from pycnn.core.primitives.orders import as_maps, images_of, reinterpreted, reinterpreting
from pycnn.core.primitives.windows import unfolding
from pycnn.core.products import convolve, convolve_transposed
from pycnn.core.shaping import padded
from pycnn.core.storage import CACHED
from pycnn.nn.functional.arguments import Size, over_signals, over_volumes, sizes
from pycnn.nn.functional.convolution import (
    add_bias,
    as_padding,
    require_filters,
    transposed_axis,
)
from pycnn.problems import Axis, ConvShape, Shape, Window

_UNIT = Axis(1, 1, 1)


class _Layer(NamedTuple):
    """A convolution from c channels to k. A transposed one runs it backwards."""

    op: str
    n: int
    c: int
    k: int
    axes: tuple[Axis, ...]
    groups: int
    algorithm: str

    def of_images(self, n: int, taps: int, window: Window) -> ConvShape:
        return ConvShape(n, taps * self.c, self.k, window, self.groups)

    def convolve(
        self, shape: ConvShape, x: Tensor, w: Tensor, bias: Tensor | None, order: Shape = ()
    ) -> Tensor:
        out = (shape.n, shape.k, *shape.window.out)
        return convolve(self.op, shape, x, w, bias, out, self.algorithm, order or _order(w, shape))

    def transposed(self, shape: ConvShape, x: Tensor, w: Tensor) -> Tensor:
        out = (shape.n, shape.c, *shape.window.image)
        return convolve_transposed(self.op, shape, x, w, out, self.algorithm, _order(w, shape))

    @property
    def flat(self) -> ConvShape | None:
        """The layer on images with the same storage, where its filters are 2-D in effect."""
        if len(self.axes) == 1:
            return self.of_images(self.n, 1, Window(_UNIT, self.axes[0]))
        depth, rows, cols = self.axes
        if depth == Axis(depth.size, depth.size, 1):
            return self.of_images(self.n * depth.size, 1, Window(rows, cols))
        if all(axis == Axis(axis.size, axis.size, 1) for axis in (rows, cols)):
            pixels = rows.size * cols.size
            return self.of_images(self.n, 1, Window(depth, Axis(pixels, pixels, 1)))
        return None

    @property
    def planes(self) -> Shape:
        """A volume's storage, as its planes are unfolded."""
        depth, rows, cols = self.axes
        return self.n, depth.size, rows.size * cols.size, self.groups, self.c // self.groups

    @property
    def depth_padding(self) -> tuple[int, int]:
        return self.axes[0].pad, _padding_after(self.axes[0])


def _padding_after(axis: Axis) -> int:
    return max((axis.out - 1) * axis.stride + axis.span - axis.size - axis.pad, 0)


def _images(x: Tensor, n: int, c: int, size: tuple[int, int]) -> Tensor:
    return as_maps(x, (n, c, *size))


def _order(w: Tensor, shape: ConvShape) -> Shape:
    """Of the dimensions of w, in which it is the filters of that convolution of images."""
    is_flat = w.numel() == w.shape[0] * w.shape[1] * shape.window.taps
    return channels_last(w.ndim) if is_flat else PLANES_AS_CHANNELS


class _Exported(Primitive):
    """What `export_onnx` sees in place of a layer's parts, as ONNX has convolution of any rank."""

    def __init__(self, layer: _Layer, transposed: bool) -> None:
        self.name, self.layer, self.transposed = layer.op, layer, transposed

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        axes = self.layer.axes
        attributes = {
            "group": self.layer.groups,
            "strides": [axis.stride for axis in axes],
            "dilations": [axis.dilation for axis in axes],
        }
        before = [axis.pad for axis in axes]
        if not self.transposed:
            return graph.emit(
                "Conv", *inputs, pads=[*before, *map(_padding_after, axes)], **attributes
            )
        extra = [2 * a.pad + a.size - a.span - (a.out - 1) * a.stride for a in axes]
        return graph.emit(
            "ConvTranspose", *inputs, pads=before * 2, output_padding=extra, **attributes
        )


def _applied(layer: _Layer, transposed: bool, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    parts = _transposed if transposed else _convolved
    if (tracer := context.tracer) is None:
        return parts(layer, x, w, bias)
    with setting("tracer", None):
        y = parts(layer, x, w, bias)
    tracer.add(_Exported(layer, transposed), (x, w, bias), (y,))
    return y


def _convolved(layer: _Layer, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    out = (layer.n, layer.k, *(axis.out for axis in layer.axes))
    if shape := layer.flat:
        x = _images(x, shape.n, shape.c, shape.window.image)
        return as_maps(layer.convolve(shape, x, w, bias), out)
    depth, window = layer.axes[0], Window(*layer.axes[1:])
    planes = reinterpreted(x, layer.planes, channels_last, row_major)
    if any(layer.depth_padding):
        planes = padded(planes, [(0, 0), layer.depth_padding, *[(0, 0)] * 3])
    stacked = unfolding(planes.shape, 1, depth)(planes)
    shape = layer.of_images(layer.n * depth.out, depth.taps, window)
    images, last = (shape.n, shape.c, *window.image), channels_last(4)
    if not layer.c == layer.k == layer.groups > 1:
        x = reinterpreting(stacked.shape, (0, 1, 2, 3, 5, 4), images, last)(stacked)
        return as_maps(layer.convolve(shape, x, w, bias), out)
    # Groups of a few channels are slow. So each plane stays depthwise, and they are then added.
    shape = shape._replace(k=shape.c, groups=shape.c)
    x = reinterpreting(stacked.shape, (0, 1, 2, 5, 3, 4), images, last)(stacked)
    y = layer.convolve(shape, x, w, None, order=(2, 0, 1, 3, 4))
    terms = (shape.n * window.rows.out * window.cols.out, depth.taps, layer.k)
    total = reinterpreted(y, terms, channels_last, row_major).sum(1).to(y.dtype)
    return add_bias(layer.op, as_maps(total, out), bias)


def _transposed(layer: _Layer, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    out = (layer.n, layer.c, *(axis.size for axis in layer.axes))
    if shape := layer.flat:
        y = layer.transposed(shape, _images(x, shape.n, shape.k, shape.window.out), w)
        return add_bias(layer.op, as_maps(y, out), bias)
    depth, window = layer.axes[0], Window(*layer.axes[1:])
    shape = layer.of_images(layer.n * depth.out, depth.taps, window)
    y = layer.transposed(shape, images_of(x), w)
    n, _, *rest = layer.planes
    unfold = unfolding((n, depth.size + sum(layer.depth_padding), *rest), 1, depth)
    stacked = reinterpreting(y.shape, channels_last(4), unfold.shape, (0, 1, 2, 3, 5, 4))(y)
    planes = unfold.adjoint(stacked).narrow(1, depth.pad, depth.size)
    return add_bias(layer.op, reinterpreted(planes, out, row_major, channels_last), bias)


@lru_cache(CACHED)
def _layer(op: str, x: Shape, w: Shape, groups: int, algorithm: str, *geometry: Any) -> _Layer:
    require_filters(op, x, w, groups)
    strides, padding, dilations = geometry
    pads = [padding] * len(strides) if padding == "same" else [(0, pad) for pad in padding]
    axes = [
        Window.checked(op, (1, size), (1, taps), (1, stride), pad, (1, dilation)).cols
        for size, taps, stride, pad, dilation in zip(
            x[2:], w[2:], strides, pads, dilations, strict=True
        )
    ]
    return _Layer(op, x[0], x[1], w[0], tuple(axes), groups, algorithm)


@lru_cache(CACHED)
def _transposed_layer(
    op: str, x: Shape, w: Shape, groups: int, algorithm: str, *geometry: Shape
) -> _Layer:
    require_filters(op, x, w, groups, transposed=True)
    axes = [transposed_axis(op, *each) for each in zip(x[2:], w[2:], *geometry, strict=True)]
    return _Layer(op, x[0], w[1] * groups, w[0], tuple(axes), groups, algorithm)


def _conv(count: int, batched: Any) -> Callable[..., Tensor]:
    op = f"conv{count}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        algorithm: str = "auto",
    ) -> Tensor:
        geometry = (
            sizes("stride", stride, count),
            as_padding(padding, count),
            sizes("dilation", dilation, count),
        )
        layer = _layer(op, input.shape, weight.shape, groups, algorithm, *geometry)
        return _applied(layer, False, input, weight, bias)

    conv.__name__ = conv.__qualname__ = op
    return batched(conv)


def _conv_transpose(count: int, batched: Any) -> Callable[..., Tensor]:
    op = f"conv_transpose{count}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        dilation: Size = 1,
        algorithm: str = "auto",
    ) -> Tensor:
        given = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "output_padding": output_padding,
        }
        geometry = [sizes(name, value, count) for name, value in given.items()]
        layer = _transposed_layer(op, input.shape, weight.shape, groups, algorithm, *geometry)
        return _applied(layer, True, input, weight, bias)

    conv.__name__ = conv.__qualname__ = op
    return batched(conv)


conv1d, conv_transpose1d = _conv(1, over_signals), _conv_transpose(1, over_signals)
conv3d, conv_transpose3d = _conv(3, over_volumes), _conv_transpose(3, over_volumes)

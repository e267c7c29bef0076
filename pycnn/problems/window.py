"""The geometry of a window that slides over an image; kernels/common/window.h mirrors it."""

from math import gcd
from typing import Literal, NamedTuple, Self

Pair = tuple[int, int]
Padding = Pair | Literal["same"]

# Kernels place a window with 32-bit integers, which must hold the sum of two such distances.
MAX_DISTANCE = 2**30 - 1


class Phases(NamedTuple):
    """An input gradient along one axis. Inputs a stride apart form a phase: they meet the same
    taps, so their gradient is a stride-1 convolution of dy with those taps, reversed."""

    inputs: int  # the most of any phase
    taps: int  # likewise
    tap_step: int  # between a phase's taps in the filter
    dilation: int  # between them in dy


class Axis(NamedTuple):
    """One direction of a window. Output o reads `length(o)` taps from input `start(o)` on."""

    size: int
    out: int
    taps: int
    stride: int = 1  # 0: adaptive, the windows share the input out evenly
    pad: int = 0  # before the first input; what follows the last is implied by `out`
    dilation: int = 1

    @classmethod
    def adaptive(cls, size: int, out: int) -> Self:
        if size % out == 0:
            return cls(size, out, size // out, size // out)
        # The longest window is the one that starts latest within a pixel.
        return cls(size, out, -(-(size + out - gcd(size, out)) // out), stride=0)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def phases(self) -> Phases:
        common = gcd(self.stride, self.dilation)
        tap_step = self.stride // common
        inputs, taps = -(-self.size // self.stride), -(-self.taps // tap_step)
        return Phases(inputs, taps, tap_step, self.dilation // common)

    def start(self, o: int) -> int:
        return o * self.stride - self.pad if self.stride else o * self.size // self.out

    def length(self, o: int) -> int:
        return self.taps if self.stride else -(-(o + 1) * self.size // self.out) - self.start(o)

    def inside(self, o: int) -> list[tuple[int, int]]:
        """The (tap, input) pairs of output o that are not padding."""
        pairs = ((tap, self.start(o) + tap * self.dilation) for tap in range(self.length(o)))
        return [(tap, at) for tap, at in pairs if 0 <= at < self.size]


class Window(NamedTuple):
    rows: Axis
    cols: Axis

    @classmethod
    def checked(
        cls,
        op: str,
        image: Pair,
        kernel: Pair,
        stride: Pair = (1, 1),
        padding: Padding = (0, 0),
        dilation: Pair = (1, 1),
        ceil_mode: bool = False,
    ) -> Self:
        """PyTorch's output size; "same" follows TensorFlow, with any odd padding at the end."""
        sizes = {"image size": image, "kernel size": kernel, "stride": stride, "dilation": dilation}
        for name, pair in sizes.items():
            if min(pair) < 1:
                raise ValueError(f"{op}: the {name} must be positive, not {pair}.")
        if padding != "same" and min(padding) < 0:
            raise ValueError(f"{op}: the padding must not be negative, but is {padding}.")
        axes = [Axis(image[i], 0, kernel[i], stride[i], 0, dilation[i]) for i in (0, 1)]
        if padding == "same":
            window = cls(*map(_padded_to_same, axes))
        else:
            window = cls(*(_padded(*pair, ceil_mode) for pair in zip(axes, padding, strict=True)))
        for axis in window:
            distances = {"stride": axis.stride, "dilation": axis.dilation}
            _require_near(op, distances | {"padded image size": axis.size + 2 * axis.pad})
        if min(window.out) < 1:
            raise ValueError(
                f"{op}: the kernel spans {window.rows.span}x{window.cols.span}, more than the "
                f"{image[0]}x{image[1]} image with padding {padding}. Pad more, or use a smaller "
                "kernel or a larger image."
            )
        return window

    @classmethod
    def adaptive(cls, op: str, image: Pair, out: Pair) -> Self:
        if min(*image, *out) < 1:
            raise ValueError(
                f"{op}: the image size {image} and output size {out} must be positive."
            )
        _require_near(op, {"image size": max(image), "output size": max(out)})
        return cls(*map(Axis.adaptive, image, out))

    @property
    def image(self) -> Pair:
        return self.rows.size, self.cols.size

    @property
    def out(self) -> Pair:
        return self.rows.out, self.cols.out

    @property
    def kernel(self) -> Pair:
        return self.rows.taps, self.cols.taps

    @property
    def taps(self) -> int:
        return self.rows.taps * self.cols.taps


def _require_near(op: str, distances: dict[str, int]) -> None:
    for name, distance in distances.items():
        if distance > MAX_DISTANCE:
            raise ValueError(f"{op}: the {name} may be at most {MAX_DISTANCE}, not {distance}.")


def _padded(axis: Axis, pad: int, ceil_mode: bool) -> Axis:
    room = axis.size + 2 * pad - axis.span
    out = (room + (axis.stride - 1 if ceil_mode else 0)) // axis.stride + 1
    if ceil_mode and (out - 1) * axis.stride >= axis.size + pad:
        out -= 1  # that window would start beyond the image
    return axis._replace(out=out, pad=pad)


def _padded_to_same(axis: Axis) -> Axis:
    out = -(-axis.size // axis.stride)
    missing = max(0, (out - 1) * axis.stride + axis.span - axis.size)
    return axis._replace(out=out, pad=missing // 2)

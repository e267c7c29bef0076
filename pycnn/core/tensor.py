"""The Tensor class. Its methods name the ops; the modules beside it carry them out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Self

import numpy as np

from pycnn import dtypes
from pycnn.backends import Memory, get_device
from pycnn.core import layout, tape
from pycnn.core.context import context
from pycnn.core.recorder import refuse_recording
from pycnn.core.storage import Storage
from pycnn.dtypes import Array, DType
from pycnn.problems import Shape


def _op(name: str, swapped: bool = False) -> Any:
    if swapped:
        return lambda self, other: elementwise.apply(name, other, self)
    return lambda self, other: elementwise.apply(name, self, other)


def _unary(name: str) -> Any:
    return lambda self: elementwise.apply(name, self)


def _augmented(name: str) -> Any:
    return lambda self, other: elementwise.apply_in_place(name, self, self, other)


def _conversion(dtype: DType) -> Any:
    return lambda self: elementwise.cast(self, dtype)


class Tensor:
    """A dense array on a device. Make one with `pycnn.tensor`, `pycnn.zeros` and the like."""

    __slots__ = (
        "__weakref__",
        "_grad",
        "_requires_grad",
        "device",
        "dtype",
        "grad_fn",
        "shape",
        "storage",
    )
    __array_ufunc__ = None  # so that NumPy leaves `scalar * tensor` to us

    def __init__(self, storage: Storage, shape: Shape, dtype: DType) -> None:
        self.storage = storage
        self.device = storage.device
        self.shape = shape
        self.dtype = dtype
        self.grad_fn: tape.Node | None = None
        self._requires_grad = False
        self._grad: Tensor | None = None

    def like(self, storage: Storage) -> Tensor:
        """Another storage, seen with this shape and dtype."""
        return Tensor(storage, self.shape, self.dtype)

    def alias(self, shape: Shape) -> Tensor:
        """This storage, seen with another shape and without any history."""
        alias = Tensor(self.storage, shape, self.dtype)
        if context.recorder is not None:
            context.recorder.alias(self, alias)
        return alias

    # What it is

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[layout.checked_dim("size", dim, self.ndim)]

    def is_floating_point(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor of no dimensions has no length.")
        return self.shape[0]

    @property
    def memory(self) -> Memory:
        """The bytes on the device, for a kernel of one's own. Four dimensions lie as NHWC."""
        refuse_recording("direct access to a tensor's memory")
        self.storage.is_shared = True
        return self.storage.pinned()

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dlpack.cuda_array_interface(self)

    # Gradients

    @property
    def requires_grad(self) -> bool:
        if context.recorder is not None:
            context.recorder.watch(self)
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not self.is_floating_point():
            raise TypeError(f"Only floating-point tensors have gradients, not {self.dtype} ones.")
        if self.grad_fn is not None and not wanted:
            raise RuntimeError("Only a leaf can stop requiring a gradient. Use detach().")
        self._requires_grad = bool(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        recorder = context.recorder
        return self._grad if recorder is None else recorder.get_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and _form(grad) != _form(self):
            raise ValueError(
                f"A gradient must have its tensor's shape, dtype and device, {_form(self)}, "
                f"not {_form(grad)}."
            )
        if context.recorder is None:
            self._grad = grad
        else:
            context.recorder.set_grad(self, grad)

    def backward(self, gradient: Tensor | None = None, retain_graph: bool = False) -> None:
        """Adds this tensor's gradient to the `grad` of each leaf that it depends on."""
        tape.backward(self, gradient, retain_graph)

    def detach(self) -> Tensor:
        return self.alias(self.shape)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if _form(other) != _form(self):
            self.grad = None
        other.storage.origin = None
        self.storage, self.shape, self.dtype, self.device = other.storage, *_form(other)

    # Conversions

    def numpy(self) -> Array:
        """A copy on the host."""
        return layout.from_stored(self.storage.read(layout.stored_shape(self.shape), self.dtype))

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(f"A tensor of shape {self.shape} is not a single value.")
        return self.storage.read((), self.dtype).item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A tensor cannot become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.is_floating_point():
            raise TypeError(f"A {self.dtype} tensor cannot be an index. Use .long().")
        return int(self)

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.shape else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), precision=4, separator=", ", prefix="tensor(")
        tracked = ", requires_grad=True" if self._requires_grad else ""
        return f"tensor({values}, dtype={self.dtype}, device='{self.device}'{tracked})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        Tensor.__init__(twin, self.detach().clone().storage, self.shape, self.dtype)
        twin._grad = None if self._grad is None else self._grad.detach().clone()
        return twin.requires_grad_(self._requires_grad)

    def to(
        self,
        *targets: Any,
        device: Any = None,
        dtype: Any = None,
        non_blocking: bool = False,
        copy: bool = False,
    ) -> Tensor:
        """On another device, of another dtype, or both; a tensor stands for its own two.

        `non_blocking` is a permission, as in PyTorch: a copy from pageable memory never uses it.
        """
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = target.device, target.dtype
            elif isinstance(target, (np.dtype, type)):
                dtype = target
            else:
                device = target
        result = self if dtype is None else elementwise.cast(self, creation.as_dtype(dtype))
        if device is not None and (target := get_device(device)) is not (home := self.device):
            moved = creation.tensor(result.numpy(), device=target)
            return tape.record("to", moved, (result,), lambda dy: [dy.to(home)])
        return self.clone() if copy and result is self else result

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def cuda(self) -> Tensor:
        return self.to("cuda")

    def contiguous(self) -> Self:
        return self

    clone = _unary("copy")

    # Arithmetic

    __add__, __radd__, __iadd__ = _op("add"), _op("add", swapped=True), _augmented("add")
    __sub__, __rsub__, __isub__ = _op("sub"), _op("sub", swapped=True), _augmented("sub")
    __mul__, __rmul__, __imul__ = _op("mul"), _op("mul", swapped=True), _augmented("mul")
    __truediv__, __rtruediv__ = _op("div"), _op("div", swapped=True)
    __itruediv__, __rpow__ = _augmented("div"), _op("pow", swapped=True)
    add, sub, mul, div = __add__, __sub__, __mul__, __truediv__
    maximum, minimum = _op("maximum"), _op("minimum")
    neg, abs, sign, exp, log, sqrt = map(_unary, ("neg", "abs", "sign", "exp", "log", "sqrt"))
    relu, tanh, sigmoid = map(_unary, ("relu", "tanh", "sigmoid"))
    __neg__, __abs__ = neg, abs

    def pow(self, exponent: Tensor | float) -> Tensor:
        return elementwise.power(self, exponent)

    def square(self) -> Tensor:
        return elementwise.power(self, 2)

    def rsqrt(self) -> Tensor:
        return elementwise.power(self, -0.5)

    def round(self) -> Tensor:
        return elementwise.rounded(self)

    def masked_fill(self, mask: Tensor, value: Tensor | float) -> Tensor:
        return elementwise.cast(elementwise.where(mask, value, self), self.dtype)

    def matmul(self, other: Tensor) -> Tensor:
        return products.matmul(self, other)

    __pow__, __matmul__, mm = pow, matmul, matmul

    def clamp(self, min: float | None = None, max: float | None = None) -> Tensor:
        if min is None and max is None:
            raise ValueError("clamp: give min, max or both.")
        x = self if min is None else elementwise.where(self < min, min, self)
        return x if max is None else elementwise.where(x > max, max, x)

    clip = clamp

    def softmax(self, dim: int) -> Tensor:
        return reductions.softmax(self, dim, log=False)

    def log_softmax(self, dim: int) -> Tensor:
        return reductions.softmax(self, dim, log=True)

    # Comparisons

    eq, ne, lt, le = map(_op, ("eq", "ne", "lt", "le"))
    gt, ge = _op("lt", swapped=True), _op("le", swapped=True)
    __lt__, __le__, __gt__, __ge__ = lt, le, gt, ge
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def __and__(self, other: Tensor) -> Tensor:
        return elementwise.logical("minimum", self, other)

    def __or__(self, other: Tensor) -> Tensor:
        return elementwise.logical("maximum", self, other)

    def __xor__(self, other: Tensor) -> Tensor:
        return elementwise.logical("ne", self, other)

    def __invert__(self) -> Tensor:
        return elementwise.logical("eq", self, False)

    def isnan(self) -> Tensor:
        return self != self

    def isinf(self) -> Tensor:
        return self.detach().abs() == np.inf

    def isfinite(self) -> Tensor:
        return self.detach().abs() < np.inf

    # Changes in place

    def _require_original(self) -> None:
        if self.storage.is_excerpt:
            raise RuntimeError(
                "This tensor is a copy, made by indexing, permuting or reshaping another, which "
                "would not change with it. Assign to that one (x[i, j] = value), or clone() this."
            )

    def _change(self, op: str, *args: Tensor | float) -> Tensor:
        self._require_original()
        return elementwise.apply_in_place(op, self, *args)

    def add_(self, other: Tensor | float, *, alpha: float = 1) -> Tensor:
        return self._change("add", self, other if alpha == 1 else other * alpha)

    def sub_(self, other: Tensor | float, *, alpha: float = 1) -> Tensor:
        return self._change("sub", self, other if alpha == 1 else other * alpha)

    def mul_(self, other: Tensor | float) -> Tensor:
        return self._change("mul", self, other)

    def div_(self, other: Tensor | float) -> Tensor:
        return self._change("div", self, other)

    def relu_(self) -> Tensor:
        return self._change("relu", self)

    def clamp_(self, min: float | None = None, max: float | None = None) -> Tensor:
        return self.copy_(self.clamp(min, max))

    def copy_(self, src: Tensor) -> Tensor:
        src = src.to(self.device)
        if src.shape != self.shape and tape.tracks(self, src):
            src = src.expand(self.shape)
        return self._change("copy", src)

    def fill_(self, value: float) -> Tensor:
        if tape.tracks(self):
            return self._change("where", False, self, value)
        return self._change("copy", value)

    def uniform_(self, a: float = 0.0, b: float = 1.0) -> Tensor:
        return random.fill_uniform(self, a, b)

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return random.fill_normal(self, mean, std)

    def zero_(self) -> Tensor:
        return self.fill_(0)

    # Shapes

    def reshape(self, *shape: Any) -> Tensor:
        return shaping.reshape(self, layout.as_shape(shape))

    def view_as(self, other: Tensor) -> Tensor:
        return shaping.reshape(self, other.shape)

    view, reshape_as = reshape, view_as

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        return shaping.flatten(self, start_dim, end_dim)

    def squeeze(self, dim: int | None = None) -> Tensor:
        dims = range(self.ndim) if dim is None else [layout.checked_dim("squeeze", dim, self.ndim)]
        return self.reshape([n for at, n in enumerate(self.shape) if n != 1 or at not in dims])

    def unsqueeze(self, dim: int) -> Tensor:
        at = layout.checked_dim("unsqueeze", dim, self.ndim + 1)
        return shaping.reshape(self, (*self.shape[:at], 1, *self.shape[at:]))

    def permute(self, *dims: Any) -> Tensor:
        return shaping.permute(self, layout.as_shape(dims))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        a, b = (layout.checked_dim("transpose", dim, self.ndim) for dim in (dim0, dim1))
        return shaping.permute(self, tuple({a: b, b: a}.get(d, d) for d in range(self.ndim)))

    def t(self) -> Tensor:
        if self.ndim > 2:
            raise ValueError(f"t: {self.shape} is not a matrix. Use transpose or permute.")
        return self.transpose(0, -1)

    T = property(t)

    def expand(self, *sizes: Any) -> Tensor:
        return shaping.expand(self, layout.as_shape(sizes))

    def expand_as(self, other: Tensor) -> Tensor:
        return shaping.expand(self, other.shape)

    def repeat(self, *repeats: Any) -> Tensor:
        return shaping.repeat(self, layout.as_shape(repeats))

    def flip(self, *dims: Any) -> Tensor:
        return gathering.flip(self, layout.as_shape(dims))

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        return tuple(piece.squeeze(dim) for piece in self.split(1, dim))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        return shaping.split(self, split_size, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        return shaping.split(self, -(-self.size(dim) // chunks), dim)

    def __getitem__(self, index: Any) -> Tensor:
        return gathering.indexed(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._require_original()
        gathering.assign(self, index, value)

    def gather(self, dim: int, index: Tensor) -> Tensor:
        return gathering.gather(self, dim, index)

    def argsort(self, dim: int = -1, descending: bool = False) -> Tensor:
        return gathering.argsort(self, dim, descending)

    def sort(self, dim: int = -1, descending: bool = False) -> reductions.Extremes:
        return self.topk(self.size(dim), dim, descending)

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> reductions.Extremes:
        """Always in order, which `sorted=False` allows too."""
        indices = gathering.argsort(self, dim, largest, k)
        return reductions.Extremes(gathering.gather(self, dim, indices, distinct=True), indices)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # Reductions

    def sum(self, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return reductions.total("sum", self, dim, keepdim)

    def mean(self, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return reductions.total("mean", self, dim, keepdim)

    def sum_to_size(self, *size: Any) -> Tensor:
        return reductions.sum_to_size(self, layout.as_shape(size))

    def var(
        self,
        dim: reductions.Dims = None,
        *,
        correction: int = 1,
        keepdim: bool = False,
    ) -> Tensor:
        return reductions.variance(self, dim, correction, keepdim)

    def std(self, dim: reductions.Dims = None, **options: Any) -> Tensor:
        return self.var(dim, **options).sqrt()

    def norm(self, p: float = 2, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return reductions.norm(self, p, dim, keepdim)

    def amax(self, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return reductions.amax(self, dim, keepdim)

    def amin(self, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return (-reductions.mirrored(self).amax(dim, keepdim)).to(self.dtype)

    def max(self, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
        """The largest element; along a dimension, (values, indices); with a tensor, `maximum`."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self.amax() if dim is None else reductions.maximum_along(self, dim, keepdim)

    def min(self, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, Tensor):
            return self.amin() if dim is None else self.minimum(dim)
        values, indices = reductions.mirrored(self).max(dim, keepdim)
        return reductions.Extremes((-values).to(self.dtype), indices)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return reductions.argmax(self, dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return reductions.mirrored(self.detach()).argmax(dim, keepdim)

    def any(self, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return (self != 0).sum(dim, keepdim) != 0

    def all(self, dim: reductions.Dims = None, keepdim: bool = False) -> Tensor:
        return (self == 0).sum(dim, keepdim) == 0

    # These come last, as they hide the built-in types from the rest of the class.
    bool, int, long = map(_conversion, (dtypes.bool_, dtypes.int32, dtypes.int64))
    half, bfloat16, float, double = map(_conversion, dtypes.FLOATS)
    type = type_as = to


def _form(tensor: Tensor) -> tuple[Shape, DType, Any]:
    return tensor.shape, tensor.dtype, tensor.device


class Parameter(Tensor):
    """A tensor that a module owns and an optimiser trains. It shares the storage of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        super().__init__(data.storage, data.shape, data.dtype)
        self.storage.origin = None
        self.requires_grad = requires_grad


# The ops make tensors, so they can be imported only now.
from pycnn.core import (  # noqa: E402
    creation,
    dlpack,
    elementwise,
    gathering,
    products,
    random,
    reductions,
    shaping,
)

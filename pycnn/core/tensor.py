"""The Tensor class: its state, and a table of the functions that are also its methods."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from math import prod
from numbers import Integral
from typing import Any, Self
from weakref import ref

from pycnn import dtypes
from pycnn.core import (
    copying,
    creation,
    division,
    elementwise,
    gathering,
    host,
    in_place,
    indexing,
    products,
    reductions,
    shaping,
    sharing,
    tape,
    views,
)
from pycnn.core.context import context
from pycnn.core.elementwise import reflected
from pycnn.core.in_place import composed, method
from pycnn.core.layout import Layout, checked_dim
from pycnn.core.primitives import elementwise as ops
from pycnn.core.primitives.views import Detach, ViewOf
from pycnn.core.storage import Storage
from pycnn.dtypes import DType
from pycnn.problems import Shape

_DETACH = Detach()


def _conversion(dtype: DType) -> Callable[[Tensor], Tensor]:
    return lambda self: elementwise.cast(self, dtype)


def _random(name: str) -> Callable[..., Tensor]:
    return lambda self, *args, **options: getattr(random, name)(self, *args, **options)


class Tensor:
    """An array on a device. Make one with `pycnn.tensor`, `pycnn.zeros` and the like."""

    __slots__ = (
        "__weakref__",
        "_data_writes",
        "_dense",
        "_grad",
        "_hooks",
        "_node",
        "_requires_grad",
        "_view",
        "device",
        "dtype",
        "layout",
        "root",
        "shape",
    )
    is_sparse = is_xpu = is_mps = False
    __array_ufunc__ = None  # so that NumPy leaves `scalar * tensor` to us

    def __init__(
        self,
        root: Storage,
        shape: Shape = (),
        dtype: DType = dtypes.float32,
        layout: Layout | None = None,
    ) -> None:
        if not isinstance(root, Storage):  # PyTorch's Tensor(2, 3) or Tensor([1, 2])
            sizes = [each for each in (shape, dtype, layout) if isinstance(each, Integral)]
            made = creation.legacy(dtypes.float32, root, *sizes)
            root, shape, dtype, layout = made.root, made.shape, made.dtype, None
        self.root = root  # holds the elements, for this tensor and all its aliases
        self.layout = layout  # where they lie in it; None for a plain tensor
        self.device = root.device
        self.shape = shape
        self.dtype = dtype
        self._dense: Storage | None = None
        self._view: ViewOf | None = None
        # Of a `.data` and its views: one count of their writes, which other aliases do not notice.
        self._data_writes: list[builtins.int] | None = None
        self._node: tape.Node | None = None
        self._requires_grad = False
        self._grad: Tensor | None = None
        self._hooks: tape.Hooks | None = None

    @property
    def storage(self) -> Storage:
        """The elements, dense, for a kernel. What it writes there reaches the root."""
        return self.root if self.layout is None else views.dense(self, self.layout)

    def like(self, storage: Storage) -> Tensor:
        """A plain tensor of this shape and dtype."""
        return Tensor(storage, self.shape, self.dtype)

    def alias(self) -> Tensor:
        """The same elements, without any history."""
        alias = Tensor(self.root, self.shape, self.dtype, self.layout)
        alias._data_writes = self._data_writes
        return alias

    # What it is

    @property
    def form(self) -> tuple[Shape, DType, Any]:
        return self.shape, self.dtype, self.device

    def dim(self) -> builtins.int:
        return len(self.shape)

    def numel(self) -> builtins.int:
        return prod(self.shape)

    ndim, ndimension, nelement = property(dim), dim, numel

    def size(self, dim: builtins.int | None = None) -> Any:
        if dim is not None and not self.shape:
            raise IndexError(f"size: there is no dimension {dim} in a tensor of 0 dimensions.")
        return self.shape if dim is None else self.shape[checked_dim("size", dim, self.ndim)]

    def element_size(self) -> builtins.int:
        return self.dtype.itemsize

    def is_floating_point(self) -> builtins.bool:
        return self.dtype in dtypes.FLOATS

    @property
    def is_cuda(self) -> builtins.bool:
        return self.device.type == "cuda"

    def __len__(self) -> builtins.int:
        if not self.shape:
            raise TypeError("A tensor of no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Any:
        return self.flip(0)

    def __contains__(self, value: Any) -> builtins.bool:
        return builtins.bool((self == value).any())

    # Gradients

    @property
    def requires_grad(self) -> builtins.bool:
        return tape.source_of(self) is not None

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        if wanted and not self.is_floating_point():
            raise TypeError(f"Only floating-point tensors have gradients, not {self.dtype} ones.")
        if self.grad_fn is not None and not wanted:
            raise RuntimeError("Only a leaf can stop requiring a gradient. Use detach().")
        if wanted and self._node is None:
            self._view = None  # a leaf is its own base
        self._requires_grad = builtins.bool(wanted)

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> tape.Node | None:
        if self._view is not None:
            self._view.refresh(self)
        return self._node

    @grad_fn.setter
    def grad_fn(self, node: tape.Node | None) -> None:
        self.set_history(node)

    def set_history(self, node: tape.Node | None) -> None:
        if node and self._node and self._node.retained:
            node.retained, self._node.retained = self._node.retained, None
        self._node, self._requires_grad = node, node is not None

    @property
    def is_leaf(self) -> builtins.bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        recorder = context.recorder
        return self._grad if recorder is None else recorder.get_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and (
            grad.shape != self.shape or grad.dtype != self.dtype or grad.device is not self.device
        ):
            raise ValueError(
                f"A gradient must have its tensor's shape, dtype and device, {self.form}, "
                f"not {grad.form}."
            )
        if context.recorder is None:
            self._grad = grad
        else:
            context.recorder.set_grad(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Adds this tensor's gradient to the `grad` of each leaf that it depends on."""
        inputs = [inputs] if isinstance(inputs, Tensor) else inputs
        tape.backward([self], [gradient], retain_graph, create_graph, inputs)

    def _source(self, action: str) -> tape.Node | Tensor:
        if (source := tape.source_of(self)) is None:
            raise RuntimeError(f"{action}: this tensor does not require a gradient.")
        return source

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> tape.HookHandle:
        """`hook` is called with this tensor's gradient, and may return another in its place."""
        return tape.HookHandle(self._source("register_hook"), hook)

    def retain_grad(self) -> None:
        if isinstance(source := self._source("retain_grad"), tape.Node):
            source.retained = ref(self)

    def detach(self) -> Tensor:
        return _DETACH(self)

    def detach_(self) -> Self:
        self._view, self._node, self._requires_grad = None, None, False
        return self

    @property
    def data(self) -> Tensor:
        alias = self.detach()
        alias._data_writes = [0]
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        if self.requires_grad and not other.is_floating_point():
            raise TypeError(f"A tensor that requires a gradient cannot hold {other.dtype} data.")
        if context.tracer is not None:
            context.tracer.replace(self, other)
        if other.form != self.form:
            self.grad = None
        other = _trainable(other) if self._requires_grad else other
        self.root, self.layout, self._dense, self._view = other.root, other.layout, None, None
        self.shape, self.dtype, self.device = other.form

    # On the host, and in other libraries

    tolist, item, __repr__ = host.tolist, host.item, host.describe
    numpy, __array__, memory = sharing.numpy, sharing.as_array, property(sharing.memory)
    __dlpack__, __dlpack_device__ = sharing.to_dlpack, sharing.device_of
    __cuda_array_interface__ = property(sharing.cuda_array_interface)
    __copy__, __deepcopy__, __reduce__ = copying.shallow_copy, copying.deep_copy, copying.pickled

    def __pos__(self) -> Self:
        return self

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.item())

    def __int__(self) -> builtins.int:
        return builtins.int(self.item())

    def __index__(self) -> builtins.int:
        if self.is_floating_point():
            raise TypeError(f"A {self.dtype} tensor cannot be an index. Use .long().")
        return builtins.int(self)

    def __float__(self) -> builtins.float:
        return builtins.float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.shape else repr(self)

    # Devices and types

    to, cpu, cuda = copying.to, copying.cpu, copying.cuda
    pin_memory = copying.pin_memory
    type, type_as = copying.as_type, copying.to
    bool, byte, char, short, int, long = map(_conversion, dtypes.INTEGERS)
    half, bfloat16, float, double = map(_conversion, dtypes.FLOATS)
    new_tensor, new_empty, new_full = creation.new_tensor, creation.new_empty, creation.new_full
    new_zeros, new_ones = creation.new_zeros, creation.new_ones

    # Arithmetic

    add = __add__ = elementwise.add
    sub = __sub__ = elementwise.sub
    mul = multiply = __mul__ = elementwise.mul
    div = divide = true_divide = __truediv__ = division.div
    floor_divide = __floordiv__ = division.floor_divide
    remainder = __mod__ = division.remainder
    __rfloordiv__, __rmod__ = map(reflected, (floor_divide, remainder))
    fmod, trunc = division.fmod, division.trunc
    pow = __pow__ = elementwise.pow
    neg = __neg__ = elementwise.neg
    abs = __abs__ = elementwise.abs
    matmul = __matmul__ = products.matmul
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__ = map(reflected, (add, sub, mul, div, pow))
    dot, mm, bmm = products.dot, products.mm, products.bmm
    addcmul, addcdiv, lerp = elementwise.addcmul, elementwise.addcdiv, elementwise.lerp
    sign, exp, log, sqrt = elementwise.sign, elementwise.exp, elementwise.log, elementwise.sqrt
    sin, cos, erf, expm1 = elementwise.sin, elementwise.cos, elementwise.erf, elementwise.expm1
    log1p, log2, log10 = elementwise.log1p, elementwise.log2, elementwise.log10
    square, rsqrt, reciprocal = elementwise.square, elementwise.rsqrt, elementwise.reciprocal
    round, floor, ceil = elementwise.round, elementwise.floor, elementwise.ceil
    relu, tanh, sigmoid = elementwise.relu, elementwise.tanh, elementwise.sigmoid
    maximum, minimum = elementwise.maximum, elementwise.minimum
    clamp = clip = elementwise.clamp
    clamp_min, clamp_max = elementwise.clamp_min, elementwise.clamp_max
    masked_fill = elementwise.masked_fill

    # Comparisons

    eq, ne = elementwise.eq, elementwise.ne
    lt = __lt__ = elementwise.lt
    le = __le__ = elementwise.le
    gt = __gt__ = elementwise.gt
    ge = __ge__ = elementwise.ge
    __and__ = __rand__ = elementwise.bitwise_and
    __or__ = __ror__ = elementwise.bitwise_or
    __xor__ = __rxor__ = elementwise.bitwise_xor
    __invert__, logical_not = elementwise.bitwise_not, elementwise.logical_not
    logical_and, logical_or = elementwise.logical_and, elementwise.logical_or
    isnan, isinf, isfinite = elementwise.isnan, elementwise.isinf, elementwise.isfinite
    equal, isclose, allclose = host.equal, host.isclose, host.allclose
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    # Changes in place

    add_ = __iadd__ = in_place.add_
    sub_ = __isub__ = in_place.sub_
    mul_ = __imul__ = method(ops.mul)
    div_ = __itruediv__ = method(ops.div)
    floor_divide_ = __ifloordiv__ = composed(floor_divide)
    remainder_ = __imod__ = composed(remainder)
    floor_, clamp_min_, clamp_max_ = map(composed, (floor, clamp_min, clamp_max))
    pow_ = __ipow__ = composed(pow)
    clamp_ = clip_ = in_place.clamp_
    copy_, fill_, zero_ = in_place.copy_, in_place.fill_, in_place.zero_
    neg_, abs_, sign_, exp_, log_ = map(method, (ops.neg, ops.abs, ops.sign, ops.exp, ops.log))
    sqrt_, relu_, tanh_, sigmoid_ = map(method, (ops.sqrt, ops.relu, ops.tanh, ops.sigmoid))
    __iand__, __ior__, __ixor__, round_ = map(composed, (__and__, __or__, __xor__, round))
    addcmul_, addcdiv_, lerp_, masked_fill_ = map(composed, (addcmul, addcdiv, lerp, masked_fill))
    index_add_ = gathering.index_add_
    scatter_, scatter_add_ = gathering.scatter_, gathering.scatter_add_
    uniform_, normal_, random_ = map(_random, ("uniform_", "normal_", "random_"))
    bernoulli, bernoulli_ = map(_random, ("bernoulli", "bernoulli_"))

    # Shapes

    clone, contiguous = shaping.clone, shaping.contiguous
    is_contiguous, stride = shaping.is_contiguous, shaping.stride
    view, view_as = shaping.view, shaping.view_as
    reshape, reshape_as = shaping.reshape, shaping.reshape_as
    flatten, unflatten = shaping.flatten, shaping.unflatten
    squeeze, unsqueeze = shaping.squeeze, shaping.unsqueeze
    permute, transpose, t, T = shaping.permute, shaping.transpose, shaping.t, property(shaping.t)
    expand, expand_as, repeat = shaping.expand, shaping.expand_as, shaping.repeat
    movedim = moveaxis = shaping.movedim
    swapaxes, unfold, tile, roll = transpose, shaping.unfold, shaping.tile, shaping.roll
    narrow, select = shaping.narrow, shaping.select
    split, chunk, unbind = shaping.split, shaping.chunk, shaping.unbind

    # Choosing elements

    __getitem__, __setitem__ = indexing.get, indexing.assign
    gather, index_select, flip = gathering.gather, gathering.index_select, gathering.flip
    scatter, scatter_add, index_add = gathering.scatter, gathering.scatter_add, gathering.index_add
    sort, argsort, topk = gathering.sort, gathering.argsort, gathering.topk
    nonzero, repeat_interleave = gathering.nonzero, gathering.repeat_interleave

    # Reductions

    sum, mean, sum_to_size = reductions.sum, reductions.mean, reductions.sum_to_size
    var, std, norm, diff = reductions.var, reductions.std, reductions.norm, reductions.diff
    max, amax, argmax = reductions.max, reductions.amax, reductions.argmax
    min, amin, argmin = reductions.min, reductions.amin, reductions.argmin
    any, all, logsumexp = reductions.any, reductions.all, reductions.logsumexp
    softmax, log_softmax = reductions.softmax, reductions.log_softmax


def _trainable(data: Tensor) -> Tensor:
    """A read-only tensor is a copy already, so another loses nothing."""
    return data.detach().clone() if data.root.read_only else data


class Parameter(Tensor):
    """A tensor that a module owns and an optimiser trains. It shares the memory of `data`."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        data = _trainable(data)
        super().__init__(data.root, data.shape, data.dtype, data.layout)
        self.requires_grad = requires_grad


from pycnn.core import random  # noqa: E402  (it names Tensor as it is imported)

"""Mixed precision: products in 16 bits or TF32, from float32 master weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from pycnn import core
from pycnn.backends import Device
from pycnn.core.context import context, setting
from pycnn.core.recorder import eagerly
from pycnn.core.storage import Storage, allocate, copying, run
from pycnn.dtypes import HALVES, DType, bfloat16, float16, float32

if TYPE_CHECKING:
    from pycnn.backends.cpu import CpuDevice
    from pycnn.backends.cuda.device import CudaDevice
    from pycnn.core.tensor import Tensor

PRECISIONS = {"float32": float32, "tf32": float32, "bfloat16": bfloat16, "float16": float16}


def precision(name: str) -> Any:
    """A context, or a decorator, that sets the arithmetic of convolutions and matrix products.

    Sums stay in float32, as do parameters and their gradients. A CPU with no instructions for
    that precision computes in float32.
    """
    if name not in PRECISIONS:
        raise ValueError(f"The precision is one of {tuple(PRECISIONS)}, not {name!r}.")
    return setting("precision", (name, name))


def fastest_precision(device: Device) -> str:
    """bfloat16 leads where tensor cores take both 16-bit types, as it needs no loss scale."""
    fast = tensor_core_types(device)
    return next((name for name in ("bfloat16", "float16") if name in fast), "float32")


def resolve_precision(name: str, device: Device) -> str:
    """The precision in which the device really computes when asked for this one, or for "auto"."""
    if name == "auto":
        return fastest_precision(device)
    if name not in PRECISIONS:
        raise ValueError(f"The precision is one of {('auto', *PRECISIONS)}, not {name!r}.")
    if (device.type == "cpu" or name == "tf32") and name not in tensor_core_types(device):
        return "float32"
    return name


def tensor_core_types(device: Device) -> tuple[str, ...]:
    """The narrow types that the device has instructions to multiply."""
    if device.type == "cpu":
        return ("bfloat16",) if cast("CpuDevice", device).target.has_bfloat16 else ()
    return cast("CudaDevice", device).arch.tensor_core_types


def _asked(device: Device) -> str:
    return context.precision[device.type != "cpu"]


def is_mixed(device: Device) -> bool:
    return PRECISIONS[_asked(device)] in HALVES


def narrowed(total: Tensor, dtype: DType) -> Tensor:
    """A float32 sum or loss of 16-bit values, in their type. Mixed precision leaves it as it is."""
    return total.to(dtype) if dtype in HALVES and not is_mixed(total.device) else total


def arithmetic(op: str, x: Tensor, w: Tensor) -> tuple[DType, bool]:
    """The type in which to multiply x by w, and whether TF32 may stand in for it."""
    name = _asked(x.device)
    if name != "float32" and (x.device.type != "cpu" or name in tensor_core_types(x.device)):
        if is_mixed(x.device) and {x.dtype, w.dtype} <= {float32, *HALVES}:
            return PRECISIONS[name], False
        if x.dtype == w.dtype == float32:
            return float32, True
    if x.dtype != w.dtype:
        raise TypeError(
            f"{op}: the input is {x.dtype} but the weights are {w.dtype}. "
            f"Convert the input with .to(pycnn.{w.dtype})."
        )
    return x.dtype, False


class WeightCopy:
    """The 16-bit copy of a float32 parameter, good for one version of it."""

    __slots__ = ("cast", "dtype", "storage", "version")

    def __init__(self, master: Tensor, dtype: DType) -> None:
        self.dtype = dtype
        self.cast = copying(master.numel(), master.dtype, dtype)
        self.storage = allocate(master.device, master.numel() * dtype.itemsize)
        self.version = -1

    def refresh(self, master: Storage) -> None:
        if self.version != master.version or master.is_shared:
            run(self.cast, master.device, master, self.storage)
            self.version = master.version


def current_weight_copy(master: Storage) -> WeightCopy | None:
    weight_copy = master.weight_copy
    if weight_copy is None or weight_copy.version != master.version:
        return None
    if context.recorder is not None:
        context.recorder.weight_copies[weight_copy] = master
    return weight_copy


def weights_as(w: Tensor, dtype: DType) -> Storage:
    """The values of w in that type. A parameter keeps the copy until it changes."""
    master = w.storage
    if w.dtype == dtype:
        return master
    recorder = context.recorder
    if isinstance(w, core.Parameter) and not (recorder and recorder.has_written(master)):
        with eagerly():
            if master.weight_copy is None or master.weight_copy.dtype != dtype:
                master.weight_copy = WeightCopy(w, dtype)
            master.weight_copy.refresh(master)
    weight_copy = current_weight_copy(master)
    if weight_copy is not None and weight_copy.dtype == dtype:
        return weight_copy.storage
    return run(copying(w.numel(), w.dtype, dtype), w.device, master)[0]

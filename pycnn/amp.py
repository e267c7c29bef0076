"""Mixed precision under PyTorch's names."""

from typing import Any

from pycnn.core.context import context, setting
from pycnn.core.creation import as_dtype
from pycnn.dtypes import HALVES, bfloat16, float16
from pycnn.optim import GradScaler

__all__ = ["GradScaler", "autocast"]

_DEFAULTS = {"cpu": bfloat16, "cuda": float16, "sim": float16}


class autocast(setting):
    """A context, or a decorator: `pycnn.precision` for the tensors on one type of device."""

    def __init__(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type not in _DEFAULTS:
            raise ValueError(f"autocast: the device type is 'cpu' or 'cuda', not {device_type!r}.")
        dtype = _DEFAULTS[device_type] if dtype is None else as_dtype(dtype)
        self._on_cpu = device_type == "cpu"
        super().__init__("precision", dtype.name if enabled and dtype in HALVES else "float32")

    def entered(self) -> Any:
        cpu, gpus = context.precision
        return (self._value, gpus) if self._on_cpu else (cpu, self._value)

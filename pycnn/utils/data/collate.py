"""Turning examples into a batch of tensors."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from pycnn.backends import Device, get_device
from pycnn.core import Tensor
from pycnn.core.context import context
from pycnn.core.creation import as_tensor, tensor
from pycnn.core.shaping import stack
from pycnn.core.sharing import from_array
from pycnn.dtypes import Array


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks examples, part by part. Arrays, numbers and PyTorch's tensors become tensors."""
    first = batch[0]
    if isinstance(first, Tensor):
        return _stacked(batch)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, int):
        return tensor(batch)
    if isinstance(first, Mapping):
        return _like(first, [default_collate([each[key] for each in batch]) for key in first])
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, batch))) > 1:
            raise RuntimeError(f"A batch's examples need one length, not {sorted(lengths)}.")
        return _like(first, [default_collate(part) for part in zip(*batch, strict=True)])
    arrays = [np.asarray(each) for each in batch]
    if len({(each.shape, each.dtype) for each in arrays}) == 1:
        return _from_rows(arrays, get_device())
    # NumPy would promote the types differently.
    return tensor(np.array(arrays)) if isinstance(first, float) else stack([*map(tensor, arrays)])


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`stack` costs an op for each tensor, so plain ones on the CPU are joined as bytes."""
    shape, dtype, device = tensors[0].form
    plain = device.type == "cpu" and len(shape) < 4 and context.recorder is None
    if not plain or any(x.form != (shape, dtype, device) or x.requires_grad for x in tensors):
        return stack(tensors)
    rows: list[Any] = [each.storage.memory for each in tensors]
    return _from_rows([row.view(dtype).reshape(shape) for row in rows], device)


def _from_rows(rows: list[Array], device: Device) -> Tensor:
    if device.type != "cpu" or rows[0].ndim != 3:
        return tensor(np.array(rows), device=device)
    # For images, pooled memory spares page faults, and our kernel puts channels last sooner.
    memory: Any = device.allocate(len(rows) * rows[0].nbytes)
    images = memory.view(rows[0].dtype).reshape(len(rows), *rows[0].shape)
    np.stack(rows, out=images)
    return from_array(images, device).clone()


def default_convert(data: Any) -> Any:
    """One example with its arrays as tensors, for a loader that makes no batches."""
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind not in "OSU":
        return as_tensor(data, device=get_device())
    if isinstance(data, Mapping):
        return _like(data, [default_convert(data[key]) for key in data])
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _like(data, [default_convert(part) for part in data])
    return data


def _like(container: Any, parts: list[Any]) -> Any:
    """A container of the same kind, where that can be made, with other parts."""
    if hasattr(container, "_fields"):
        return type(container)(*parts)
    keyed = isinstance(container, Mapping)
    items = dict(zip(container if keyed else range(len(parts)), parts, strict=True))
    if not hasattr(container, "__setitem__"):
        return items if keyed else parts
    result = copy(container)
    for key, part in items.items():
        result[key] = part
    return result

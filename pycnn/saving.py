"""Saving and loading state as safetensors. Nothing is pickled, so a file cannot run code."""

import json
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pycnn.backends import get_device
from pycnn.core import Parameter, Tensor
from pycnn.core.creation import Where, tensor
from pycnn.dtypes import Array
from pycnn.files import replacing
from pycnn.nn import Module

# The metadata entry that holds, as JSON, all of a state but its tensors.
_STRUCTURE = "pycnn.structure"
# The structure's outermost tag. Files of the first format have none.
_FORMAT = "format 2"


class NumberedByAssignment(list[int]):
    """A group's parameter numbers from a file of the first format; see nn/assignment_order.py."""


def save(
    state: Any, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a state_dict, or any nest of dicts, lists, tensors, numbers and text, atomically.

    Of a whole module it writes the state_dict, which is then what `load` gives.
    """
    from safetensors.numpy import save as serialise

    arrays: dict[str, Array] = {}
    structure = {
        _FORMAT: _encode(state.state_dict() if isinstance(state, Module) else state, "", arrays)
    }
    header = {**(metadata or {}), _STRUCTURE: json.dumps(structure)}
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    with replacing(target) as partial:
        partial.write_bytes(serialise(arrays, header))


def load(
    path: str | os.PathLike[str], map_location: Where = "cpu", *, weights_only: bool = True
) -> Any:
    """What `save` wrote, or the tensors of any other safetensors file, on the device given."""
    if not weights_only:
        raise ValueError("load: weights_only=False would mean unpickling, which pycnn never does.")
    device = get_device(map_location)
    with _opened(path) as file:
        names = file.keys()
        tensors = {name: tensor(file.get_tensor(name), device=device) for name in names}
        structure = (file.metadata() or {}).get(_STRUCTURE)
        if structure is None:
            return tensors
        if isinstance(nest := json.loads(structure), dict) and _FORMAT in nest:
            return _decode(nest[_FORMAT], tensors)
        state = _decode(nest, tensors)
        _mark_optimiser_groups(state)
        return state


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    with _opened(path) as file:
        return {key: text for key, text in (file.metadata() or {}).items() if key != _STRUCTURE}


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a safetensors file that pycnn can read: {error}"
        ) from error


def _encode(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """JSON for a value. Each container is tagged with its kind, so keys and tuples survive."""
    if isinstance(value, Tensor | np.ndarray):
        if name in arrays:
            raise ValueError(f"save: two tensors would both be named {name!r}.")
        copied = value if isinstance(value, Tensor) else tensor(value, device="cpu")
        arrays[name] = np.array(copied.numpy(), order="C")
        if isinstance(value, Parameter):
            return {"parameter": [name, value.requires_grad]}
        return {"leaf" if copied.requires_grad else "tensor": name}

    def inner(key: Any, item: Any) -> Any:
        return _encode(item, f"{name}.{key}" if name else str(key), arrays)

    if isinstance(value, Mapping):
        items = {"dict": [[inner(key, key), inner(key, item)] for key, item in value.items()]}
        versions = getattr(value, "_metadata", None)  # of the modules that gave a state_dict
        return items if versions is None else {"state_dict": [items, inner("", versions)]}
    if isinstance(value, NumberedByAssignment):
        return {"numbered by assignment": value}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [inner(*pair) for pair in enumerate(value)]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"save: {name or 'the state'} is a {type(value).__name__}, which cannot be stored. "
        "For a model or an optimiser, save its state_dict()."
    )


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "leaf":
        return tensors[content].requires_grad_()
    if kind == "parameter":
        return Parameter(tensors[content[0]], content[1])
    if kind == "state_dict":
        state: Any = OrderedDict(_decode(content[0], tensors))
        state._metadata = _decode(content[1], tensors)
        return state
    if kind == "dict":
        return {_decode(key, tensors): _decode(item, tensors) for key, item in content}
    kinds = {"list": list, "tuple": tuple, "numbered by assignment": NumberedByAssignment}
    return kinds[kind](_decode(item, tensors) for item in content)


def _mark_optimiser_groups(value: Any, key: Any = None) -> None:
    if isinstance(value, dict):
        if key == "param_groups" and isinstance(value.get("params"), list):
            value["params"] = NumberedByAssignment(value["params"])
        for name, item in value.items():
            _mark_optimiser_groups(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            _mark_optimiser_groups(item, key)

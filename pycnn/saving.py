"""Saving and loading state as safetensors. Nothing is pickled, so a file cannot run code."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pycnn.backends import get_device
from pycnn.core import Tensor
from pycnn.core.creation import Where, tensor
from pycnn.dtypes import Array
from pycnn.files import replacing

# The metadata entry that holds, as JSON, all of a nested state but its tensors.
_STRUCTURE = "pycnn.structure"


def save(
    state: Any, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a state_dict, or any nest of dicts, lists, tensors, numbers and text, atomically."""
    from safetensors.numpy import save as serialise

    arrays: dict[str, Array] = {}
    structure = _encode(state, "", arrays)
    header = dict(metadata or {})
    plain = isinstance(state, Mapping) and list(state) == list(arrays)
    if not (plain and all(isinstance(value, Tensor | np.ndarray) for value in state.values())):
        header[_STRUCTURE] = json.dumps(structure)
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    with replacing(target) as partial:
        partial.write_bytes(serialise(arrays, header or None))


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
        return tensors if structure is None else _decode(json.loads(structure), tensors)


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
        return {"tensor": name}

    def inner(key: Any, item: Any) -> Any:
        return _encode(item, f"{name}.{key}" if name else str(key), arrays)

    if isinstance(value, Mapping):
        return {"dict": [[inner(key, key), inner(key, item)] for key, item in value.items()]}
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
    if kind == "dict":
        return {_decode(key, tensors): _decode(item, tensors) for key, item in content}
    return {"list": list, "tuple": tuple}[kind](_decode(item, tensors) for item in content)

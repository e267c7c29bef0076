"""Arguments and results, as nests of tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pycnn.core import Tensor


def mapped(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The tree with each leaf of that kind changed."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is dict:
        return {key: mapped(item, kind, change) for key, item in tree.items()}
    if type(tree) is list or isinstance(tree, tuple):
        items = [mapped(item, kind, change) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return tree


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def is_trained(tensor: Tensor) -> bool:
    """Whether an argument gathers a gradient, and so must be used itself rather than copied."""
    return tensor._requires_grad and tensor.grad_fn is None


def signature(tree: Any, inputs: list[Tensor]) -> Any:
    """All about the arguments that a recording depends on. Collects the tensors to copy in."""
    if isinstance(tree, Tensor):
        if is_trained(tree):
            return _Same(tree)
        inputs.append(tree)
        return tree.shape, tree.dtype, tree.device, tree._requires_grad
    if type(tree) is list or isinstance(tree, tuple):
        return type(tree), *[signature(item, inputs) for item in tree]
    if type(tree) is dict:
        return dict, *[(key, signature(item, inputs)) for key, item in tree.items()]
    if isinstance(tree, np.ndarray):
        raise TypeError("A compiled function takes tensors, not NumPy arrays. Use pycnn.tensor.")
    return (type(tree), tree) if is_plain(tree) else _Same(tree)


def is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str | bytes | np.generic | np.dtype | range)

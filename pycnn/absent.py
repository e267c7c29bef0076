"""The error for a name that PyTorch has and pycnn does not."""

from collections.abc import Callable
from typing import NoReturn

ADVICE = (
    'To use it with pycnn\'s kernels, keep PyTorch and call torch.compile(model, backend="pycnn").'
)


def absent(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module of that name."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"module {module!r} has no attribute {name!r}. Is it PyTorch's? {ADVICE}"
        )

    return refuse

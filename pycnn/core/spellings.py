"""NumPy's names for arguments, which PyTorch takes too."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_OURS = {"axis": "dim", "keepdims": "keepdim"}


def takes_axis(function: Function) -> Function:
    @wraps(function)
    def spelt(*args: Any, **options: Any) -> Any:
        if options and not options.keys().isdisjoint(_OURS):
            renamed = {_OURS[name]: options.pop(name) for name in _OURS if name in options}
            return function(*args, **options, **renamed)
        return function(*args, **options)

    return cast(Function, spelt)

"""pycnn has no TorchScript. These are only the marks that models carry for its sake."""

from typing import Any

from pycnn.absent import absent


def is_scripting() -> bool:
    return False


def unused(function: Any) -> Any:
    return function


is_tracing, export, _overload_method = is_scripting, unused, unused
__getattr__ = absent(__name__)

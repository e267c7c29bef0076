"""pycnn has no FX. This is only the mark that models carry for its sake."""

from typing import Any

from pycnn.absent import absent


def wrap(fn_or_name: Any) -> Any:
    return fn_or_name


__getattr__ = absent(__name__)

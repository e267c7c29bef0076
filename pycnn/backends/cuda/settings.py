"""Settings that come from the environment."""

import os
from collections.abc import Sequence


def whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}.")
    return int(text)


def choice(variable: str, options: Sequence[str]) -> str:
    """The first option is the default."""
    text = os.environ.get(variable) or options[0]
    if text not in options:
        raise ValueError(f"{variable} must be one of {list(options)}, not {text!r}.")
    return text

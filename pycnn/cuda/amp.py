"""The older spellings of `pycnn.amp`."""

from typing import Any

from pycnn import amp


def autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> amp.autocast:
    return amp.autocast("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(None, *args, **options)

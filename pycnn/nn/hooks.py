"""The handle that registering a hook gives back."""

from collections import OrderedDict
from typing import Any, Self


class RemovableHandle:
    """Adds a hook to a table. `remove`, or the end of a `with` block, takes it out again."""

    def __init__(self, hooks: OrderedDict[Any, Any], hook: Any, prepend: bool = False) -> None:
        self._hooks, self.id = hooks, object()
        hooks[self.id] = hook
        hooks.move_to_end(self.id, last=not prepend)

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

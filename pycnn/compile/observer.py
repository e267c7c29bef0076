"""Which Python code really ran during one call of a compiled function."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Literal

from pycnn.compile.names import names

# Code that depends only on its arguments, or that tells the recorder what else it depends on.
_OWN_LAYERS = "amp autograd backends check compile core dtypes nn optim problems reference sim"
_TRUSTED = {"abc", "collections.abc", "_collections_abc"}
_TRUSTED |= {f"numpy._core.{name}" for name in ("fromnumeric", "multiarray", "numeric", "_methods")}
_DEPENDENCIES = {"cuda", "cupy", "ml_dtypes", "numpy", *sys.stdlib_module_names}
_THREADS = {"threading", "queue", "concurrent.futures.thread", "multiprocessing.pool"}

Origin = Literal["library", "dependency", "user"]


@cache
def origin(module: object) -> Origin:
    package, layer, *_ = *str(module).split("."), ""
    if module in _TRUSTED or (package == "pycnn" and layer in _OWN_LAYERS.split()):
        return "library"
    generated = package.startswith("namedtuple_")
    return "dependency" if generated or package in _DEPENDENCIES else "user"


def _origin_of(frame: FrameType) -> Origin:
    return origin(frame.f_globals.get("__name__"))


class Observer:
    """Collects the frames that start, and the built-in functions that they call."""

    def __init__(self, interrupt: Callable[[str], None]) -> None:
        self._interrupt = interrupt
        # Code and its globals, by the ids of both, as equal code can belong to two modules.
        self.user: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self.library: dict[CodeType, str] = {}  # with the name of its module
        self.borrowed: set[CodeType] = set()  # of dependencies, run by the library for itself
        self.builtins: set[int] = set()
        self.reflected: set[type] = set()  # whose instances had attributes looked up by string
        self.meets_threads = False
        self.is_complete = False
        self.schedules_settled = True  # whether each scheduler was stepped in a settled state
        self._skipped: FrameType | None = None  # nothing counts until this frame returns
        self._thread = get_ident()
        self._collections = 0  # under way; if one end of one is missed, the call is never complete
        self._is_settled: Callable[[], bool] = bool

    def start(self, is_settled: Callable[[], bool]) -> None:
        """A thread has one profile function, so a profiler that is running keeps its place."""
        self._is_settled = is_settled
        if sys.getprofile() is None:
            # What the garbage collector runs is no part of the call, other callbacks included.
            gc.callbacks.insert(0, self._collection_starts)
            gc.callbacks.append(self._collection_ends)
            sys.setprofile(self._event)

    def stop(self) -> None:
        del self._interrupt, self._is_settled  # or a kept observer would keep the call's tensors
        if sys.getprofile() == self._event:
            sys.setprofile(None)
            # At a debugger's prompt no events arrive, not even that of this very call.
            self.is_complete = Observer.stop.__code__ in self.library
        if self._collection_starts in gc.callbacks:
            gc.callbacks.remove(self._collection_starts)
            gc.callbacks.remove(self._collection_ends)

    def _collection_starts(self, phase: str, info: object) -> None:
        self._collections += phase == "start" and get_ident() == self._thread

    def _collection_ends(self, phase: str, info: object) -> None:
        self._collections -= phase == "stop" and get_ident() == self._thread

    @contextmanager
    def paused(self) -> Iterator[None]:
        if running := sys.getprofile() == self._event:
            sys.setprofile(None)
        try:
            yield
        finally:
            if running:
                sys.setprofile(self._event)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._collections:
            return
        if self._skipped is not None:
            if event == "return" and frame is self._skipped:
                self._skipped = None
        elif event == "c_call":
            self.builtins.add(id(arg))
        elif event == "call":
            self._enter(frame)

    def _enter(self, frame: FrameType) -> None:
        code, module, caller = frame.f_code, frame.f_globals.get("__name__", ""), frame
        while _origin_of(caller) == "dependency" and caller.f_back:
            caller = caller.f_back
        if _origin_of(caller) != "library":
            self.user[id(code), id(frame.f_globals)] = code, frame.f_globals
            if "self" in names(code).reflects_on:
                self.reflected.add(type(frame.f_locals.get(code.co_varnames[0])))
            if module in _THREADS:
                self.meets_threads = True
                self._interrupt("work with other threads")
        elif caller is not frame:
            self.borrowed.add(code)
        else:
            self.library[code] = module
            # Each replay steps a scheduler again, so what that reads and changes is not frozen.
            if code.co_name == "step" and module.endswith("scheduler"):
                self._skipped = frame
                self.schedules_settled &= self._is_settled()
            elif module.startswith("pycnn.backends"):
                self._skipped = frame
                is_method = "Device." in code.co_qualname and code.co_name[0] != "_"
                if is_method and frame.f_back and _origin_of(frame.f_back) != "library":
                    self._interrupt("direct use of a device")

    def covers(self, other: Observer) -> bool:
        """Whether the other call ran no user code that this one did not."""
        return other.user.keys() <= self.user.keys() and other.reflected <= self.reflected

"""A compiled function: its recordings, and the choice of the one that fits a call."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import update_wrapper
from types import MethodType
from typing import Any

from pycnn.backends import Device, get_device
from pycnn.compile.arena import Arena
from pycnn.compile.program import Program
from pycnn.compile.recording import Recording
from pycnn.compile.report import Report, report
from pycnn.compile.trees import signature
from pycnn.core import Tensor
from pycnn.core.context import context

# How many recordings a function keeps, and how many in a row it makes before it warns.
_MAX_PROGRAMS = 16
_PATIENCE = 8


class Compiled:
    """Call it as the function itself. Other attributes are those of the function or module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        update_wrapper(self, function, updated=())
        self.recordings = 0
        self._misses = 0
        self._programs: list[tuple[Any, Program]] = []  # the most recently used comes first
        self._latest: Program | None = None
        self._arenas: dict[Device, Arena] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **options: Any) -> Any:
        if context.recorder is not None:
            return self.__wrapped__(*args, **options)
        inputs: list[Tensor] = []
        given = signature(args, inputs), signature(options, inputs) if options else None
        key = context.grad_enabled, context.precision, given
        with self._lock:
            program = self._latest = self._find(key) or self._record(key, args, options)
            return program(inputs)

    def _find(self, key: Any) -> Program | None:
        for at, (known, program) in enumerate(self._programs):
            if known == key and program.guard.holds():
                self._programs.insert(0, self._programs.pop(at))
                self._misses = 0
                return program
        return None

    def _record(self, key: Any, args: Any, options: Any) -> Program:
        recording = Recording(hurried=self._misses > 1)
        recording.record(self.__wrapped__, args, options)
        device = recording.device or get_device("cpu")
        program = Program(recording, self._arenas.setdefault(device, Arena(device)))
        # A function that changed Python's own state must run again next time, to do so again.
        if program.guard.holds() and not recording.escaped:
            self._programs.insert(0, (key, program))
            del self._programs[_MAX_PROGRAMS:]
        self.recordings += 1
        self._misses += 1
        if self._misses == _PATIENCE:
            warnings.warn(
                f"pycnn.compile has recorded this function {_PATIENCE} times in a row, which is "
                "slower than not compiling it. Its shapes or a Python value that it uses keep "
                "changing, it draws on Python's random numbers, or it stores a tensor somewhere "
                "instead of returning it.",
                stacklevel=3,
            )
        return program

    def plan(self) -> Report:
        """The kernels of the latest call, each with its time. No tensor changes."""
        if self._latest is None:
            raise RuntimeError("A compiled function has no plan until it has been called.")
        with self._lock:
            return report(self._latest)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is compiled apart for each instance."""
        if instance is None:
            return self
        bound = Compiled(self.__wrapped__.__get__(instance, owner))
        return vars(instance).setdefault(self.__name__, bound)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        if not isinstance(found, MethodType):
            return found

        def forwarded(*args: Any, **options: Any) -> Any:
            result = found(*args, **options)
            return self if result is self.__wrapped__ else result  # as from eval() or to()

        return forwarded

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return Compiled(deepcopy(self.__wrapped__, memo))

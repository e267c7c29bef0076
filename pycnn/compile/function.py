"""A compiled function: each call is traced, unless an earlier one is proven to have done the same.

A proof takes two calls. The first shows what state the function can reach. The second starts from
that state and leaves it as it was, so it has no side effects, and any call from there is the same.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, cast

from pycnn.backends import default_choice, get_device
from pycnn.compile.arguments import containers_in, signature, tensors_in
from pycnn.compile.guard import TENSOR_STATE, Doubt, Guard
from pycnn.compile.observer import Observer
from pycnn.compile.program import Binding, Programs
from pycnn.compile.reach import Reach
from pycnn.compile.recording import Recording
from pycnn.compile.replay import Replay
from pycnn.compile.report import Report, report
from pycnn.compile.schedules import guard_schedules
from pycnn.core import Tensor, tape
from pycnn.core.context import context, setting
from pycnn.core.recorder import eagerly
from pycnn.core.storage import Storage

_MAX_ENTRIES = 16
# Looking for a proof costs a few traces, so after this many failures in a row it becomes rare.
_PATIENCE, _RETRY_EVERY = 8, 32
_TAPE_USERS: tuple[Any, ...] = tape.propagate, Tensor.register_hook, Tensor.retain_grad


class _Call:
    """The arguments of one call, and the key that a recording of it is filed under."""

    __slots__ = ("args", "key", "options", "others", "tensors")

    def __init__(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.args, self.options = args, options
        tensors: list[Tensor] = []
        others: list[Any] = []
        named = signature(options, tensors, others) if options else None
        given = []
        for each in args:  # a comprehension would cost a call
            given.append(signature(each, tensors, others))
        self.key = context.grad_enabled, context.precision, context.exact, given, named
        self.tensors, self.others = tensors, others

    def state(self) -> Any:
        """All that the function must leave as it is, but for the tensors' values."""
        again = _Call(self.args, self.options)
        return again.key, [(id(each), TENSOR_STATE(each)) for each in again.tensors]


class _Entry(NamedTuple):
    key: Any
    guard: Guard
    observer: Observer
    unwatched: set[Storage]  # that it writes, such as a generator's state
    binding: Binding | None = None
    replay: Replay | None = None  # None until it is proven

    def proves(self, later: _Entry) -> bool:
        """State that each call makes anew, as a new optimiser's, must not last over replays."""
        is_covered = self.observer.covers(later.observer) and later.unwatched <= self.unwatched
        return is_covered and self.guard.holds()


class Compiled:
    """Call it as the function itself. Other attributes are those of the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self.traces = 0  # how many calls have run the function's Python
        self.doubt: str | None = None  # why the latest of them could not be proven
        self._programs = Programs()
        self._entries: list[_Entry] = []  # the most recently used comes first
        self._failures = 0
        self._meets_threads = False

    @property
    def recordings(self) -> int:
        """How many programs have been fused and planned."""
        return self._programs.made

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if context.recorder is not None or context.tracer is not None:
            return self.__wrapped__(*args, **options)
        call, entries, candidate = _Call(args, options), self._entries, None
        with self._programs.lock:
            for at, entry in enumerate(entries):
                if entry.key == call.key and entry.guard.holds():
                    if (replay := entry.replay) and (inputs := replay.accept(call.tensors)):
                        if at:
                            entries.insert(0, entries.pop(at))
                        self._failures, self._programs.latest = 0, replay.binding.program
                        return replay(*inputs, partial(_run_again, self.__wrapped__, call, entry))
                    candidate = candidate or entry
        return self._trace(call, candidate)

    def _trace(self, call: _Call, candidate: _Entry | None) -> Any:
        trusted = candidate is not None and not candidate.guard.has_arrays
        recording, state = Recording(self._programs, call.tensors, trusted), call.state()
        observer = recording.observer
        may_retry = self._failures < _PATIENCE or self._failures % _RETRY_EVERY == 0
        is_hopeful = may_retry or candidate is not None
        self.traces += 1

        def is_settled() -> bool:
            return candidate is None or (candidate.guard.holds() and call.state() == state)

        try:
            with setting("recorder", recording):
                try:
                    if is_hopeful or self._meets_threads:
                        observer.start(is_settled)
                    returned = self.__wrapped__(*call.args, **call.options)
                finally:
                    observer.stop()
            self._failures += observer.is_complete or not is_hopeful
            self._meets_threads |= observer.meets_threads
            if not is_hopeful:
                return returned
            with self._programs.lock:
                self._drop_unproven(call.key)
                try:
                    if call.state() != state:
                        raise Doubt("it changes its arguments, or a mode")
                    entry, replay = self._prove(call, candidate, recording, returned)
                except Doubt as doubt:
                    self.doubt = str(doubt)
                    return returned
                if entry.replay or may_retry:
                    self._entries[:] = entry, *self._entries[: _MAX_ENTRIES - 1]
                rerun = partial(_run_again, self.__wrapped__, call, entry)
                return replay.finish(recording, returned, rerun) if replay else returned
        finally:
            recording.flush()  # even after an exception, all that came before it takes effect

    def _prove(
        self, call: _Call, candidate: _Entry | None, recording: Recording, returned: Any
    ) -> tuple[_Entry, Replay | None]:
        """An entry for later calls, and a replay if one can do this call's own work."""
        observer = recording.observer
        if recording.doubt:
            raise Doubt(recording.doubt)
        reach = Reach(observer, [self.__wrapped__, *call.others])
        guard = reach.guard
        guard.conditions += recording.conditions
        if get_device.__code__ in observer.library:
            choice = default_choice()
            guard.conditions.append(lambda: default_choice() == choice)
        if not guard.holds() or _shows_changing_settings(recording, reach):
            raise Doubt("it sets or reads the options of an optimiser that it steps")
        if schedulers := [cast(Any, hook).scheduler for hook in recording.after]:
            shared = reach.seen.keys() | containers_in((call.args, call.options))
            schedules = guard_schedules(schedulers, shared, observer.schedules_settled)
            guard.conditions.append(schedules.holds)
        uses_tape = any(each.__code__ in observer.library for each in _TAPE_USERS)
        if uses_tape and any(each._node or each._hooks for each in call.tensors):
            raise Doubt("it may reach into an argument's history or hooks")
        unproven = _Entry(call.key, guard, observer, recording.written() - guard.storages.keys())
        proven = candidate is not None and candidate.proves(unproven)
        self.doubt = None if proven else "the Python state that it can reach keeps changing"
        if not recording.is_whole:
            if proven:
                raise Doubt("it uses a tensor that NumPy shares, and can reach an array")
            return unproven, None
        replay = Replay(recording, reach, (call.args, call.options), returned)
        # Until the proof, a result's history may have been kept, and binding is a gamble.
        if not proven and (replay.backward or self._failures > 1):
            return unproven, None
        known = (each and each.binding for each in (candidate, *self._entries))
        replay.bind(recording, list(filter(None, known)))
        if proven:
            self._failures = 0
        return unproven._replace(binding=replay.binding, replay=replay if proven else None), replay

    def _drop_unproven(self, key: Any) -> None:
        self._entries[:] = (each for each in self._entries if each.replay or each.key != key)

    def plan(self) -> Report:
        """The kernels of the latest call, each with its time. No tensor changes."""
        with self._programs.lock, eagerly():
            if (program := self._programs.latest) is None:
                raise RuntimeError("A compiled function has no plan until it has been called.")
            return report(program, self.doubt if self.traces > 2 else None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is compiled apart for each instance."""
        if instance is None or not hasattr(self.__wrapped__, "__get__"):
            return self
        method = self.__wrapped__.__get__(instance, owner)
        if not hasattr(instance, "__dict__"):
            return MethodType(self, instance)
        # Under the method's own name it would hide overrides. A copy of an instance has it too.
        space, name = vars(instance), f"compiled {id(self)}"
        if name not in space or space[name].__wrapped__ != method:
            space[name] = Compiled(method)
        return space[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return Compiled(deepcopy(self.__wrapped__, memo))

    def __reduce__(self) -> Any:
        return Compiled, (self.__wrapped__,)


def _shows_changing_settings(recording: Recording, reach: Reach) -> bool:
    """A replay sends an optimiser's options before all its work, and steps schedulers after it."""
    sends: list[Any] = recording.before
    steps: list[Any] = recording.after
    changed = [each.func.__self__ for each in sends if not each.func.__self__._is_sent(*each.args)]
    return any(map(reach.sees_settings, changed + [each.optimizer for each in steps]))


def _run_again(function: Callable[..., Any], call: _Call, entry: _Entry) -> list[Tensor] | None:
    with setting("grad_enabled", call.key[0]), setting("precision", call.key[1]):
        again = _Call(call.args, call.options)
        same = again.key == call.key and list(map(id, again.tensors)) == list(map(id, call.tensors))
        if same and entry.replay and entry.replay.is_pure and entry.guard.holds():
            return tensors_in(function(*call.args, **call.options))
    return None

"""Running a function on fake tensors, whose work is put off until a value is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from pycnn.backends import Device, Memory
from pycnn.compile.arena import Borrowed
from pycnn.compile.arguments import Span, Window, spans_of
from pycnn.compile.faults import can_fault, raise_bad_index
from pycnn.compile.observer import Observer
from pycnn.compile.program import Programs
from pycnn.compile.trace import FAULT_RECORD, Ends, Trace
from pycnn.core import Tensor
from pycnn.core.context import context
from pycnn.core.precision import WeightCopy
from pycnn.core.recorder import eagerly
from pycnn.core.storage import Storage, refresh_mirrors
from pycnn.problems import Operand, Problem
from pycnn.problems.base import FAULT


class Fake(Borrowed):
    """A storage that gets its memory when the work recorded so far is done."""

    __slots__ = ("nbytes", "number", "owner")

    def __init__(self, owner: Recording, device: Device, nbytes: int) -> None:
        super().__init__(device, None)  # type: ignore[arg-type]
        del self.memory
        self.borrowed_as = None
        self.owner: Recording | None = owner  # None once it has memory
        self.nbytes = nbytes
        self.number: int | None = None  # of the buffer with its latest value

    def __getattr__(self, name: str) -> Memory:
        if name != "memory":
            raise AttributeError(name)
        if self.owner is None:
            raise RuntimeError("This tensor has no values: the call that was to make them failed.")
        self.owner.interrupt("a use of a tensor's memory")
        return self.memory


class Recording:
    """The `Recorder` for one call."""

    def __init__(self, programs: Programs, arguments: list[Tensor], trusted: bool) -> None:
        self.programs, self.arguments = programs, arguments
        self.observer = Observer(self.interrupt)
        self.trace: Trace | None = None
        self.doubt: str | None = None  # why this call cannot be replayed
        self.is_whole = True  # whether all its work so far is in `trace`
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self.conditions: list[Callable[[], bool]] = []
        self.weight_copies: dict[WeightCopy, Storage] = {}
        self.dense_copies: dict[Any, Any] = {}
        self.found_grads: dict[int, tuple[ref[Tensor], Tensor | None]] = {}  # read before being set
        self.set_grads: dict[int, ref[Tensor]] = {}
        self._trusted = trusted  # known not to reach memory that it shares with NumPy
        self._trains = False
        self._fakes: list[ref[Fake]] = []
        self.spans = {span.root: span for span in spans_of(arguments)[0]}
        self.windows = {
            root: Window(span)
            for root, span in self.spans.items()
            if span.size is not None or root.is_shared
        }

    # The recorder's protocol

    def allocate(self, device: Device, nbytes: int) -> Storage:
        storage = Fake(self, device, nbytes)
        self._fakes.append(ref(storage))
        return storage

    def add(self, problem: Problem, device: Device, storages: Sequence[Storage]) -> None:
        with self.programs.lock:
            if self.trace and self.trace.device is not device:
                self.interrupt("work on two devices")
            if self.windows and not self.windows.keys().isdisjoint(storages):
                problem, storages = self._through_windows(problem, list(storages))
            trace = self.trace = self.trace or Trace(device)
            pairs = zip(problem.operands, storages, strict=True)
            numbers = tuple([self._number(trace, operand, each) for operand, each in pairs])
            if FAULT_RECORD in numbers and device.type == "cpu" and can_fault(problem):
                self._try_indices(trace, problem, numbers)
            self._trains |= bool(context.grad_enabled) and problem.flops > 0
            trace.steps.append((problem, numbers))
            if not self._trusted and any(each.sharers for each in storages):
                self.flush()  # NumPy may read or write that memory at any moment

    def has_written(self, storage: Storage) -> bool:
        if type(storage) is Fake and storage.owner is self:
            return True
        return self.trace is not None and self.trace.outside.get(storage) in self.trace.written

    def interrupt(self, action: str) -> None:
        self.doubt = self.doubt or f"a replay cannot repeat {action}"
        self.flush()
        self.windows.clear()

    def require(self, condition: Callable[[], bool]) -> None:
        self.conditions.append(condition)

    def get_grad(self, leaf: Tensor) -> Tensor | None:
        known = self.set_grads.get(id(leaf)) or self.found_grads.get(id(leaf), (None,))[0]
        if known is None or known() is not leaf:
            self.found_grads[id(leaf)] = ref(leaf), leaf._grad
        return leaf._grad

    def set_grad(self, leaf: Tensor, grad: Tensor | None) -> None:
        self.set_grads[id(leaf)], leaf._grad = ref(leaf), grad

    # Buffers

    def _number(self, trace: Trace, operand: Operand, storage: Storage) -> int:
        if type(storage) is Fake and storage.owner is self:
            # A new buffer for each new value lets the rules see through ops done in place.
            if storage.number is None or operand.access == "write":
                storage.number = trace.new_buffer(storage.nbytes, operand.dtype)
            return storage.number
        if operand.name == FAULT.name:
            return FAULT_RECORD
        if (number := trace.outside.get(storage)) is None:
            number = trace.outside[storage] = trace.new_buffer(operand.nbytes, operand.dtype)
        if operand.access != "read":
            trace.written.add(number)
        return number

    def _through_windows(self, problem: Any, storages: list[Storage]) -> tuple[Any, list[Storage]]:
        for at, (operand, root) in enumerate(zip(problem.operands, list(storages), strict=True)):
            if (window := self.windows.get(root)) is not None:
                readable = operand.access == "read" and window.is_current()
                if readable and (moved := window.moved(problem, operand.name)):
                    problem, storages[at] = moved, window.storage
                else:
                    self.doubt = self.doubt or "it changes an argument that shares its memory"
                    del self.windows[root]
        return problem, storages

    def _try_indices(self, trace: Trace, problem: Problem, numbers: Sequence[int]) -> None:
        try:
            with self.observer.paused():
                raise_bad_index(trace, problem, numbers)
        except (IndexError, RuntimeError):
            self.doubt = "it met a bad index or probability"
            raise

    def live_fakes(self) -> list[Fake]:
        self.dense_copies.clear()
        return [fake for held in self._fakes if (fake := held()) is not None]

    def input_numbers(self, spans: Sequence[Span]) -> list[int | None]:
        """The buffer of each span, if the trace uses it."""
        outside = self.trace.outside if self.trace else {}
        windows = (self.windows.get(span.root) for span in spans)
        pairs = zip(spans, windows, strict=True)
        return [outside.get(window.storage if window else span.root) for span, window in pairs]

    def ends(self, spans: Sequence[Span], fakes: Sequence[Fake]) -> Ends:
        inputs = (number for number in self.input_numbers(spans) if number is not None)
        results = (fake.number for fake in fakes if fake.number is not None)
        return Ends(tuple(sorted(inputs)), tuple(sorted(results)), inference=not self._trains)

    def inputs(self) -> list[Tensor]:
        """The tensors that may be others at the next call."""
        return self.arguments + [grad for _, grad in self.found_grads.values() if grad is not None]

    def written(self) -> set[Storage]:
        """The storages, other than inputs, that have memory already and that the trace changes."""
        if (trace := self.trace) is None:
            return set()
        changed = {each for each, number in trace.outside.items() if number in trace.written}
        return changed - {each.root for each in self.inputs()}

    # Doing the work

    def flush(self) -> None:
        """Runs what has been recorded, and gives its value to each fake that is still wanted."""
        with self.observer.paused(), self.programs.lock, eagerly():
            fakes, trace = self.live_fakes(), self.trace
            given = {grad.root for _, grad in self.found_grads.values() if grad is not None}
            ends = self.ends([Span(root, FAULT.dtype) for root in (*self.spans, *given)], fakes)
            self.settle(fakes)
            for fake in fakes:
                fake.memory = fake.device.allocate(fake.nbytes)
            if trace and trace.steps:
                self.is_whole = False
                storages: dict[int, Storage] = {at: each for each, at in trace.outside.items()}
                storages.update((each.number, each) for each in fakes if each.number is not None)
                program, constants = self.programs.find(trace, ends)
                try:
                    program.run(storages, constants)
                except BaseException:
                    self.discard(fakes)
                    raise
                refresh_mirrors(storages[number] for number in trace.written)

    def settle(self, fakes: Sequence[Fake]) -> None:
        """Ends the trace. The caller gives the fakes their memory."""
        self.trace, self._fakes = None, []
        for fake in fakes:
            fake.owner = None

    def discard(self, fakes: Sequence[Fake]) -> None:
        """After a failure, no leaf keeps a gradient that was never worked out."""
        self.doubt, lost = "it failed", set(fakes)
        for held in self.set_grads.values():
            if (leaf := held()) is not None and leaf._grad is not None and leaf._grad.root in lost:
                leaf._grad = None

"""Doing again all that a call did, without its Python."""

from __future__ import annotations

import gc
from operator import attrgetter
from typing import Any

from pycnn.backends import Memory, get_device
from pycnn.compile.arena import copy
from pycnn.compile.arguments import Span, containers_in, spans_of, tensors_in
from pycnn.compile.backward import Backward, Rerun, is_spent, spent
from pycnn.compile.gradients import Gradients
from pycnn.compile.guard import Doubt
from pycnn.compile.program import FORWARD, Binding
from pycnn.compile.reach import Reach
from pycnn.compile.recording import Recording
from pycnn.compile.results import Result, Templates
from pycnn.compile.trace import Trace
from pycnn.core import Tensor
from pycnn.core.storage import Storage, refresh_mirrors

_ROOT = attrgetter("root")
Inputs = tuple[list[Tensor], list[Span]]


class Replay:
    """Made from a recording whose work has not been done yet, or raises Doubt."""

    def __init__(self, recording: Recording, reach: Reach, given: Any, returned: Any) -> None:
        inputs = recording.inputs()
        spans, self._pattern = spans_of(inputs)
        self._inputs: Inputs | None = inputs, spans  # until the recording's own call is finished
        self._watched = reach.guard.storages
        self._anchors = self._anchors_of(inputs)
        if any(s != recording.spans.get(s.root, s._replace(start=0, size=None)) for s in spans) or (
            not self._watched.keys().isdisjoint(recording.windows)
        ):
            raise Doubt("it reaches part of an argument's memory in another way too")
        self._before, self._after = recording.before, recording.after
        self._weight_copies = list(recording.weight_copies.items())
        self._kept_copies = [(a, b) for a, b in self._weight_copies if a.version == b.version]

        templates = Templates(inputs, reach, containers_in(given))
        self._found = [
            (templates.of(leaf), None if grad is None else grad.requires_grad)
            for held, grad in recording.found_grads.values()
            if (leaf := held()) is not None and templates.is_older(leaf)
        ]
        if len(inputs) != len(recording.arguments) + sum(x is not None for _, x in self._found):
            raise Doubt("it reads the gradient of a tensor that cannot be watched")
        leaves = [leaf for held in recording.set_grads.values() if (leaf := held()) is not None]
        self._gradients = Gradients(list(filter(templates.is_older, leaves)), inputs, templates)
        self._returned = templates.of(returned)
        self._results = list(map(Result.of, templates.made))
        tracked = [(at, each) for at, each in enumerate(templates.made) if each.requires_grad]
        self._spent = [at for at, each in tracked if is_spent(each, recording.arguments)]
        live = {at: each for at, each in tracked if at not in self._spent}
        self.backward = Backward(recording, templates, live, tensors_in(returned)) if live else None
        self._gradients.may_stay &= not live
        trace = recording.trace
        self.is_pure = not (
            self._gradients.leaves or self._before or self._after or (trace and trace.written)
        )
        # A penalty on an input's gradient needs a history, which only a second run could give it.
        wanted = any(each.requires_grad and each.is_leaf for each in recording.arguments)
        if live and wanted and not self.is_pure:
            raise Doubt("it changes state, and its argument's gradient may be differentiated")

    def bind(self, recording: Recording, earlier: list[Binding]) -> None:
        """Finds the program. With a backward pass, that is recorded first."""
        assert self._inputs
        spans, programs = self._inputs[1], recording.programs
        trace = recording.trace = recording.trace or Trace(get_device("cpu"))
        if not self.backward and len(recording.live_fakes()) > len(self._results):
            gc.collect()  # a dead cycle must not keep a value from being fused away
        ends = recording.ends(spans, recording.live_fakes())
        if self.backward:
            ends = self.backward.record(recording, ends, self._results)
        numbers = recording.input_numbers(spans)
        program, self._constants = programs.find(trace, ends)
        outside = {at: each for each, at in trace.outside.items() if at not in numbers}
        self._changed = [each for at, each in outside.items() if at in trace.written]
        self._forms, buffers = trace.forms, program.buffers
        in_arena = [result.number for result in self._gradients.results]
        self._gradients.lent = {at: (buffers[at], self._forms[at][1]) for at in in_arena}
        self._buffers: list[Any] = [None if at is None else buffers[at] for at in numbers]
        own = dict.fromkeys(each.number for each in self._results if each.number not in in_arena)
        self._moved_results = {
            at: buffers[at].nbytes for at in own if program.is_movable(buffers[at])
        }
        self._moved_inputs = {each for each in self._buffers if each and program.is_movable(each)}
        movable = [each for each in self._buffers if each in self._moved_inputs]
        key = program, outside, [*movable, *(buffers[at] for at in self._moved_results)]
        same = (each for each in earlier if (each.program, each.outside, each.movable) == key)
        self.binding = next(same, None) or Binding(*key)
        self._changed_inputs = [at for at, number in enumerate(numbers) if number in trace.written]

    def finish(self, recording: Recording, returned: Any, rerun: Rerun) -> Any:
        """Does the work of the recording's own call, whose Python has run."""
        assert self._inputs
        (inputs, spans), self._inputs = self._inputs, None
        fakes = recording.live_fakes()
        recording.settle(fakes)
        self.binding.program.arena.reclaim()
        try:
            written = self._run(spans)
        except BaseException:
            recording.discard(fakes)
            raise
        if self.backward:  # the tape of fake tensors gives way to one node
            return self._publish(inputs, None, written, rerun)
        for fake in fakes:
            if fake.number is None:
                fake.memory = fake.device.allocate(fake.nbytes)
            elif fake.number in self._gradients.lent:
                buffer, dtype = self._gradients.lent[fake.number]
                self.binding.program.arena.lend(fake, self.binding.memory[buffer], dtype)
            else:
                fake.memory = self._own_memory(fake.number, written)
        return returned

    def accept(self, arguments: list[Tensor]) -> Inputs | None:
        """The call's inputs, if they lie in memory as the recorded ones did."""
        inputs = arguments
        for leaf, tracked in self._found:
            if (grad := leaf(arguments)._grad) is None:
                if tracked is not None:
                    return None
            elif grad.requires_grad is not tracked:
                return None
            else:
                inputs = [*inputs, grad]
        spans, pattern = spans_of(inputs)
        if pattern != self._pattern or self._anchors_of(inputs) != self._anchors:
            return None
        for at in self._changed_inputs:
            if spans[at].root.read_only:
                return None
        return inputs, spans

    def _anchors_of(self, inputs: list[Tensor]) -> list[Any] | None:
        """An input that the function reaches in another way too must stay the same."""
        if self._watched.keys().isdisjoint(map(_ROOT, inputs)):
            return None
        return [
            (each.root, each.layout, id(each) in self._watched[each.root] and id(each))
            for each in inputs
            if each.root in self._watched
        ] + [each.root in self._watched for each in inputs]

    def __call__(self, inputs: list[Tensor], spans: list[Span], rerun: Rerun) -> Any:
        for hook in self._before:
            hook()
        grads = self._gradients.take_back(inputs, self.binding.program.arena)
        for weight_copy, master in self._weight_copies:
            weight_copy.refresh(master)
        try:
            written = self._run(spans)
        except BaseException:
            self._gradients.clear(inputs)
            raise
        finally:
            for storage in self._changed:
                storage.version += 1
        for at in self._changed_inputs:
            spans[at].root.version += 1
        for weight_copy, master in self._kept_copies:
            weight_copy.version = master.version
        returned = self._publish(inputs, grads, written, rerun)
        for hook in self._after:
            hook()
        return returned

    def _run(self, spans: list[Span]) -> dict[int, Memory]:
        """Gives the memory of the results that were written straight to their own."""
        binding, moved, written = self.binding, [], {}
        memory = binding.bind()
        for span, buffer in zip(spans, self._buffers, strict=True):
            if buffer in self._moved_inputs:
                moved.append(span.in_place(memory[buffer]))
            elif buffer in memory:
                span.copy_to(memory[buffer])
        for number, nbytes in self._moved_results.items():
            written[number] = binding.program.device.allocate(nbytes)
        binding.run(self._constants, FORWARD, [*moved, *written.values()])
        for at in self._changed_inputs:
            root, dtype, *_ = spans[at]
            copy(root.device, memory[self._buffers[at]], root.memory, dtype)
            refresh_mirrors([root])
        refresh_mirrors(self._changed)
        return written

    def _own_memory(self, number: int, written: dict[int, Memory]) -> Memory:
        if number in written:
            return written[number]
        program, (nbytes, dtype) = self.binding.program, self._forms[number]
        own = program.device.allocate(nbytes)
        copy(program.device, self.binding.memory[program.buffers[number]], own, dtype)
        return own

    def _publish(
        self,
        inputs: list[Tensor],
        grads: list[Tensor] | None,
        written: dict[int, Memory],
        rerun: Rerun,
    ) -> Any:
        program = self.binding.program
        homes: dict[int, Storage] = {}
        if grads is None:
            grads = self._gradients.hand_over(inputs, program.arena, self.binding.memory)
        made = grads.copy()
        for number, shape, dtype, layout in self._results[len(grads) :]:
            if number in self._gradients.lent:  # a view of a gradient
                home = made[[each.number for each in self._results].index(number)].root
            elif number in homes:
                home = homes[number]
            else:
                home = homes[number] = Storage(program.device, self._own_memory(number, written))
            made.append(Tensor(home, shape, dtype, layout))
        for at in self._spent:
            made[at]._node, made[at]._requires_grad = spent(), True
        if self.backward:
            self.backward.attach(self.binding, self._constants, inputs, made, rerun)
        return self._returned(inputs + made)

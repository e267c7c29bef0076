"""A function of pycnn's tensors, recorded with its gradients, fused, and placed in memory.

Parameters and buffers *stay*: each is a block of memory of its own, used where it lies. All else is
in three blocks that every call allocates, so that calls are as independent as PyTorch's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, Self

import torch

from pycnn.backends import Device
from pycnn.backends.plan import ALIGNMENT, round_up
from pycnn.compile.arena import Arena, place
from pycnn.compile.backward import history
from pycnn.compile.graph import Buffer
from pycnn.compile.program import Program, Programs
from pycnn.compile.recording import Recording
from pycnn.compile.trace import Ends, Trace
from pycnn.core import Tensor, layout, tape
from pycnn.core.context import setting
from pycnn.core.layout import Layout, Strided
from pycnn.core.mapping import compute
from pycnn.core.storage import Storage
from pycnn.dtypes import DType
from pycnn.interop.dynamo.facts import Form
from pycnn.interop.torch_memory import DTYPES
from pycnn.problems import Shape

# What the forward pass saves, the parameters' gradients, and the rest. The block of an input that
# stays is its place among the inputs.
SAVED, GRADIENTS, SCRATCH = -1, -2, -3


class Recorder(Recording):
    """A context in which work is only noted."""

    trace: Trace

    def __init__(self, device: Device) -> None:
        super().__init__(Programs(), [], True)
        self.trace, self._setting = Trace(device), setting("recorder", self)

    def __enter__(self) -> Self:
        self._setting.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._setting.__exit__()

    def interrupt(self, action: str) -> None:
        raise NotImplementedError(f"it needs {action}")

    def fake(self, shape: Shape, dtype: DType, place: Layout | None = None) -> Tensor:
        nbytes = prod(shape) * dtype.itemsize
        storage: Any = self.allocate(self.trace.device, nbytes)
        storage.number = self.trace.new_buffer(nbytes, dtype)
        return Tensor(storage, shape, dtype, place)

    def number(self, x: Tensor) -> Any:
        """Of its buffer; None for an outside storage that no step has used."""
        return getattr(x.root, "number", None) or self.trace.outside.get(x.root)


class Slot(NamedTuple):
    """A tensor that fills a buffer, and the form that it has in PyTorch."""

    number: int
    strides: Shape
    form: Form


def _layout(form: Form) -> Layout | None:
    whole = Strided.contiguous((prod(form.shape),))
    return layout.simplest(Strided(form.shape, form.strides), whole)


def _form(tensor: torch.Tensor) -> Form:
    """With the dense strides that are most like its own."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return Form(tuple(tensor.shape), strides, tensor.dtype, tensor.device)


class Recorded:
    """Its slots are by their places among the function's inputs or results."""

    def __init__(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        device: Device,
        inputs: Sequence[torch.Tensor],
        staying: dict[int, bool],
        results: Sequence[Form],
    ) -> None:
        """For each input that stays, `staying` tells whether it holds running statistics."""
        self.forms, self.staying = list(map(_form, inputs)), staying
        with Recorder(device) as recorder, setting("grad_enabled", torch.is_grad_enabled()):
            given = [self._input(recorder, at, each) for at, each in enumerate(inputs)]
            self.inputs = {
                at: _slot(recorder, x, self.forms[at])
                for at, x in enumerate(given)
                if at not in staying
            }
            taken = set(range(len(recorder.trace.forms)))
            outputs = function(given)
            self.outputs = [
                _result(recorder, y.detach(), form, taken)
                for y, form in zip(outputs, results, strict=True)
            ]
            backward_from = len(recorder.trace.steps)
            # The backward pass reads the weights as they are by then, and not a reordered copy.
            roots, copies = {given[at].root for at in staying}, recorder.dense_copies
            recorder.dense_copies = {key: copies[key] for key in copies if key[0] not in roots}
            self._record_backward(recorder, given, outputs)
        self._place(recorder, given, backward_from)

    def _input(self, recorder: Recorder, at: int, tensor: torch.Tensor) -> Tensor:
        form, stays = self.forms[at], at in self.staying
        if self.staying.get(at):
            # Fusion knows that an outside storage can change between the passes. Weights are not
            # declared so, or it would fold batch norm into them, and miss PyTorch's changes.
            nowhere: Any = None
            x = Tensor(Storage(recorder.trace.device, nowhere), form.shape, DTYPES[form.dtype])
        else:
            x = recorder.fake(form.shape, DTYPES[form.dtype], _layout(form) if stays else None)
        return x.requires_grad_(tensor.requires_grad)

    def _record_backward(
        self, recorder: Recorder, given: list[Tensor], outputs: list[Tensor]
    ) -> None:
        self.seeds: dict[int, Slot] = {}
        self.reached: dict[int, set[int]] = {}  # the inputs on which each result depends
        seeds, places = [], {id(x): at for at, x in enumerate(given)}
        for at, y in enumerate(outputs):
            if y.requires_grad:
                seed = recorder.fake(y.shape, y.dtype)
                seeds.append((tape.source_of(y), seed))
                self.seeds[at] = _slot(recorder, seed, self.outputs[at].form)
                self.reached[at] = {places[id(leaf)] for leaf in history(y)[1]}
        taken = set(range(len(recorder.trace.forms)))
        self.gradients: dict[int, Slot] = {}
        for leaf, dx in tape.propagate(seeds, retain=True).items():
            at = places[id(leaf)]
            self.gradients[at] = _result(recorder, dx, self.forms[at], taken, at in self.staying)

    def _place(self, recorder: Recorder, given: list[Tensor], backward_from: int) -> None:
        trace, numbers = recorder.trace, list(map(recorder.number, given))
        ends = Ends(
            tuple(n for n, x in zip(numbers, given, strict=True) if hasattr(x.root, "number")),
            tuple(slot.number for slot in (*self.outputs, *self.gradients.values())),
            backward_from if self.seeds else None,
            tuple(slot.number for slot in self.seeds.values()),
        )
        self.program = program = Program(trace, ends, (), Arena(trace.device))
        buffers = program.buffers
        used = {at: numbers[at] for at in self.staying if numbers[at] is not None}
        # The inputs that stay and that it writes, and those that the backward pass reads.
        self.moved = [at for at, number in used.items() if number in trace.written]
        self.saved = [at for at, number in used.items() if buffers[number] in program.saved]
        self.constants = {buffers[number]: each.memory for each, number in trace.outside.items()}
        # Each buffer's block, and its offset there.
        self.homes = {buffers[number]: (at, 0) for at, number in used.items()}
        saved = [each for each in program.saved if not (each.outside or each in self.homes)]
        gradients = [buffers[slot.number] for at, slot in self.gradients.items() if at in used]
        self.sizes = {SAVED: self._fill(SAVED, saved), GRADIENTS: self._fill(GRADIENTS, gradients)}
        branched = trace.device.type != "cpu"
        offsets, self.sizes[SCRATCH] = place(program.graph, self.homes, branched)
        self.homes |= {buffer: (SCRATCH, offset) for buffer, offset in offsets.items()}

    def _fill(self, block: int, buffers: list[Buffer]) -> int:
        *starts, end = accumulate((round_up(each.nbytes, ALIGNMENT) for each in buffers), initial=0)
        self.homes |= {each: (block, start) for each, start in zip(buffers, starts, strict=True)}
        return end


def _slot(recorder: Recorder, x: Tensor, form: Form) -> Slot:
    real = (x.layout or layout.plain(x.shape)).strided
    assert real
    return Slot(recorder.number(x), real.strides, form)


def _result(
    recorder: Recorder, x: Tensor, form: Form, taken: set[int], as_it_lies: bool = False
) -> Slot:
    """Gives it a buffer to itself, with PyTorch's strides if PyTorch is to use it `as_it_lies`."""
    place = x.layout or layout.plain(x.shape)
    real = place.strided if place.size == x.numel() and not place.repeats else None
    fits = real is not None and (not as_it_lies or real.steps_like(form.strides))
    if not fits or not hasattr(x.root, "number") or recorder.number(x) in taken:
        own = recorder.fake(x.shape, x.dtype, _layout(form) if as_it_lies else None)
        x = compute("copy", x, out=own)
    taken.add(recorder.number(x))
    slot = _slot(recorder, x, form)
    return slot._replace(strides=form.strides) if as_it_lies else slot

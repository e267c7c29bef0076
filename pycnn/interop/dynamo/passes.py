"""Running a recorded region on PyTorch's tensors.

PyTorch copies inputs in and results out, which also turns its strides into pycnn's and back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycnn.backends import Call
from pycnn.backends.plan import ALIGNMENT
from pycnn.compile.program import BACKWARD, FORWARD
from pycnn.garbage import collector_paused
from pycnn.interop import torch_memory
from pycnn.interop.dynamo.facts import Form
from pycnn.interop.dynamo.recording import GRADIENTS, SAVED, SCRATCH, Recorded, Slot

Blocks = dict[int, torch.Tensor]
_MAX_PLACEMENTS = 8


class _Pass:
    """In a steady loop the allocator gives the same addresses again and again. For each such
    placement the pass is bound as one unit, a CUDA graph on a GPU. Otherwise it runs step by step.
    """

    def __init__(self, recorded: Recorded, part: int) -> None:
        self._recorded, self._part, self._device = recorded, part, recorded.program.device
        self._placements: dict[object, Callable[[], None] | None] = {}  # the latest comes last

    def __call__(self, blocks: Blocks) -> None:
        device, known = self._device, self._placements
        addresses = tuple(map(torch.Tensor.data_ptr, blocks.values()))
        is_worth_binding = addresses in known or not known  # binding also compiles in parallel
        with torch_memory.on_current_stream(device):
            if (sequence := known.pop(addresses, None)) is None:
                with collector_paused():
                    calls = self._calls(dict(zip(blocks, addresses, strict=True)))
                    if is_worth_binding and calls:
                        sequence = device.branched_sequence(calls)
            known[addresses] = sequence
            for oldest in list(known)[:-_MAX_PLACEMENTS]:
                known.pop(oldest, None)
            if sequence:
                return sequence()
            for problem, buffers in calls:
                device.run(problem, *buffers)

    def _calls(self, addresses: dict[int, int]) -> list[Call]:
        program = self._recorded.program
        placed = self._recorded.constants | {
            buffer: torch_memory.memory_at(self._device, addresses[block] + offset, buffer.nbytes)
            for buffer, (block, offset) in self._recorded.homes.items()
            if block in addresses
        }
        return [
            call for steps in program.passes[self._part] for call in program.calls(steps, placed)
        ]


def _empty(form: Form) -> torch.Tensor:
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)


class Passes:
    def __init__(self, recorded: Recorded) -> None:
        self.recorded = recorded
        self._forward, self._backward = _Pass(recorded, FORWARD), _Pass(recorded, BACKWARD)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[Any], torch.Tensor]:
        """The results, and the block that `backward` needs beside the `saved` inputs."""
        recorded = self.recorded
        blocks = self._allocate(SAVED, SCRATCH)
        blocks |= {at: self._usable(at, inputs[at]) for at in recorded.staying}
        for at, slot in recorded.inputs.items():
            self._copy_in(inputs[at], slot, blocks)
        self._forward(blocks)
        for at in recorded.moved:
            if blocks[at] is not inputs[at]:
                inputs[at].data.copy_(blocks[at])
        outputs = [_empty(slot.form).copy_(self._view(slot, blocks)) for slot in recorded.outputs]
        return outputs, blocks[SAVED]

    def backward(self, saved: Sequence[torch.Tensor], seeds: Sequence[Any]) -> list[Any]:
        recorded, reached = self.recorded, set[int]()
        blocks = self._allocate(GRADIENTS, SCRATCH) | {SAVED: saved[0]}
        blocks |= {at: self._usable(at, x) for at, x in zip(recorded.saved, saved[1:], strict=True)}
        for at, slot in recorded.seeds.items():
            self._copy_in(seeds[at], slot, blocks)
            if seeds[at] is not None:
                reached |= recorded.reached[at]
        self._backward(blocks)
        gradients: list[Any] = [None] * len(recorded.forms)
        for at in reached.intersection(recorded.gradients):
            view = self._view(slot := recorded.gradients[at], blocks)
            # To autograd, `data` is no view, and has versions of its own.
            gradients[at] = _empty(slot.form).copy_(view) if at in recorded.inputs else view.data
        return gradients

    def _allocate(self, *blocks: int) -> Blocks:
        device, sizes = self.recorded.program.device, self.recorded.sizes
        return {block: torch_memory.allocate(device, sizes[block]) for block in blocks}

    def _usable(self, at: int, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if kernels can use it where it lies, or else a copy."""
        form = self.recorded.forms[at]
        if tensor.stride() == form.strides and (tensor.is_cpu or not tensor.data_ptr() % ALIGNMENT):
            return tensor
        return _empty(form).copy_(tensor.detach())

    def _copy_in(self, tensor: torch.Tensor | None, slot: Slot, blocks: Blocks) -> None:
        if self.recorded.program.buffers[slot.number] in self.recorded.homes:
            view = self._view(slot, blocks)
            view.zero_() if tensor is None else view.copy_(tensor.detach())

    def _view(self, slot: Slot, blocks: Blocks) -> torch.Tensor:
        block, offset = self.recorded.homes[self.recorded.program.buffers[slot.number]]
        shape, _, dtype, _ = slot.form
        return blocks[block].view(dtype).as_strided(shape, slot.strides, offset // dtype.itemsize)

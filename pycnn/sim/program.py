"""A kernel ready to run: parsed, linked, decoded and cut into basic blocks, once per PTX text."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, reduce
from operator import or_
from typing import TYPE_CHECKING

from pycnn.sim import instructions, undefined  # noqa: F401 (`instructions` registers the builders)
from pycnn.sim.decoder import Decoder, Run, Slots, Step
from pycnn.sim.fault import Fault, Unsupported
from pycnn.sim.flow import BasicBlock, bit_set, build_blocks, loop_depths, members_of
from pycnn.sim.linker import Frame, Linked
from pycnn.sim.parser import parse
from pycnn.sim.syntax import Instruction
from pycnn.sim.warpgroups import watch_registers

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

CACHED = 128  # a decoded instruction takes about 2 KB
_parse = lru_cache(CACHED)(parse)


@lru_cache(CACHED)
def load(ptx: str, name: str) -> Program:
    with _collector_paused():
        module = _parse(ptx)
        kernels = {key: each for key, each in module.functions.items() if each.is_kernel}
        if name not in kernels:
            raise ValueError(f"launch: the PTX has no kernel {name!r}; it has {sorted(kernels)}.")
        return Program(Linked(module, kernels[name]))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Decoding makes many objects and no garbage, and collections would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Program:
    def __init__(self, linked: Linked) -> None:
        self.linked, self.name = linked, linked.kernel.name
        self.slots = Slots()
        steps = [self._decode(instruction, frame) for instruction, frame in linked.body]
        self.blocks = build_blocks(steps)
        _excuse_unused_words(steps)
        watch_registers(steps)
        self.undefined = list(members_of(self.blocks[0].live_in))  # may be read before any write
        lasting = set(members_of(reduce(or_, (block.live_in for block in self.blocks))))
        doubtful = undefined.dependents(steps, self.undefined)
        for block in self.blocks:
            _assemble(block, lasting, doubtful)

    @cached_property
    def loop_depths(self) -> list[int]:
        return loop_depths(self.blocks)

    def _decode(self, instruction: Instruction, frame: Frame) -> Step:
        try:
            return Decoder(instruction, frame, self.linked, self.slots).decode()
        except (Unsupported, ValueError) as error:
            raise Fault(f"{self.name}: unsupported PTX {instruction}: {error}.") from None


def _excuse_unused_words(steps: list[Step]) -> None:
    """Compilers widen loads; a word that nothing uses need not have been written."""
    used = {slot for step in steps for slot in step.reads}
    for step in steps:
        if step.access and len(step.writes) > 1:
            step.access.checked = bit_set(k for k, slot in enumerate(step.writes) if slot in used)


def _assemble(block: BasicBlock, lasting: set[int], doubtful: set[int]) -> None:
    """Drop each temporary after its last use, so that the registers in use stay in cache."""
    needed = set(block.steps[-1].reads)  # a jump reads its predicate after the code has run
    for step in reversed(block.steps):
        touched = {*step.reads, *step.writes}
        dead = [slot for slot in touched if slot not in needed and slot not in lasting]
        needed.update(dead)
        run = step.run if step.guard is None or step.jumps else _guarded(step)
        if not doubtful.isdisjoint(touched):
            run = undefined.tracked(step, run)
        block.code.append((step, run, dead))
    block.code.reverse()


def _guarded(step: Step) -> Run:
    def run(machine: Machine) -> None:
        active, registers = machine.active, machine.registers
        chosen = machine.passing_guard(step, active)
        if chosen is active:
            step.run(machine)
        elif chosen:
            before = [(slot, registers[slot]) for slot in step.writes]
            machine.active = chosen
            step.run(machine)
            machine.active = active
            machine.restore_others(chosen, before)

    return run

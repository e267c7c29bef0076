"""A kernel ready to run: parsed, linked, decoded and cut into basic blocks, once per PTX text."""

from __future__ import annotations

from functools import cached_property, lru_cache, reduce
from operator import or_
from typing import TYPE_CHECKING

from pycnn.garbage import collector_paused
from pycnn.sim import instructions, undefined  # noqa: F401 (`instructions` registers the builders)
from pycnn.sim.decoder import DecodedOp, Decoder, Run, Slots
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
def load(ptx: str, name: str) -> DecodedKernel:
    with collector_paused():
        module = _parse(ptx)
        kernels = {key: each for key, each in module.functions.items() if each.is_kernel}
        if name not in kernels:
            raise ValueError(f"launch: the PTX has no kernel {name!r}; it has {sorted(kernels)}.")
        return DecodedKernel(Linked(module, kernels[name]))


class DecodedKernel:
    def __init__(self, linked: Linked) -> None:
        self.linked, self.name = linked, linked.kernel.name
        self.slots = Slots()
        ops = [self._decode(instruction, frame) for instruction, frame in linked.body]
        self.blocks = build_blocks(ops)
        _excuse_unused_words(ops)
        watch_registers(ops)
        self.undefined = list(members_of(self.blocks[0].live_in))  # may be read before any write
        lasting = set(members_of(reduce(or_, (block.live_in for block in self.blocks))))
        doubtful = undefined.dependents(ops, self.undefined)
        for block in self.blocks:
            _assemble(block, lasting, doubtful)

    @cached_property
    def loop_depths(self) -> list[int]:
        return loop_depths(self.blocks)

    def _decode(self, instruction: Instruction, frame: Frame) -> DecodedOp:
        try:
            return Decoder(instruction, frame, self.linked, self.slots).decode()
        except (Unsupported, ValueError) as error:
            raise Fault(f"{self.name}: unsupported PTX {instruction}: {error}.") from None


def _excuse_unused_words(ops: list[DecodedOp]) -> None:
    """Compilers widen loads; a word that nothing uses need not have been written."""
    used = {slot for op in ops for slot in op.reads}
    for op in ops:
        if op.access and len(op.writes) > 1:
            op.access.checked = bit_set(k for k, slot in enumerate(op.writes) if slot in used)


def _assemble(block: BasicBlock, lasting: set[int], doubtful: set[int]) -> None:
    """Drop each temporary after its last use, so that the registers in use stay in cache."""
    needed = set(block.ops[-1].reads)  # a jump reads its predicate after the code has run
    for op in reversed(block.ops):
        touched = {*op.reads, *op.writes}
        dead = [slot for slot in touched if slot not in needed and slot not in lasting]
        needed.update(dead)
        run = op.run if op.guard is None or op.jumps else _guarded(op)
        if not doubtful.isdisjoint(touched):
            run = undefined.tracked(op, run)
        block.code.append((op, run, dead))
    block.code.reverse()


def _guarded(op: DecodedOp) -> Run:
    def run(machine: Machine) -> None:
        active, registers = machine.active, machine.registers
        chosen = machine.passing_guard(op, active)
        if chosen is active:
            op.run(machine)
        elif chosen:
            before = [(slot, registers[slot]) for slot in op.writes]
            machine.active = chosen
            op.run(machine)
            machine.active = active
            machine.restore_others(chosen, before)

    return run

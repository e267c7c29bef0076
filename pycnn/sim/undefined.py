"""Catches uses of registers that were never written.

Compilers compute freely with undefined values and discard the results, so a read proves nothing.
Instead, whatever depends on such a register is computed twice, from opposite garbage. It is a fault
only if the two results differ where they decide a branch, an address or what reaches global memory.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.decoder import DecodedOp, Run
from pycnn.sim.fault import LaneFault
from pycnn.sim.lanes import Lanes
from pycnn.sim.types import UNSIGNED

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine


def _is_pure(op: DecodedOp) -> bool:
    return not op.has_effects and not op.jumps


def dependents(ops: list[DecodedOp], undefined: list[int]) -> set[int]:
    """The slots that may hold something computed from the `undefined` ones."""
    found, size = set(undefined), 0
    while size < len(found):
        size = len(found)
        for op in ops:
            if _is_pure(op) and not found.isdisjoint(op.reads):
                found.update(op.writes)
    return found


def tracked(op: DecodedOp, run: Run) -> Run:
    return lambda machine: machine.unit(Garbage).run(op, run)


def _bits(register: np.ndarray) -> np.ndarray:
    return register.view(UNSIGNED[register.itemsize])


class Garbage:
    """For each slot, the bits that would be different had undefined registers started as zeros."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        kernel = machine.launch.kernel
        self.flips = {
            slot: _bits(machine.undefined(kernel.slots.dtypes[slot])) for slot in kernel.undefined
        }

    def run(self, op: DecodedOp, run: Run) -> None:
        machine, active = self.machine, self.machine.active
        suspects = [slot for slot in op.reads if self._affected(slot, active)]
        if suspects and _is_pure(op):
            self._run_twice(op, run)
            return
        acting = machine.passing_guard(op, active)
        for slot in suspects:
            users = self._affected(slot, active if slot == op.guard else acting)
            if users and slot not in op.payload:
                name = machine.launch.kernel.slots.names[slot]
                reason = f"uninitialised register: {name} depends on one that was never written"
                raise LaneFault(users.index[0], reason)
        run(machine)
        for slot in op.writes:
            if slot in self.flips:
                self._update(slot, np.zeros_like(self.flips[slot]), acting)

    def on_exit(self, lanes: Lanes) -> None:
        """Undefined values may die unused."""

    def _affected(self, slot: int, lanes: Lanes) -> Lanes | None:
        return lanes.where(self.flips[slot] != 0) if slot in self.flips else None

    def _run_twice(self, op: DecodedOp, run: Run) -> None:
        machine, registers = self.machine, self.machine.registers
        actual = {slot: registers[slot] for slot in (*op.reads, *op.writes)}
        for slot, value in actual.items():
            if slot in self.flips and value is not None:
                registers[slot] = (_bits(value) ^ self.flips[slot]).view(value.dtype)
        run(machine)
        others = [registers[slot] for slot in op.writes]
        machine.write_all(list(actual), actual.values())
        run(machine)
        for slot, other in zip(op.writes, others, strict=True):
            if other is not None and registers[slot] is not None:
                self._update(slot, _bits(other) ^ _bits(registers[slot]), machine.active)

    def _update(self, slot: int, flips: np.ndarray, lanes: Lanes) -> None:
        self.flips[slot] = np.where(lanes.mask, flips, self.flips.get(slot, 0))
        if not self._affected(slot, self.machine.live):
            del self.flips[slot]

"""Notices threads that spin on memory, to let others run and to report an endless wait."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.decoder import DecodedOp
from pycnn.sim.fault import LaneFault
from pycnn.sim.lanes import Lanes

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

PATIENCE = 5000


class Polls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.last_seen: dict[DecodedOp, bytes] = {}
        self.repeats: Counter[DecodedOp] = Counter()

    def note(self, op: DecodedOp, addresses: np.ndarray, values: np.ndarray) -> None:
        """The active lanes are spinning if they have read just what they read last time."""
        machine = self.machine
        seen = machine.active.mask.tobytes() + addresses.tobytes() + values.tobytes()
        if seen != self.last_seen.get(op):
            self.last_seen[op] = seen
            self.repeats.clear()
            return
        machine.is_spinning = True
        self.repeats[op] += 1
        if self.repeats[op] > PATIENCE:
            reason = f"deadlock: memory polled {PATIENCE} times has not changed"
            raise LaneFault(machine.active.index[0], reason)

    def on_exit(self, lanes: Lanes) -> None:
        self.repeats.clear()

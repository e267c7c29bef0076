"""What the simulator raises."""

from typing import SupportsIndex


class Fault(RuntimeError):
    """A kernel broke a rule of the GPU, or uses PTX that the simulator does not know."""


class LaneFault(Exception):
    """One lane broke a rule. The scheduler turns this into a Fault that says where."""

    def __init__(self, lane: SupportsIndex, reason: str) -> None:
        super().__init__(reason)
        self.lane = int(lane)


class Unsupported(Exception):
    """An instruction cannot be decoded. The loader turns this into a Fault that says which."""

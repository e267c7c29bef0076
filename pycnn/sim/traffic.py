"""Counts what each warp's access costs: shared-memory wavefronts and global-memory sectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numba import njit

from pycnn.sim.syntax import Instruction
from pycnn.sim.types import WARP

if TYPE_CHECKING:
    from pycnn.sim.memory import Access

BANKS, BANK_BYTES, SECTOR_BYTES = 32, 4, 32
WAVEFRONTS, CONFLICTS, SECTORS, BYTES_USED = range(4)


def count(
    totals: dict[Instruction, np.ndarray],
    access: Access,
    space: str,
    lanes: np.ndarray,
    offsets: np.ndarray,
) -> None:
    total = totals.setdefault(access.instruction, np.zeros(4, np.int64))
    if space == "shared" and access.uses_banks:
        # Wide accesses are served by half or quarter warps, 128 bytes at a time.
        unit = max(access.size, BANK_BYTES)
        phase_lanes = BANKS * BANK_BYTES // unit
        phases, wavefronts = _wavefronts(lanes // phase_lanes, offsets // unit, phase_lanes)
        total[WAVEFRONTS] += wavefronts
        total[CONFLICTS] += wavefronts - phases
    elif space == "global":
        warps = lanes // WARP
        total[SECTORS] += _distinct(warps, offsets // SECTOR_BYTES)
        total[BYTES_USED] += _distinct(warps, offsets) * access.size


def _distinct(groups: np.ndarray, keys: np.ndarray) -> int:
    """The number of distinct keys in each group, summed."""
    ordered = np.sort(groups << 40 | keys)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


@njit(cache=True)
def _wavefronts(phases: np.ndarray, words: np.ndarray, banks: int) -> tuple[int, int]:
    """Count phases and wavefronts. A phase takes a wavefront for each word of its busiest bank."""
    phase_count = wavefronts = first = 0
    load = np.zeros(banks, np.int64)
    for i in range(len(words)):
        is_new = True
        for earlier in range(first, i):
            is_new &= words[earlier] != words[i]
        load[words[i] % banks] += is_new
        if i + 1 == len(words) or phases[i + 1] != phases[i]:
            phase_count, wavefronts, first = phase_count + 1, wavefronts + load.max(), i + 1
            load[:] = 0
    return phase_count, wavefronts

"""PTX's read-only special registers, each as a function of the machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from pycnn.sim.types import WARP

if TYPE_CHECKING:
    from pycnn.sim.machine import Machine

Special = Callable[["Machine"], np.ndarray | int]


def coordinate(linear: np.ndarray, extents: tuple[int, ...], axis: int) -> np.ndarray:
    """One of the x, y and z of a thread or block; x varies fastest."""
    for extent in extents[:axis]:
        linear = linear // extent
    return linear % extents[axis]


def _along(axis: int, name: str) -> dict[str, Special]:
    return {
        f"%tid.{name}": lambda m: coordinate(m.thread, m.launch.block, axis),
        f"%ntid.{name}": lambda m: m.launch.block[axis],
        f"%ctaid.{name}": lambda m: coordinate(m.grid_blocks, m.launch.grid, axis)[m.block],
        f"%nctaid.{name}": lambda m: m.launch.grid[axis],
    }


SPECIAL_REGISTERS: dict[str, Special] = {
    **_along(0, "x"),
    **_along(1, "y"),
    **_along(2, "z"),
    "WARP_SZ": lambda m: WARP,
    "%laneid": lambda m: m.lane_in_warp,
    "%warpid": lambda m: m.thread // WARP,
    "%lanemask_eq": lambda m: 1 << m.lane_in_warp,
    "%lanemask_lt": lambda m: (1 << m.lane_in_warp) - 1,
    "%lanemask_le": lambda m: (2 << m.lane_in_warp) - 1,
    "%lanemask_gt": lambda m: -2 << m.lane_in_warp,
    "%lanemask_ge": lambda m: -1 << m.lane_in_warp,
    "%dynamic_smem_size": lambda m: m.launch.shared_bytes,
    "%cluster_ctarank": lambda m: 0,
}

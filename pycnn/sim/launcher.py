"""Checks a launch and runs its grid, a batch of blocks at a time."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from pycnn.sim.arguments import Argument, Arguments
from pycnn.sim.counts import Counts
from pycnn.sim.fault import Fault
from pycnn.sim.kernel import load
from pycnn.sim.machine import Launch, Machine
from pycnn.sim.races import MAX_BLOCKS
from pycnn.sim.scheduler import Scheduler

GRID_LIMITS, BLOCK_LIMITS, MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
MAX_SHARED = 227 * 1024  # the most that any GPU gives a block
# A wider batch spreads the interpreter's cost further, until its state falls out of cache.
BATCH_LANES, BATCH_SHARED_BYTES = 4096, 1 << 20


def launch(
    ptx: str,
    name: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Argument],
    shared_bytes: int = 0,
    strict: bool = True,
    *,
    count_traffic: bool = False,
) -> Counts:
    """Run the kernel `name` on the CPU, and raise Fault if it breaks a rule of the GPU.

    An argument is a NumPy array (a device buffer, updated in place), an Allocation, None (a null
    pointer), or a NumPy scalar or np.void (passed by value). `strict=False` waives the proxy-fence
    rules that Triton's output breaks. `count_traffic` also counts bank conflicts and sectors.
    """
    kernel = load(ptx, name)
    arguments = Arguments(kernel.linked, args)
    grid, block = _extents("grid", grid, GRID_LIMITS), _extents("block", block, BLOCK_LIMITS)
    traffic: dict | None = {} if count_traffic else None
    _check_shape(name, kernel.linked.kernel.directives, grid, block, shared_bytes)
    state = Launch(kernel, grid, block, int(shared_bytes), arguments.storage, strict, traffic)

    shared = max(kernel.linked.shared.nbytes + state.shared_bytes, 1)
    batch = max(min(BATCH_LANES // state.width, BATCH_SHARED_BYTES // shared), 1)
    with np.errstate(all="ignore"):  # idle lanes compute on whatever their registers hold
        for first in range(0, state.block_count, batch):
            with closing(Machine(state, first, min(batch, state.block_count - first))) as machine:
                Scheduler(machine).run()
    return Counts.of(state)


def _extents(what: str, given: int | Sequence[int], limits: tuple[int, ...]) -> tuple[int, ...]:
    extents = tuple(int(extent) for extent in np.atleast_1d(given))
    extents += (1,) * (3 - len(extents))
    if len(extents) > 3 or not all(1 <= n <= most for n, most in zip(extents, limits, strict=True)):
        raise ValueError(f"launch: the {what} {given} must lie between (1, 1, 1) and {limits}.")
    return extents


def _check_shape(
    name: str,
    directives: dict[str, list[int]],
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared_bytes: int,
) -> None:
    most = min(math.prod(directives.get("maxntid", [MAX_THREADS])), MAX_THREADS)
    if math.prod(block) > most:
        raise ValueError(f"launch: {name} allows {most} threads a block, got {block}.")
    required = directives.get("reqntid")
    if required and block != (*required, 1, 1)[:3]:
        raise ValueError(f"launch: {name} requires blocks of {required} threads, got {block}.")
    if not 0 <= shared_bytes <= MAX_SHARED:
        raise ValueError(f"launch: shared_bytes must be 0 to {MAX_SHARED}, got {shared_bytes}.")
    if math.prod(grid) > MAX_BLOCKS:
        raise ValueError(f"launch: the simulator runs at most {MAX_BLOCKS} blocks, got {grid}.")
    if math.prod(directives.get("reqnctapercluster", [1])) > 1:
        raise Fault(f"{name}: unsupported PTX: clusters of several blocks.")

"""The memory that a training step needs, above what its library uses when idle."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pycnn.bench import implementations, workloads
from pycnn.bench.implementations import Implementation
from pycnn.bench.nets import TrainingStep
from pycnn.bench.results import Row, is_ours, row_of
from pycnn.children import Worker
from pycnn.reference import Values

# Every large block goes straight back to the system, so that what is resident is what is in use.
_RETURN_PAGES = (("GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=65536"),)
_SETTLING_STEPS = 3


def measure(case: TrainingStep, peers: Collection[str], steps: int) -> list[Row]:
    """Eager PyTorch in its leaner layout, and both of pycnn's modes; each in a fresh process."""
    if case.setup.simulated:
        raise ValueError("--memory needs a real device; the simulator has its own overheads.")
    idler = replace(case, name="mnist-bn", batch_size=2)
    work = [(each, each.prepare()[0]) for each in (idler, case)]
    rows: dict[str, Row] = {}
    for implementation in implementations.lineup(case, peers, ("nchw", "channels-last")):
        if not implementation.mode.endswith("+graph"):
            with Worker(_RETURN_PAGES) as worker:
                row = row_of(case, implementation.name) | worker.call(
                    _use, implementation, *work, steps
                )
            rows[implementation.name] = min(row, rows.get(implementation.name, row), key=_peak)
    for row in filter(is_ours, rows.values()) if "torch" in rows else ():
        row["peak_over_torch"] = _peak(row) / _peak(rows["torch"])
    return list(rows.values())


def _peak(row: Row) -> int:
    return row["peak_bytes"]


def _use(
    implementation: Implementation,
    idler: tuple[TrainingStep, Values],
    job: tuple[TrainingStep, Values],
    steps: int,
) -> Row:
    """A tiny net runs first, so that the library's code and threads count as idle use."""
    library = implementation.module().Library(job[0].setup, implementation.mode)

    def used(field: str) -> int:
        # Neither library's pool gives memory back to a GPU, so there its use is also its peak.
        return library.gpu_bytes() if library.setup.on_gpu else _process_bytes(field)

    workloads.training_step(library, workloads.loaded(library, *idler), idler[1])().item()
    if not library.setup.on_gpu:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = used("VmRSS")
    step = workloads.training_step(library, workloads.loaded(library, *job), job[1])
    for _ in range(_SETTLING_STEPS):
        step().item()
    settled = used("VmRSS")
    for _ in range(steps):
        step().item()
    return {
        "mode": implementation.mode,
        "peak_bytes": used("VmHWM") - idle,
        "growth_bytes": used("VmRSS") - settled,
        "steps": steps,
    }


def _process_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024

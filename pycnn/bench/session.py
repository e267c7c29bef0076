"""A whole run of `pycnn bench`: the roofline, then each case in turn."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pycnn.backends import get_device
from pycnn.bench import contenders, memory, results
from pycnn.bench.arena import Arena
from pycnn.bench.cases import PRECISIONS, Case, Kernel, Setup
from pycnn.bench.catalogue import choose
from pycnn.bench.machine import versions
from pycnn.bench.nets import Step
from pycnn.bench.results import Failure, Roofline, Row
from pycnn.problems import Conv, ConvShape, Map, Problem
from pycnn.problems.conv import ALGORITHMS

# Rows, and the size of the square matrix: enough to reach the peak, and quickly done.
_CPU_PRODUCT, _GPU_PRODUCT = (4096, 1024), (16384, 4096)
_CPU_COPY_BYTES, _GPU_COPY_BYTES = 2**28, 2**29
_COPY_ROW = 2**18


def checked_setup(
    device: str | None, precision: str = "float32", algorithm: str = "auto", cache: str = "warm"
) -> Setup:
    choose("precision", precision, PRECISIONS)
    choose("algorithm", algorithm, dict.fromkeys(ALGORITHMS))
    cold = choose("cache state", cache, {"warm": False, "cold": True})
    setup = Setup(get_device(device).name, precision, algorithm, cold)
    if setup.device == "cpu" and precision != "float32":
        raise ValueError(f"The CPU computes in float32, so there is no {precision} to time on it.")
    return setup


@dataclass
class Session:
    """`run` fills in the rows; `report` may be read between cases."""

    kind: str
    setup: Setup
    peers: Collection[str] = ()
    torch_modes: Collection[str] = contenders.TORCH_MODES
    rounds: int = 5
    saved: Sequence[Row] = ()
    roofline: Roofline | None = None
    rows: list[Row] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    skipped: list[Failure] = field(default_factory=list)

    def __post_init__(self) -> None:
        contenders.require(self.peers, self.torch_modes)
        if self.setup.simulated and (self.peers or self.saved):
            raise ValueError("The simulator gives counts, never times, so it races no one.")

    def run(self, cases: Sequence[Case], roofline: bool = True) -> Iterator[Case]:
        """Yields each case as it ends."""
        cases = self._applicable(cases)
        with Arena(self.torch_modes, self.rounds) as arena:
            if roofline and not self.setup.simulated and any(case.problems for case in cases):
                self.roofline = self._measure_roofline(arena)
            for case in cases:
                rows, failures = arena.run(case, self.peers)
                if not self.setup.simulated:
                    results.add_ratios(rows, self.roofline, self.saved)
                self.rows += rows
                self.failures += failures
                yield case

    def run_memory(self, cases: Sequence[Case], steps: int) -> Iterator[Case]:
        for case in cases:
            if not isinstance(case, Step):
                raise ValueError("--memory is for `pycnn bench step`.")
            self.rows += memory.measure(case, self.peers, steps)
            yield case

    def report(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "device": self.setup.device,
            "precision": self.setup.precision,
            "hardware": get_device(self.setup.device).describe(),
            "versions": versions(),
            "roofline": self.roofline and self.roofline._asdict(),
            "results": self.rows,
            "summary": results.summarise(self.rows),
            "failures": list(map(str, self.failures)),
            "skipped": list(map(str, self.skipped)),
        }

    def _applicable(self, cases: Sequence[Case]) -> list[Case]:
        """Leaves out the cases to which a named algorithm does not apply."""
        device, kept = get_device(self.setup.device), []
        for case in cases:
            try:
                for problem in case.problems if self.setup.algorithm != "auto" else ():
                    device.plans(problem)
            except ValueError as error:
                self.skipped.append(Failure.of(case, "pycnn", str(error)))
            else:
                kept.append(case)
        if not kept:
            raise ValueError(self.skipped[0].reason)
        return kept

    def _measure_roofline(self, arena: Arena) -> Roofline | None:
        """The best of pycnn and a vendor's library, so that slow kernels cannot lower the roof."""
        setup = Setup(self.setup.device, self.setup.precision)
        vendors = [peer for peer in self.peers if peer == "torch"]
        rows, size = _GPU_PRODUCT if setup.on_gpu else _CPU_PRODUCT
        copied = (_GPU_COPY_BYTES if setup.on_gpu else _CPU_COPY_BYTES) // setup.dtype.itemsize

        def best(figure: str, n: int, build: Callable[[int], Problem], peers: list[str]) -> float:
            timed, failures = arena.run(Kernel.of("roofline", figure, setup, n, build), peers)
            self.failures += failures
            return max((row[figure] for row in timed), default=0.0)

        roofline = Roofline(
            best(
                "tflops",
                rows,
                lambda n: setup.conv(Conv, ConvShape.dense(n, size, size)),
                vendors if setup.on_gpu else [*vendors, "numpy"],
            ),
            best(
                "gb_per_s",
                copied // _COPY_ROW,
                lambda n: Map.dense("copy", n * _COPY_ROW, setup.dtype),
                vendors,
            ),
        )
        return roofline if all(roofline) else None

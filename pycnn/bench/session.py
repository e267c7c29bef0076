"""A whole run of `pycnn bench`: the roofline, then each case in turn."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pycnn.backends import get_device
from pycnn.bench import implementations, memory, results
from pycnn.bench.cases import Case, Setup
from pycnn.bench.catalogue import choose
from pycnn.bench.machine import versions
from pycnn.bench.nets import TrainingStep
from pycnn.bench.results import Failure, Row
from pycnn.bench.roofline import Roofline, peak_cases
from pycnn.bench.runner import Runner
from pycnn.core.precision import PRECISIONS, fastest_precision, resolve_precision
from pycnn.problems.conv import ALGORITHMS


def checked_setup(
    device: str | None, precision: str = "float32", algorithm: str = "auto", cache: str = "warm"
) -> Setup:
    choose("precision", precision, dict.fromkeys(("auto", *PRECISIONS)))
    choose("algorithm", algorithm, dict.fromkeys(ALGORITHMS))
    cold = choose("cache state", cache, {"warm": False, "cold": True})
    chosen = get_device(device)
    precision = fastest_precision(chosen) if precision == "auto" else precision
    if chosen.type == "cpu" and resolve_precision(precision, chosen) != precision:
        raise ValueError(f"This CPU computes {precision} in float32, so there is none to time.")
    return Setup(chosen.name, precision, algorithm, cold)


@dataclass
class Session:
    """`run` fills in the rows; `report` may be read between cases."""

    kind: str
    setup: Setup
    peers: Collection[str] = ()
    torch_modes: Collection[str] = implementations.TORCH_MODES
    rounds: int = 5
    saved: Sequence[Row] = ()
    roofline: Roofline | None = None
    rows: list[Row] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    skipped: list[Failure] = field(default_factory=list)

    def __post_init__(self) -> None:
        implementations.require(self.peers, self.torch_modes)
        if self.setup.simulated and (self.peers or self.saved):
            raise ValueError("The simulator gives counts, never times, so it races no one.")

    def run(self, cases: Sequence[Case], roofline: bool = True) -> Iterator[Case]:
        """Yields each case as it ends."""
        cases = self._applicable(cases)
        if self.setup.on_gpu:
            self._compile_ahead(cases)
        with Runner(self.torch_modes, self.rounds) as runner:
            if roofline and not self.setup.simulated and any(case.problems for case in cases):
                self.roofline = self._measure_roofline(runner)
            for case in cases:
                rows, failures = runner.run(case, self.peers)
                if not self.setup.simulated:
                    results.add_ratios(rows, self.roofline, self.saved)
                self.rows += rows
                self.failures += failures
                yield case

    def run_memory(self, cases: Sequence[Case], steps: int) -> Iterator[Case]:
        for case in cases:
            if not isinstance(case, TrainingStep):
                raise ValueError("--memory is for `pycnn bench step`.")
            self.rows += memory.measure(case, self.peers, steps)
            yield case

    def run_plans(self, cases: Sequence[Case]) -> Iterator[Case]:
        if not self.setup.simulated:
            raise ValueError("--plan-only plans for a simulated GPU, such as --device sim:sm_90a.")
        from pycnn.bench import planning

        for case in cases:
            if not isinstance(case, TrainingStep):
                raise ValueError("--plan-only is for `pycnn bench step`.")
            self.rows.append(planning.count(case))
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

    def _compile_ahead(self, cases: Sequence[Case]) -> None:
        """Fills the kernel cache on every core. Case by case, most of them would idle."""
        gpu: Any = get_device(self.setup.device)
        problems = {problem for case in cases for problem in case.problems}
        gpu.compile(plan for problem in problems for plan in gpu.tuner.needed_for(problem))

    def _measure_roofline(self, runner: Runner) -> Roofline | None:
        """The best of pycnn and the vendors' libraries, so that slow kernels cannot lower it."""
        vendors = [peer for peer in self.peers if peer == "torch"]
        best = dict.fromkeys(Roofline._fields, 0.0)
        if not self.setup.on_gpu:  # a CPU's matrix product falls a tenth short of its peak
            from pycnn.backends.cpu.peak import peak_flops

            cpu: Any = get_device("cpu")
            best["tflops"] = peak_flops(cpu.target) / 1e12
        for case in peak_cases(self.setup):
            figure = case.pass_name
            peers = [*vendors, "numpy"] if figure == "tflops" and not self.setup.on_gpu else vendors
            rows, failures = runner.run(case, peers)
            self.failures += failures
            best[figure] = max([best[figure], *(row[figure] for row in rows if figure in row)])
        return Roofline(**best) if all(best.values()) else None

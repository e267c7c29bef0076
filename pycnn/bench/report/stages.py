"""The stages of the report, correctness first, and the goals that each one measures."""

import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pycnn.bench.cases import PRECISIONS
from pycnn.bench.catalogue import choose

Result = dict[str, Any]

_PYCNN = (sys.executable, "-m", "pycnn")


class Goal(NamedTuple):
    text: str
    measure: Callable[[Result], float | None]  # None if the result lacks it
    bound: float
    at_most: bool = False

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


class Stage(NamedTuple):
    """A command that prints a JSON object, or keeps one in the file `saves` as it goes."""

    name: str
    limit: float  # seconds
    command: tuple[str, ...]
    goals: tuple[Goal, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    saves: Path | None = None
    refusals: tuple[str, ...] = ()  # words in its output that mean it cannot run on this machine
    skipped: str = ""  # why it is not even started


class Plan(NamedTuple):
    """On the simulator, each stage is rehearsed on the smallest work that takes the same path."""

    device: str
    precision: str
    scratch: Path

    @property
    def rehearsal(self) -> bool:
        return self.device.startswith("sim")

    @property
    def rehearsal_data(self) -> Path:
        return self.scratch / "rehearsal.npz"

    def stages(self, wanted: Collection[str] = ()) -> list[Stage]:
        """Those named, or else all; in their usual order."""
        choose("precision", self.precision, PRECISIONS)
        every = [*self._correctness(), *self._training(), *self._speed()]
        for name in wanted:
            choose("stage", name, dict.fromkeys(stage.name for stage in every))
        chosen = {*wanted, "first-step-cold"} if "first-step-warm" in wanted else wanted
        return [stage for stage in every if not wanted or stage.name in chosen]

    def build(self, checkout: Path) -> Stage:
        pip = (sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps")
        options = ("--no-index", "--no-compile", "--target", str(self.scratch / "site"))
        return Stage("build", 150, (*pip, *options, str(checkout)))

    def _pycnn(self, *args: str) -> tuple[str, ...]:
        return (*_PYCNN, *args, "--device", self.device, "--json")

    def _correctness(self) -> Iterator[Stage]:
        kernels = ("check", "--no-gradients", "--dtype", f"float32,{PRECISIONS[self.precision]}")
        few = ("--only", "MaxPool-halving") if self.rehearsal else ()
        yield Stage("info", 20, self._pycnn("info"))
        yield Stage("check", 120, self._pycnn("check", *few))
        for launcher in ("cupy", "native"):
            forced = (("PYCNN_LAUNCHER", launcher),)
            yield Stage(f"check-{launcher}", 30, self._pycnn(*kernels, *few), environment=forced)
        for tool in ("memcheck", "racecheck"):
            yield self._sanitised(tool, self._pycnn(*kernels, *few))

    def _sanitised(self, tool: str, command: tuple[str, ...]) -> Stage:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        program = shutil.which("compute-sanitizer") or shutil.which(
            "compute-sanitizer", path=toolkit
        )
        if not program:
            return Stage(tool, 0, (), skipped="compute-sanitizer is not installed")
        options = ("--tool", tool, "--target-processes", "all", "--error-exitcode", "1")
        return Stage(
            tool,
            45,
            # Probing the driver for optional features fails by design.
            (program, *options, "--report-api-errors", "no", *command),
            # The pool's blocks lie side by side, so an overrun would land in valid memory.
            environment=(("PYCNN_POOL", "off"),),
            refusals=("Device not supported",),
            skipped="the simulator checks every access itself" if self.rehearsal else "",
        )

    def _training(self) -> Iterator[Stage]:
        data = str(self.rehearsal_data)
        brief = ("--data", data, "--steps", "1", "--batch-size", "2") if self.rehearsal else ()
        out = ("--precision", self.precision, "--out", str(self.scratch / "run"))
        accuracy = Goal("accuracy on shapes", lambda result: result["test_accuracy"], 0.98)
        yield Stage("train", 45, self._pycnn("train", *out, *brief), () if brief else (accuracy,))
        command = (
            sys.executable,
            "-m",
            "pycnn.bench.report.first_step",
            self.device,
            self.precision,
        )
        cache = (("PYCNN_CACHE_DIR", str(self.scratch / "cache")),)
        for state, bound in (("cold", 20), ("warm", 2)):
            goal = Goal(f"seconds to deep-mnist's first step, {state}", _seconds, bound, True)
            yield Stage(f"first-step-{state}", 40, command, (goal,), cache)

    def _speed(self) -> Iterator[Stage]:
        """The quick and the most telling come first, as the time runs out before the list does."""
        mean, least = "geometric_mean", "minimum"
        passes, kernels = "three passes", "--pass forward,dgrad,wgrad"
        yield self._bench("conv-small", 60, f"conv {kernels}", "", _speedup(mean, passes, 1.5))
        bandwidth = Goal("least share of the copy bandwidth", _least_share, 0.85)
        for kind in ("relu", "pool", "softmax"):
            yield self._bench(kind, 30, kind, "--suite large", bandwidth)
        yield self._bench("optimisers", 30, "ops --pass adam,momentum", "--suite large", bandwidth)
        yield self._bench("step-small", 110, "step", "", _speedup(least, "step", 2))
        for name in ("resnet50", "vgg16"):
            goals = _speedup(mean, passes, 1), _speedup(least, passes, 0.6)
            yield self._bench(name, 150, f"conv {kernels}", f"--suite {name}", *goals)
        yield self._bench("block", 90, "block --pass compiled", "", _speedup(mean, "compiled", 2))
        yield self._bench("launchers", 40, "conv --pass eager --no-roofline", "")
        batches = {"cifar-vgg": 128, "speedrun": 1024, "alexnet": 128, "resnet18": 128}
        for model, batch in batches.items():
            work = f"--model {model} --batch-size {batch}"
            yield self._bench(model, 150, "step", work, _speedup(least, "step", 1.3))

    def _bench(self, name: str, limit: int, words: str, full_size: str, *goals: Goal) -> Stage:
        """A rehearsal leaves out the words `full_size`, and so gets the simulator's tiny cases."""
        saves = self.scratch / f"{name}.json"
        chosen = (words if self.rehearsal else f"{words} {full_size}").split()
        options = "--precision", self.precision, "--rounds", "3", "--save", str(saves)
        return Stage(name, limit, self._pycnn("bench", *chosen, *options), goals, saves=saves)


def _seconds(result: Result) -> float | None:
    return result.get("seconds")


def _speedup(figure: str, pass_name: str, bound: float) -> Goal:
    def measure(result: Result) -> float | None:
        wanted = {"pass": pass_name, "contender": "pycnn", "peer": "torch"}.items()
        return next((row[figure] for row in result["summary"] if wanted <= row.items()), None)

    return Goal(f"speed-up over PyTorch, {figure.replace('_', ' ')}", measure, bound)


def _least_share(result: Result) -> float | None:
    ours = [row for row in result["results"] if row["contender"] == "pycnn"]
    return min((row["roofline"] for row in ours if "roofline" in row), default=None)

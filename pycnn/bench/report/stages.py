"""The stages of the report in order of value, and the goals that each one measures."""

import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pycnn.bench.catalogue import choose
from pycnn.core.precision import PRECISIONS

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
    limit: float  # seconds; the listed ones are meant for an H100 and 16 cores
    command: tuple[str, ...]
    goals: tuple[Goal, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    saves: Path | None = None
    refusals: tuple[str, ...] = ()  # words in its output that mean it cannot run on this machine
    skipped: str = ""  # why it is not even started


class Plan(NamedTuple):
    """On the simulator, each stage is rehearsed on the smallest work that takes the same path."""

    device: str
    precision: str  # each stage resolves "auto" itself, so none depends on another
    scratch: Path
    mnist: str = "mnist"  # a folder, or the name under which pycnn downloads it

    @property
    def rehearsal(self) -> bool:
        return self.device.startswith("sim")

    @property
    def rehearsal_data(self) -> Path:
        return self.scratch / "rehearsal.npz"

    def stages(self, wanted: Collection[str] = ()) -> list[Stage]:
        """Those named, or else all; in their usual order."""
        choose("precision", self.precision, dict.fromkeys(("auto", *PRECISIONS)))
        every = [*self._essential(), *self._further()]
        for name in wanted:
            choose("stage", name, dict.fromkeys(stage.name for stage in every))
        chosen = {*wanted, "first-step-cold"} if "first-step-warm" in wanted else wanted
        return [stage for stage in every if not wanted or stage.name in chosen]

    def _essential(self) -> Iterator[Stage]:
        """What one call has time for: is pycnn right on this GPU, does it train, and is it fast?"""
        yield Stage("info", 20, self._pycnn("info"))
        yield self._check("check", 85, "--all-plans")
        yield self._train("train", 40, 0.992, "--model", "lenet5", "--data", self.mnist)
        yield self._bench("probes", 45, "probes --no-roofline --torch-modes channels-last")
        yield self._bench("step-small", 135, "step", "", _speedup("minimum", "step", 2))
        yield self._layers("resnet50", 140)
        yield self._sanitised("memcheck", "memcheck", self._dtype)

    def _further(self) -> Iterator[Stage]:
        yield self._sanitised("racecheck", "racecheck", self._dtype)
        for tool in ("memcheck", "racecheck"):
            yield self._sanitised(f"{tool}-float32", tool, "float32")
        for launcher in ("cupy", "native"):
            options = "--no-gradients", "--dtype", f"{self._dtype},float32"
            stage = self._check(f"check-{launcher}", 30, *options)
            yield stage._replace(environment=(("PYCNN_LAUNCHER", launcher),))
        yield self._train("train-shapes", 40, 0.98)
        yield from self._first_steps()
        mean = _speedup("geometric_mean", "three passes", 1.5)
        yield self._bench("conv-small", 60, "conv --pass forward,dgrad,wgrad", "", mean)
        bandwidth = Goal("least share of the copy bandwidth", _least_share, 0.85)
        for kind in ("relu", "pool", "softmax"):
            yield self._bench(kind, 30, kind, "--suite large", bandwidth)
        yield self._bench("optimisers", 30, "ops --pass adam,momentum", "--suite large", bandwidth)
        yield self._layers("vgg16", 120)
        mean = _speedup("geometric_mean", "compiled", 2)
        yield self._bench("block", 120, "block --pass compiled", "", mean)
        yield self._bench("launchers", 40, "conv --pass eager --no-roofline")
        batches = {"resnet18": 128, "cifar-vgg": 128, "speedrun": 1024, "alexnet": 128}
        for model, batch in batches.items():
            work = f"--model {model} --batch-size {batch}"
            yield self._bench(model, 150, "step", work, _speedup("minimum", "step", 1.3))

    @property
    def _dtype(self) -> str:
        return "auto" if self.precision == "auto" else str(PRECISIONS[self.precision])

    def _pycnn(self, *args: str) -> tuple[str, ...]:
        return (*_PYCNN, *args, "--device", self.device, "--json")

    def _saving(self, name: str, limit: int, *args: str) -> Stage:
        saves = self.scratch / f"{name}.json"
        return Stage(name, limit, self._pycnn(*args, "--save", str(saves)), saves=saves)

    def _check(self, name: str, limit: int, *options: str) -> Stage:
        few = ("--only", "MaxPool-two_by_two") if self.rehearsal else ()
        return self._saving(name, limit, "check", *options, *few)

    def _sanitised(self, name: str, tool: str, dtype: str) -> Stage:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        program = shutil.which("compute-sanitizer") or shutil.which(
            "compute-sanitizer", path=toolkit
        )
        if self.rehearsal:
            return Stage(name, 0, (), skipped="the simulator checks every access itself")
        if not program:
            return Stage(name, 0, (), skipped="compute-sanitizer is not installed")
        stage = self._check(name, 60, "--all-plans", "--no-gradients", "--dtype", dtype)
        options = ("--tool", tool, "--target-processes", "all", "--error-exitcode", "1")
        return stage._replace(
            # Probing the driver for optional features fails by design.
            command=(program, *options, "--report-api-errors", "no", *stage.command),
            # The pool's blocks lie side by side, so an overrun would land in valid memory.
            environment=(("PYCNN_POOL", "off"),),
            refusals=("Device not supported",),
        )

    def _train(self, name: str, limit: int, accuracy: float, *options: str) -> Stage:
        """With the defaults of `pycnn train`, unless a precision was asked for."""
        if self.precision != "auto":
            options += ("--precision", self.precision)
        if self.rehearsal:
            options += ("--data", str(self.rehearsal_data), "--steps", "1", "--batch-size", "2")
        command = self._pycnn("train", *options, "--out", str(self.scratch / name))
        goal = Goal("test accuracy", lambda result: result["test_accuracy"], accuracy)
        return Stage(name, limit, command, () if self.rehearsal else (goal,))

    def _first_steps(self) -> Iterator[Stage]:
        script = (sys.executable, "-m", "pycnn.bench.report.first_step")
        command = (*script, self.device, self.precision)
        cache = (("PYCNN_CACHE_DIR", str(self.scratch / "cache")),)
        for state, limit, bound in (("cold", 40, 20), ("warm", 15, 2)):
            goal = Goal(f"seconds to deep-mnist's first step, {state}", _seconds, bound, True)
            yield Stage(f"first-step-{state}", limit, command, (goal,), cache)

    def _layers(self, suite: str, limit: int) -> Stage:
        bounds = {"geometric_mean": 1, "minimum": 0.6}
        goals = (_speedup(figure, "three passes", bound) for figure, bound in bounds.items())
        words = "conv --pass forward,dgrad,wgrad"
        return self._bench(suite, limit, words, f"--suite {suite}", *goals)

    def _bench(self, name: str, limit: int, words: str, full_size: str = "", *goals: Goal) -> Stage:
        """A rehearsal leaves out the words `full_size`, and so gets the simulator's tiny cases."""
        chosen = (words if self.rehearsal else f"{words} {full_size}").split()
        options = "--precision", self.precision, "--rounds", "3"
        return self._saving(name, limit, "bench", *chosen, *options)._replace(goals=goals)


def _seconds(result: Result) -> float | None:
    return result.get("seconds")


def _speedup(figure: str, pass_name: str, bound: float) -> Goal:
    def measure(result: Result) -> float | None:
        wanted = {"pass": pass_name, "contender": "pycnn", "peer": "torch"}.items()
        return next((row[figure] for row in result["summary"] if wanted <= row.items()), None)

    return Goal(f"speed-up over PyTorch's best, {figure.replace('_', ' ')}", measure, bound)


def _least_share(result: Result) -> float | None:
    ours = [row for row in result["results"] if row["contender"] == "pycnn"]
    return min((row["roofline"] for row in ours if "roofline" in row), default=None)

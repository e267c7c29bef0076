"""Who takes part in a case, and the functions through which a worker runs them."""

import gc
from collections.abc import Collection, Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from pycnn.bench import workloads
from pycnn.bench.cases import Case, Chain, Kernel, Layer, Setup
from pycnn.bench.implementations.trials import Trial
from pycnn.bench.nets import TrainingStep
from pycnn.bench.workloads import Results
from pycnn.children import Environment
from pycnn.problems import ConvPass
from pycnn.reference import Values

PEERS = ("torch", "numba", "numpy")
TORCH_MODES = ("nchw", "channels-last", "compile", "default")
_IN_FLOAT32 = "+float32"

# PyTorch allocates every result afresh, and by default glibc returns large blocks to the system,
# so each step would fault its pages in again. glibc reads this only as a process starts.
_KEEP_PAGES = (
    ("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"),
)


class Implementation(NamedTuple):
    name: str  # a row of the results holds the fastest mode of each name
    mode: str = ""
    environment: Environment = ()

    @property
    def library(self) -> str:
        return self.name.partition("-")[0]

    @property
    def is_default(self) -> bool:
        """Whether this is PyTorch with no settings, which keeps to its own precision."""
        return self.mode == "default"

    @property
    def in_float32(self) -> bool:
        """Whether it keeps to float32, whatever the case's precision."""
        return self.mode.endswith(_IN_FLOAT32)

    def setup(self, case: Case) -> Setup:
        if self.in_float32:
            return case.setup._replace(precision="float32")
        return case.setup.torch_default if self.is_default else case.setup

    def on_gpu(self, case: Case) -> bool:
        return case.setup.on_gpu and self.library in ("pycnn", "torch")

    def module(self) -> ModuleType:
        return import_module(f"{__name__}.with_{self.library}")

    def __str__(self) -> str:
        return self.name if self.is_default else f"{self.name} {self.mode}".strip()


def require(peers: Collection[str], torch_modes: Collection[str]) -> None:
    for what, names, known in (("peer", peers, PEERS), ("PyTorch mode", torch_modes, TORCH_MODES)):
        if unknown := sorted(set(names) - set(known)):
            raise ValueError(f"There is no {what} {unknown[0]!r}. Choose from {', '.join(known)}.")
    for peer in peers:
        if not find_spec(peer):
            raise ImportError(f"The peer {peer} is not installed: pip install {peer}")


def lineup(
    case: Case, peers: Collection[str], torch_modes: Collection[str]
) -> Iterator[Implementation]:
    """The peers, then pycnn. Without a reference, the first is what the others must agree with."""
    for peer in () if isinstance(case, Chain) else peers:
        if peer == "torch":
            tuned = [mode for mode in torch_modes if mode != "default"]
            yield from (Implementation(peer, mode, _KEEP_PAGES) for mode in _modes(case, tuned))
            if "default" in torch_modes:  # its own environment gets it a process with no settings
                yield Implementation("torch-default", "default")
        elif isinstance(case, Kernel):
            yield Implementation(peer)
    if isinstance(case, TrainingStep):
        yield Implementation("pycnn-eager", "eager")
    if isinstance(case, Kernel):
        yield Implementation("pycnn")
    elif isinstance(case, Layer) and not case.block:
        yield Implementation("pycnn", "eager")
        for launcher in ("cupy", "native") if case.setup.on_gpu else ():
            yield Implementation(f"pycnn-{launcher}", "eager", (("PYCNN_LAUNCHER", launcher),))
    else:
        yield Implementation("pycnn", "compiled")


def _modes(case: Case, asked: Collection[str]) -> list[str]:
    layouts = [mode for mode in asked if mode != "compile"]
    if isinstance(case, Kernel):
        return (layouts or ["channels-last"]) if _has_layout(case) else ["eager"]
    if isinstance(case, Layer) and not case.block:
        return layouts or ["channels-last"]
    if case.setup.on_gpu:
        return [*layouts, *(f"{mode}+graph" for mode in asked)]
    # On a CPU, autocast makes some nets slower, and the race is with PyTorch's fastest.
    wider = asked if isinstance(case, TrainingStep) and case.setup.precision != "float32" else ()
    return [*asked, *(mode + _IN_FLOAT32 for mode in wider)]


def _has_layout(case: Kernel) -> bool:
    if isinstance(case.problem, ConvPass):
        return not case.problem.shape.window.image == case.problem.shape.window.out == (1, 1)
    return any(len(shape) == 4 for shape in case.shapes.values())


def trial(implementation: Implementation, case: Case, values: Values) -> Trial | None:
    """Runs a case once, in this process. None: the implementation has no such op."""
    if isinstance(case, Kernel):
        return implementation.module().kernel(case, values, implementation.mode)
    setup = case.setup if implementation.is_default else implementation.setup(case)
    library = implementation.module().Library(setup, implementation.mode)
    run, results = workloads.checked(library, case, values)
    return Trial(run, library.seconds, results)


# What follows runs in a worker.
_trials: dict[Implementation, Trial] = {}


def start(implementation: Implementation, case: Case, values: Values) -> Results | None:
    """Gives a trial's results, and keeps it for timing."""
    if implementation.name == "torch":
        implementation.module().flush_denormals()
    if started := trial(implementation, case, values):
        _trials[implementation] = started
    return started.results if started else None


def facts(implementation: Implementation, case: Case) -> dict[str, Any]:
    """How pycnn went about a case."""
    return implementation.module().facts(case, _trials[implementation].run)


def seconds(implementation: Implementation, calls: int) -> float:
    run, clock, _ = _trials[implementation]

    def work() -> None:
        for _ in range(calls):
            run()

    return clock(work)


def finish(case: Case) -> None:
    on_gpu = {implementation.module() for implementation in _trials if implementation.on_gpu(case)}
    _trials.clear()
    gc.collect()
    for library in on_gpu:  # or what each process keeps for reuse would add up to the whole GPU
        library.empty_cache(case.setup.device)

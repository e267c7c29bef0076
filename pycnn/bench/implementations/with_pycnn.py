"""pycnn itself. A workload's mode is `eager` or `compiled`."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import pycnn
from pycnn.backends import Call, get_device
from pycnn.bench import workloads
from pycnn.bench.cases import Case, Chain, Kernel
from pycnn.bench.implementations.trials import Trial, burst
from pycnn.dtypes import Array
from pycnn.problems import ConvPass
from pycnn.reference import Values

_COUNTED = ("instructions", "bank_conflicts", "global_sectors", "global_bytes_used")


def empty_cache(device: str) -> None:
    gpu: Any = get_device(device)
    gpu.empty_cache()


def kernel(case: Kernel, values: Values, mode: str) -> Trial:
    device, problem = get_device(case.setup.device), case.problem
    inputs = {name: case.enlarged(name, array) for name, array in values.items()}

    def call() -> Call:
        buffers = (
            device.upload(inputs[each.name])
            if each.name in inputs
            else device.allocate(each.nbytes)
            for each in problem.operands
        )
        return Call(problem, tuple(buffers))

    calls = [call() for _ in range(case.sets)]
    device.run(problem, *calls[0].buffers)
    results = {
        each.name: case.ends(each.name, device.read(buffer, each.shape, each.dtype))
        for each, buffer in zip(problem.operands, calls[0].buffers, strict=True)
        if each.access != "read"
    }
    turns = burst(case, calls)
    if isinstance(case, Chain):
        return Trial(_chained(device, case, turns), device.seconds, results)

    def one_by_one() -> None:
        """Each call is made from Python, as a peer's is."""
        for turn in turns:
            device.run(problem, *turn.buffers)

    return Trial(
        device.sequence(turns) if case.setup.on_gpu else one_by_one, device.seconds, results
    )


def _chained(gpu: Any, case: Chain, calls: list[Call]) -> Callable[[], None]:
    plan, overlap = gpu.plan(case.problem), case.pass_name == "overlap"
    launches = tuple(replace(launch, overlap=overlap) for launch in plan.launches)
    return gpu.planned_sequence(calls, {case.problem: replace(plan, launches=launches)})


def facts(case: Case, run: Callable[[], object]) -> dict[str, Any]:
    device: Any = get_device(case.setup.device)
    found = {}
    if isinstance(case, Kernel):
        found["plan"] = device.plan(case.problem).name
        if case.setup.on_gpu and isinstance(case.problem, ConvPass):
            found["candidates"] = device.tuner.timings(case.problem)
    return found | _counts(device, run) if case.setup.simulated else found


def _counts(simulator: Any, run: Callable[[], object]) -> dict[str, Any]:
    with simulator.counting() as counted:
        run()
    kernels = [counts for _, counts in counted.kernels]
    return {
        "launches": len(kernels),
        **{name: sum(getattr(each, name) for each in kernels) for name in _COUNTED},
        "mix": dict(sum((each.mix for each in kernels), Counter()).most_common()),
    }


class Library(workloads.Library):
    nn = pycnn.nn

    def tensor(self, array: Array, requires_grad: bool = False) -> Any:
        return pycnn.tensor(array, device=self.setup.device, requires_grad=requires_grad)

    def array(self, tensor: Any) -> Array:
        return tensor.numpy().copy()

    def place(self, model: Any) -> Any:
        return model.to(self.setup.device)

    def adam(self, model: Any, rate: float) -> Any:
        return pycnn.optim.Adam(model.parameters(), rate)

    def precision(self) -> AbstractContextManager[Any]:
        return pycnn.precision(self.setup.precision)

    def whole(self, workload: Callable[..., Any], *inputs: Any) -> Callable[[], Any]:
        return partial(pycnn.compile(workload) if self.mode == "compiled" else workload, *inputs)

    def seconds(self, work: Callable[[], object]) -> float:
        return get_device(self.setup.device).seconds(work)

    def gpu_bytes(self) -> int:
        gpu: Any = get_device(self.setup.device)
        return gpu.memory_use().peak

    def conv_options(self) -> dict[str, Any]:
        return {"algorithm": self.setup.algorithm}

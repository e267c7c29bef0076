"""Tries plans for a convolution on buffers of its own. Large arrays never touch the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import ceil, prod, sqrt
from typing import TYPE_CHECKING

import numpy as np

from pycnn.backends import Call, Memory
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.plan import ceil_div
from pycnn.dtypes import FLOATS, DType, accumulator, float32
from pycnn.problems import Conv, ConvDgrad, ConvPass, Map, Operand, Reduce, View
from pycnn.problems.expression import COMPARISONS, parse
from pycnn.problems.rows import ReduceOp
from pycnn.reference import Values, first_excess, mismatch, solve, tolerance

if TYPE_CHECKING:
    from pycnn.backends.cuda.device import CudaDevice

# Inputs repeat this many random numbers: a prime, so that no wrong stride lands on equal values.
PERIOD = 65_521
# Rounding may break a pool's near ties either way. A wrong mask differs far more often.
_MAX_MASK_CHANGES = 0.05
# Tensor cores shrink a sum of random terms by up to 4e-9 of its size for each term.
_DRIFT_PER_TERM = 6e-9
# A graph is timed, so that launches cost what they will in a compiled step.
_GRAPH_SECONDS, MAX_REPEATS, _ROUNDS = 1e-3, 32, 3
# An activation may give an infinity or a NaN, in which plans can agree too.
_FINITE_SIZE = "where(abs(x0) < inf, abs(x0), 0)"
_DISTANCE = "where((x0 == x1) + (x0 != x0) * (x1 != x1), 0, abs(x0 - x1))"
_JUMPING = {*COMPARISONS, "sign", "floor", "rint", "fmod", "div", "pow", "log", "log1p", "sqrt"}


class KernelFault(RuntimeError):
    """A kernel has faulted, which spoils the GPU's context for good."""


def allowed_difference(problem: ConvPass, dtype: DType, *plans: Plan) -> float:
    """Between an output of two right plans. Both round, and both drift toward zero."""
    terms = max((launch.mma_terms for plan in plans for launch in plan.launches), default=0)
    return 2 * tolerance(problem, dtype) + _DRIFT_PER_TERM * terms


def _may_jump(problem: ConvPass) -> bool:
    """Whether the rounding of a sum can move an output far. Then a few may differ, as in a mask."""
    text = problem.expression if isinstance(problem, ConvDgrad) else None
    if isinstance(problem, Conv):
        if problem.epilogue.pool_key:
            return True
        text = problem.epilogue.activation
    return any(node.op in _JUMPING for node in parse(text or "copy").nodes)


class Trial:
    def __init__(self, device: CudaDevice, problem: ConvPass, direct: Plan) -> None:
        self.problem, self.direct, self._device = problem, direct, device
        rng = np.random.default_rng(0)
        self._inputs = [self._random(operand, rng) for operand in problem.inputs]
        self._expected = self._results(direct)

    def mismatch(self, plan: Plan, other: Plan | None = None, slack: float = 0) -> str | None:
        """How the plan's results differ from another's or the direct kernel's, if they do."""
        expected_results = self._results(other) if other else self._expected
        standard = other or self.direct

        def judged(operand: Operand, got: Memory, expected: Memory) -> tuple[str, float, float]:
            if operand.dtype in FLOATS:
                largest = self._measure("max", _FINITE_SIZE, operand, expected) or 1
                error = self._measure("max", _DISTANCE, operand, got, expected) / largest
                allowed = allowed_difference(self.problem, operand.dtype, plan, standard) + slack
                if not error <= allowed and _may_jump(self.problem):
                    apart = f"1 - ({_DISTANCE} <= x2)"
                    error = self._measure("mean", apart, operand, got, expected, allowed * largest)
                    allowed = _MAX_MASK_CHANGES
            else:
                error = self._measure("mean", "ne", operand, got, expected)
                allowed = _MAX_MASK_CHANGES
            return operand.name, error, allowed

        errors = map(judged, self.problem.outputs, self._results(plan), expected_results)
        return first_excess(errors, f"the plan {standard.name}")

    def direct_matches_reference(self) -> bool:
        """This one runs on the host, so it is for small problems."""

        def fetch(operands: Sequence[Operand], buffers: Sequence[Memory]) -> Values:
            pairs = zip(operands, buffers, strict=True)
            return {each.name: self._device.read(at, each.shape, each.dtype) for each, at in pairs}

        inputs = fetch(self.problem.inputs, self._inputs)
        results = fetch(self.problem.outputs, self._expected)
        return not mismatch(self.problem, inputs, results, solve(self.problem, inputs))

    def seconds(self, plans: Sequence[Plan]) -> dict[str, list[float]]:
        """Each plan's time in each round. They take turns, so a rising clock favours none."""
        device = self._device
        outputs = (device.allocate(operand.nbytes) for operand in self.problem.outputs)
        call = Call(self.problem, (*self._inputs, *outputs))

        def timer(plan: Plan, repeats: int) -> Callable[[], float]:
            replay = device.planned_sequence([call] * repeats, {self.problem: plan})

            def measure() -> float:
                replay()  # a warm-up, during which the host queues the timed replay
                return device.seconds(replay) / repeats

            return measure

        def repeats_for(plan: Plan) -> int:
            return min(MAX_REPEATS, ceil(_GRAPH_SECONDS / max(timer(plan, 1)(), 1e-6)))

        timers = {plan.name: timer(plan, repeats_for(plan)) for plan in plans}
        rounds = [{name: measure() for name, measure in timers.items()} for _ in range(_ROUNDS)]
        return {name: [each[name] for each in rounds] for name in timers}

    def _random(self, operand: Operand, rng: np.random.Generator) -> Memory:
        period, dtype = min(operand.size, PERIOD), operand.dtype
        values = rng.standard_normal(period) if dtype in FLOATS else rng.integers(0, 4, period)
        if operand.name == "var":
            values = np.abs(values) + 1
        if operand.name == "w":
            values = values / sqrt(prod(operand.shape[1:]))  # or an activation would saturate
        block = self._device.upload(values.astype(dtype))
        if period == operand.size:
            return block
        shape = ceil_div(operand.size, period), period
        whole = View(dtype, prod(shape), (period, 1))
        memory = self._device.allocate(whole.size * dtype.itemsize)
        self._device.run(Map("copy", shape, (View(dtype, period, (0, 1)),), whole), block, memory)
        return memory[: operand.nbytes]

    def _results(self, plan: Plan) -> list[Memory]:
        device, outputs = self._device, []
        for operand in self.problem.outputs:
            outputs.append(device.allocate(operand.nbytes))
            unwritten = np.nan if operand.dtype in FLOATS else 99
            view = View(operand.dtype, operand.size, (1,))
            device.run(Map("copy", (operand.size,), (unwritten,), view), outputs[-1])
        try:
            device.prepare(self.problem, plan)(*self._inputs, *outputs)
        finally:
            try:
                device.synchronize()
            except RuntimeError as fault:
                raise KernelFault(
                    f"{fault}, from the plan {plan.name} for {self.problem}"
                ) from fault
        return outputs

    def _measure(
        self, reduction: ReduceOp, op: str, operand: Operand, *args: Memory | float
    ) -> float:
        """The reduction of `op(args)` over all elements."""
        device, dtype = self._device, operand.dtype if operand.dtype in FLOATS else float32
        terms = device.allocate(operand.size * dtype.itemsize)
        whole = View(operand.dtype, operand.size, (1,))
        views = tuple(arg if isinstance(arg, int | float) else whole for arg in args)
        buffers = (arg for arg in args if not isinstance(arg, int | float))
        device.run(Map(op, (operand.size,), views, whole._replace(dtype=dtype)), *buffers, terms)
        result = device.allocate(accumulator(dtype).itemsize)
        device.run(Reduce(1, operand.size, 1, dtype, reduction), terms, result)
        return device.fetch(result).view(accumulator(dtype)).item()

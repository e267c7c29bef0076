"""Tries plans for a convolution on buffers of its own. Large arrays never touch the host."""

from __future__ import annotations

from math import prod, sqrt
from typing import TYPE_CHECKING

import numpy as np

from pycnn.backends import Call, Memory
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.plan import ceil_div
from pycnn.dtypes import FLOATS, accumulator, float32
from pycnn.problems import ConvPass, Map, Operand, Reduce, View
from pycnn.problems.rows import ReduceOp
from pycnn.reference import tolerance

if TYPE_CHECKING:
    from pycnn.backends.cuda.device import CudaDevice

# Inputs repeat this many random numbers: a prime, so that no wrong stride lands on equal values.
PERIOD = 65_521
# Rounding may break a pool's near ties either way. A wrong mask differs far more often.
_MOST_MASK_CHANGES = 0.05
# A graph is timed, so that launches cost what they will in a compiled step.
_GRAPH_SECONDS, MOST_REPEATS, _REPLAYS = 1e-3, 32, 3


class Trial:
    def __init__(self, device: CudaDevice, problem: ConvPass, plain: Plan) -> None:
        self.problem, self._device = problem, device
        rng = np.random.default_rng(0)
        self._inputs = [self._random(operand, rng) for operand in problem.inputs]
        self._expected = self._results(plain)

    def difference(self, plan: Plan) -> str | None:
        """How the plan's results differ from the plain kernel's, if they do."""
        results = zip(self.problem.outputs, self._results(plan), self._expected, strict=True)
        for operand, got, expected in results:
            if operand.dtype in FLOATS:
                largest = self._measure("max", "abs", operand, expected)
                self._device.run(Map.dense("sub", operand.size, operand.dtype), got, expected, got)
                error = self._measure("max", "abs", operand, got) / (largest or 1)
                allowed = 2 * tolerance(self.problem, operand.dtype)  # both sides round
            else:
                error = self._measure("mean", "ne", operand, got, expected)
                allowed = _MOST_MASK_CHANGES
            if not error <= allowed:
                return f"{operand.name} is off by {error:.1e} from the direct kernel's"
        return None

    def seconds(self, plan: Plan) -> float:
        device = self._device
        outputs = (device.allocate(operand.nbytes) for operand in self.problem.outputs)
        call = Call(self.problem, (*self._inputs, *outputs))

        def fastest(repeats: int) -> float:
            replay = device.planned_sequence([call] * repeats, {self.problem: plan})
            return min(device.seconds(replay) for _ in range(_REPLAYS)) / repeats

        once = fastest(1)
        repeats = min(MOST_REPEATS, int(_GRAPH_SECONDS / max(once, 1e-6)))
        return fastest(repeats) if repeats > 1 else once

    def _random(self, operand: Operand, rng: np.random.Generator) -> Memory:
        period, dtype = min(operand.size, PERIOD), operand.dtype
        values = rng.standard_normal(period) if dtype in FLOATS else rng.integers(0, 4, period)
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
        device.prepare(self.problem, plan)(*self._inputs, *outputs)
        return outputs

    def _measure(self, reduction: ReduceOp, op: str, operand: Operand, *buffers: Memory) -> float:
        """The reduction of `op(buffers)` over all elements."""
        device, dtype = self._device, operand.dtype if operand.dtype in FLOATS else float32
        terms = device.allocate(operand.size * dtype.itemsize)
        device.run(Map.dense(op, operand.size, operand.dtype, dtype), *buffers, terms)
        result = device.allocate(accumulator(dtype).itemsize)
        device.run(Reduce(1, operand.size, 1, dtype, reduction), terms, result)
        return device.fetch(result).view(accumulator(dtype)).item()

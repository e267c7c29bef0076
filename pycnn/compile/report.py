"""The printable plan of a compiled function."""

from dataclasses import dataclass, fields
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from pycnn.backends import Memory, Plan
from pycnn.compile.arena import copy
from pycnn.compile.graph import Buffer
from pycnn.compile.program import Program
from pycnn.dtypes import uint8
from pycnn.problems import ActivationGrad, Conv, Problem
from pycnn.problems.expression import parse

_ROUNDS = 9
_MAX_NAMED = 3


class Row(NamedTuple):
    problem: Problem
    plan: Plan[Any]
    seconds: float | None  # None on the simulator, whose times mean nothing


@dataclass(frozen=True)
class Report:
    device: str
    rows: list[Row]
    arena_bytes: int
    doubt: str | None  # why the latest call could not be replayed

    @property
    def launches(self) -> int:
        return sum(len(row.plan.launches) for row in self.rows)

    def __str__(self) -> str:
        times = [row.seconds for row in self.rows if row.seconds is not None]
        lines = [
            f"{len(self.rows)} problems in {self.launches} launches on {self.device}, "
            f"{self.arena_bytes / 2**20:.1f} MiB of temporaries"
            + (f", {sum(times) * 1e6:.0f} us" if times else "")
        ]
        for problem, plan, seconds in self.rows:
            time = "" if seconds is None else f"{seconds * 1e6:9.1f} us"
            lines.append(f"{time}  {title(problem):<46} {_sizes(problem):<40} {plan.name}")
        if self.doubt:
            lines.append(f"Its Python runs at each call, because {self.doubt}.")
        return "\n".join(lines)


def title(problem: Problem) -> str:
    """Its kind, its op if it has one, and the options that are switched on."""
    options = {field.name: getattr(problem, field.name) for field in fields(problem)}
    if isinstance(problem, Conv):
        options |= problem.epilogue._asdict()
    words = []
    for name, value in options.items():
        if name == "rule":
            words.append(value)
        elif isinstance(value, ActivationGrad):
            words += [*_ops(value.expression), *["sums"] * (value.eps is not None)]
        elif name in ("op", "activation", "activation_grad") and value:
            words += _ops(value) or [value]
        elif (value is True and name not in ("logits", "checked")) or (
            name in ("pool", "pooled", "dropout", "copied", "transposed") and value
        ):
            words.append(name)
    return f"{type(problem).__name__} {'+'.join(words)}".strip()


def _ops(text: str) -> list[str]:
    if text.isidentifier():  # one op, or a reduction's name
        return [text] * (text != "copy")
    ops = [node.op for node in parse(text).nodes if not node.op.startswith("round_")]
    return ops if len(ops) <= _MAX_NAMED else [f"{len(ops)} ops"]


def _sizes(problem: Problem) -> str:
    ends = problem.operands[0], (problem.outputs or problem.operands)[0]
    if not problem.outputs:
        updated = sum(each.size for each in problem.operands if each.access == "update")
        return f"{updated} values in place"
    source, result = ("x".join(map(str, operand.shape)) or "1" for operand in ends)
    return f"{source} -> {result} {ends[1].dtype}"


def report(program: Program, doubt: str | None) -> Report:
    device, problems = program.device, [step.problem for step in program.graph]
    seconds = [None] * len(problems) if device.type == "sim" else _timed(program)
    rows = [
        Row(getattr(problem, "original", problem), device.plan(problem), time)
        for problem, time in zip(problems, seconds, strict=True)
    ]
    return Report(device.name, rows, program.whole_layout[1], doubt)


def _timed(program: Program) -> list[Any]:
    """Each problem's median time in its place in the step, run on copies of all that changes."""
    device = program.device
    program.arena.reclaim()
    memory = program.in_arena(program.whole_layout)
    for step in program.graph:
        for buffer in step.buffers.values():
            if buffer in program.graph.inputs or buffer not in memory:
                memory[buffer] = _spare(program, buffer)
    replays = [device.sequence([call]) for call in program.calls(list(program.graph), memory)]
    rounds = [[device.seconds(replay) for replay in replays] for _ in range(_ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def _spare(program: Program, buffer: Buffer) -> Memory:
    """The buffer's last contents, in memory that may be written; zeros if they are gone."""
    held = program.last_given.get(buffer)
    if held is None or (storage := held()) is None:
        return program.device.upload(np.zeros(buffer.nbytes, uint8))
    if not buffer.writers:
        return storage.memory
    copy(program.device, storage.memory, twin := program.device.allocate(buffer.nbytes), uint8)
    return twin

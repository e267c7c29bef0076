"""Expressions as C++; kernels/cuda/expression.cuh is the other half."""

import re
from dataclasses import replace
from functools import lru_cache
from math import isfinite
from typing import NamedTuple, Self

from pycnn.backends.cuda.launch import Launch
from pycnn.backends.plan import Pointer, pointer_to
from pycnn.problems import Problem
from pycnn.problems.expression import parse


class Activation(NamedTuple):
    tensors: int = 0
    results: int = 0
    reads_z: bool = False

    @classmethod
    def of(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        parsed = parse(text)
        return cls(max(parsed.arity - 1, 0), len(parsed.results), "z" in parsed.names)


def activation_data(problem: Problem) -> tuple[Pointer | None, ...]:
    return tuple(pointer_to(problem, name) for name in ("x1", "x2", "x3", "y1"))


def definitions(expression: str | None = None, pool_key: str | None = None) -> str:
    functions = {"expression": expression, "pool_key": pool_key}
    return "".join(_function(name, text) for name, text in functions.items() if text)


def with_definitions(launch: Launch, source: str) -> Launch:
    """NVRTC's sine reads a table through the read-only cache, which rules out overlapping."""
    overlap = launch.overlap and not re.search(r"\b(sin|cos)\(", source)
    return replace(launch, definitions=source, overlap=overlap) if source else launch


@lru_cache(1024)
def _function(name: str, text: str) -> str:
    lines: list[str] = []

    def apply(op: str, *args: str) -> str:
        lines.append(f"const Real t{len(lines)} = {op}({', '.join(args)});")
        return f"t{len(lines) - 1}"

    parsed = parse(text)
    results = parsed.evaluate(apply, [f"x[{at}]" for at in range(parsed.arity)], _number, "z")
    lines += (f"y[{at}] = {result};" for at, result in enumerate(results))
    head = f"template <class Real>\nPYCNN_INLINE void {name}(const Real* x, Real z, Real* y) {{"
    return "\n  ".join([head, *lines]) + "\n}\n"


def _number(number: float) -> str:
    if isfinite(number):
        return f"Real({number!r})"
    return f"({1 if number > 0 else -1 if number < 0 else 0} * infinity<Real>())"  # 0 gives NaN

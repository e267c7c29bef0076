"""A parsed PTX module."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Variable:
    """A parameter, or an array or scalar in one of the memory spaces."""

    name: str
    space: str
    dtype: np.dtype
    nbytes: int  # zero for dynamic shared memory
    align: int
    initial: list[str]


@dataclass(eq=False)
class Scope:
    """The names declared between a pair of braces. Inline assembly reuses names freely."""

    parent: Scope | None
    registers: dict[str, np.dtype] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)  # to an index into the function's body
    jump_tables: dict[str, list[str]] = field(default_factory=dict)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


@dataclass(eq=False, slots=True)
class Instruction:
    guard: str | None  # such as "%p1" or "!%p1"
    opcode: str  # with its modifiers
    operands: list[str]
    scope: Scope
    ptx_line: int
    positions: tuple[tuple[int, int], ...]  # file number and line, then those of inlining callers
    files: dict[int, str]

    @property
    def sources(self) -> tuple[str, ...]:
        """ "file:line" of the statement, then of each call through which it was inlined."""
        return tuple(f"{self.files.get(file, '?')}:{line}" for file, line in self.positions)

    def __str__(self) -> str:
        text = f"{self.opcode} {', '.join(self.operands)}".strip()
        ptx = f"`{text}` (PTX line {self.ptx_line})"
        return f"{ptx} at {', inlined at '.join(self.sources)}" if self.positions else ptx


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, list[int]]  # such as maxntid
    body: list[Instruction] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    scope: Scope = field(default_factory=lambda: Scope(None))
    functions: dict[str, Function] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    target: str = ""

"""What a launch executed, instruction by instruction. These are counts, never timings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pycnn.sim.syntax import Instruction
from pycnn.sim.traffic import BYTES_USED, CONFLICTS, SECTOR_BYTES, SECTORS, WAVEFRONTS

if TYPE_CHECKING:
    from pycnn.sim.machine import Launch


@dataclass(frozen=True)
class Row:
    """One instruction that ran."""

    instruction: Instruction  # has opcode, ptx_line and sources
    executions: int  # by warps
    loop_depth: int
    traffic: Sequence[int] | None


class Counts:
    """Totals over some instructions. `where`, `at` and `in_loops` narrow them down."""

    def __init__(self, find_rows: Callable[[], list[Row]]) -> None:
        self._find_rows = find_rows

    @classmethod
    def of(cls, launch: Launch) -> Counts:
        kernel, executions, traffic = launch.kernel, launch.executions, launch.traffic

        def rows() -> Iterator[Row]:
            unclaimed = dict(traffic or {})  # the inlined copies of an instruction share one total
            for index, warps in sorted(executions.items()):
                for op in kernel.blocks[index].ops:
                    own = [int(total) for total in unclaimed.pop(op.instruction, (0, 0, 0, 0))]
                    depth = kernel.loop_depths[index]
                    yield Row(op.instruction, warps, depth, None if traffic is None else own)

        return cls(lambda: list(rows()))

    @cached_property
    def rows(self) -> list[Row]:
        return self._find_rows()

    def where(self, keep: Callable[[Row], bool]) -> Counts:
        return Counts(lambda: [row for row in self.rows if keep(row)])

    def opcode(self, prefix: str) -> Counts:
        return self.where(lambda row: row.instruction.opcode.startswith(prefix))

    def at(self, file: str, line: int | None = None) -> Counts:
        """The instructions from a source file or line, with those inlined there."""

        def matches(source: str) -> bool:
            name, _, number = source.rpartition(":")
            return name == file and line in (None, int(number))

        return self.where(lambda row: any(map(matches, row.instruction.sources)))

    def in_loops(self, depth: int = 1) -> Counts:
        """The instructions inside at least `depth` loops of the PTX."""
        return self.where(lambda row: row.loop_depth >= depth)

    @property
    def instructions(self) -> int:
        """Instructions issued, one for each warp, whether or not their predicate held."""
        return sum(row.executions for row in self.rows)

    @property
    def mix(self) -> Counter[str]:
        """`instructions` by mnemonic, such as "fma" or "mma"."""
        mix: Counter[str] = Counter()
        for row in self.rows:
            mix[row.instruction.opcode.partition(".")[0]] += row.executions
        return mix

    @property
    def shared_wavefronts(self) -> int:
        return self._traffic(WAVEFRONTS)

    @property
    def bank_conflicts(self) -> int:
        """Wavefronts beyond those that the same accesses would take in distinct banks."""
        return self._traffic(CONFLICTS)

    @property
    def global_sectors(self) -> int:
        """32-byte sectors touched, counted afresh for each instruction of each warp."""
        return self._traffic(SECTORS)

    @property
    def global_bytes_used(self) -> int:
        return self._traffic(BYTES_USED)

    @property
    def sector_efficiency(self) -> float:
        """The share of the touched sectors' bytes that was asked for; 1 if there were none."""
        fetched = self.global_sectors * SECTOR_BYTES
        return self.global_bytes_used / fetched if fetched else 1.0

    def _traffic(self, column: int) -> int:
        if any(row.traffic is None for row in self.rows):
            raise ValueError("Memory traffic was not counted; launch with count_traffic=True.")
        return sum(row.traffic[column] for row in self.rows if row.traffic)

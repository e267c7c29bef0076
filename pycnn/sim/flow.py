"""Basic blocks, register liveness and loops. Sets of slots and of blocks are bits of an int."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pycnn.sim.decoder import EXIT, DecodedOp, Run


@dataclass(eq=False, slots=True)
class BasicBlock:
    """Steps that lanes run together. Only the first may make them wait, and only the last jump."""

    ops: list[DecodedOp]
    jumps: list[int] = field(default_factory=list)  # indices of blocks, or EXIT
    next: int | None = None  # where lanes go that do not jump
    writes: int = 0
    live_in: int = 0
    reaches: int = 0  # the blocks that can run after this one
    has_effects: bool = False
    # Each op with what runs it, and the temporaries that die in it.
    code: list[tuple[DecodedOp, Run, list[int]]] = field(default_factory=list)

    @property
    def successors(self) -> list[int]:
        return [index for index in (*self.jumps, self.next) if index is not None and index != EXIT]


def bit_set(members: Iterable[int]) -> int:
    return sum(1 << member for member in set(members))


def members_of(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def build_blocks(ops: list[DecodedOp]) -> list[BasicBlock]:
    starts = _block_starts(ops)
    index_of = {start: index for index, start in enumerate(starts)}

    def block_at(place: int) -> int:
        """Lanes bound for a bare return leave at once, so that nobody waits for them."""
        if place in (EXIT, len(ops)) or (ops[place].jumps, ops[place].guard) == (
            [EXIT],
            None,
        ):
            return EXIT
        return index_of[place]

    blocks = []
    for start, stop in zip(starts, [*starts[1:], len(ops)], strict=True):
        block, last = BasicBlock(ops[start:stop]), ops[stop - 1]
        block.jumps = [block_at(place) for place in last.jumps]
        block.next = None if last.jumps and last.guard is None else block_at(stop)
        block.has_effects = any(op.has_effects for op in block.ops)
        blocks.append(block)
    _analyse(blocks)
    return blocks


def loop_depths(blocks: list[BasicBlock]) -> list[int]:
    """For each block, the number of loops around it."""
    depths = [0] * len(blocks)

    def peel(region: set[int]) -> None:
        """Find the loops within `region`, and then those left in each without its header."""
        reach = {index: _reachable(blocks, index, region) for index in region}
        loops = {frozenset(b for b in reach[a] if a in reach[b]) for a in region if a in reach[a]}
        for loop in loops:
            for index in loop:
                depths[index] += 1
            entries = {s for i, b in enumerate(blocks) if i not in loop for s in b.successors}
            peel(set(loop) - {min(entries & loop or loop)})

    peel(set(range(len(blocks))))
    return depths


def _reachable(blocks: list[BasicBlock], start: int, region: set[int]) -> set[int]:
    found: set[int] = set()
    frontier = {start}
    while frontier:
        frontier = ({s for index in frontier for s in blocks[index].successors} & region) - found
        found |= frontier
    return found


def _block_starts(ops: list[DecodedOp]) -> list[int]:
    starts = {0} | {place for op in ops for place in op.jumps}
    starts |= {place + 1 for place, op in enumerate(ops) if op.jumps}
    passed = None
    for place, op in enumerate(ops):
        if place in starts:
            passed = None
        if op.wait_condition and (op.wait_key is None or op.wait_key != passed):
            starts.add(place)
            passed = op.wait_key if op.guard is None else None
    return sorted(starts - {EXIT, len(ops)})


def _analyse(blocks: list[BasicBlock]) -> None:
    """Fill in what each block writes, what is live on entry to it, and what it reaches."""
    overwritten = []
    for block in blocks:
        defined: set[int] = set()
        exposed: set[int] = set()
        for op in block.ops:
            exposed.update(slot for slot in op.reads if slot not in defined)
            if op.guard is None:
                defined.update(op.writes)
        block.live_in = bit_set(exposed)
        block.writes = bit_set(slot for op in block.ops for slot in op.writes)
        overwritten.append(bit_set(defined))

    backwards = [(b, b.successors, o) for b, o in zip(blocks, overwritten, strict=True)][::-1]
    changed = True
    while changed:
        changed = False
        for block, successors, killed in backwards:
            before = block.live_in, block.reaches
            for index in successors:
                block.live_in |= blocks[index].live_in & ~killed
                block.reaches |= blocks[index].reaches | 1 << index
            changed |= before != (block.live_in, block.reaches)

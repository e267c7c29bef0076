"""Spreads a sequence of calls over the parallel branches of a graph.

The order that must hold is found from the memory that the calls really share. Branch 0 takes the
longest chain, and the rest, such as weight gradients, runs beside it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pycnn.backends.order import ancestors, latest

# Each has its own ticket counters and scratch memory.
BRANCHES = 4
# What a GPU moves in the time that an empty launch takes.
_BYTES_PER_LAUNCH = 2**23


class Use(NamedTuple):
    """Bytes that a call reads, and perhaps changes."""

    start: int
    stop: int
    changes: bool


class Place(NamedTuple):
    """A call follows the one before it on its branch, and those on others that it awaits."""

    branch: int = 0
    awaits: tuple[int, ...] = ()


def assign_branches(uses: Sequence[Sequence[Use]], launches: Sequence[int]) -> dict[int, Place]:
    """The calls' numbers in the order in which to issue them. `awaits` counts in that order."""
    pieces = _pieces(uses)
    starts, chain = _earliest_starts(ancestors(pieces), launches)
    order = sorted(range(len(uses)), key=lambda call: (starts[call], call not in chain))
    places: dict[int, Place] = {}
    follows: list[int] = []  # for each call, all that end before it, needed or not
    done = [0] * BRANCHES  # and for each branch, all that end before its next call
    busy_until = [0.0] * BRANCHES
    for at, needed in enumerate(ancestors(pieces[call] for call in order)):
        call = order[at]
        branch = 0 if call in chain else _side_branch(done, busy_until, needed)
        awaits = tuple(latest(needed & ~done[branch], follows))
        for other in awaits:
            done[branch] |= follows[other] | 1 << other
        places[call] = Place(branch, awaits)
        follows.append(done[branch])
        done[branch] |= 1 << at
        duration = (
            launches[call] + sum(use.stop - use.start for use in uses[call]) / _BYTES_PER_LAUNCH
        )
        busy_until[branch] = max(busy_until[branch], starts[call]) + duration
    return places


def predecessors(places: Sequence[Place]) -> list[set[int]]:
    last: dict[int, set[int]] = {}
    found = []
    for at, (branch, awaits) in enumerate(places):
        found.append({*last.get(branch, ()), *awaits})
        last[branch] = {at}
    return found


def _pieces(uses: Sequence[Sequence[Use]]) -> list[list[tuple[int, bool]]]:
    """Cuts memory wherever a use starts or stops, so that two uses share only whole pieces."""
    cuts = sorted({cut for call in uses for use in call for cut in (use.start, use.stop)})
    number = {cut: at for at, cut in enumerate(cuts)}
    return [
        [(at, use.changes) for use in call for at in range(number[use.start], number[use.stop])]
        for call in uses
    ]


def _earliest_starts(needs: Sequence[int], launches: Sequence[int]) -> tuple[list[int], set[int]]:
    """How many launches each call must follow, and the calls of the longest such chain."""
    starts: list[int] = []
    chains: list[tuple[int, tuple[int, ...]]] = []  # the longest that ends in each call
    for at, needed in enumerate(needs):
        start, calls = max((chains[each] for each in latest(needed, needs)), default=(0, ()))
        starts.append(start)
        # Even a call that launches nothing must sort before those that need it.
        chains.append((start + max(launches[at], 1), (*calls, at)))
    return starts, set(max(chains, default=(0, ()))[1])


def _side_branch(done: Sequence[int], busy_until: Sequence[float], needed: int) -> int:
    """One that holds the call up no further, and is in use if may be; else the first to be free."""
    sides = range(1, BRANCHES)
    if free := [branch for branch in sides if not done[branch] & ~needed]:
        return max(free, key=done.__getitem__)
    return min(sides, key=busy_until.__getitem__)

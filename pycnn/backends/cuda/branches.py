"""Spreads a sequence of calls over the parallel branches of a graph.

The order that must hold is found from the memory that the calls really share. Branch 0 takes the
longest chain, and whatever nothing on it waits for, such as weight gradients, runs beside it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pycnn.backends.order import ancestors, latest

# Each has its own ticket counters and scratch memory.
BRANCHES = 4


class Use(NamedTuple):
    """Bytes that a call reads, and perhaps changes."""

    start: int
    stop: int
    changes: bool


class Place(NamedTuple):
    """A call follows the one before it on its branch, and those on others that it awaits."""

    branch: int = 0
    awaits: tuple[int, ...] = ()


def spread(uses: Sequence[Sequence[Use]], launches: Sequence[int]) -> list[Place]:
    needs = ancestors(_pieces(uses))
    chain = _longest_chain(needs, launches)
    places: list[Place] = []
    follows: list[int] = []  # for each call, all that end before it, needed or not
    done = [0] * BRANCHES  # and for each branch, all that end before its next call
    for at, needed in enumerate(needs):
        branch = 0 if at in chain else _side_branch(done, needed)
        awaits = tuple(latest(needed & ~done[branch], follows))
        for other in awaits:
            done[branch] |= follows[other] | 1 << other
        places.append(Place(branch, awaits))
        follows.append(done[branch])
        done[branch] |= 1 << at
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


def _longest_chain(needs: Sequence[int], launches: Sequence[int]) -> set[int]:
    chains: list[tuple[int, tuple[int, ...]]] = []  # the longest that ends in each call
    for at, needed in enumerate(needs):
        length, calls = max((chains[each] for each in latest(needed, needs)), default=(0, ()))
        chains.append((length + launches[at], (*calls, at)))
    return set(max(chains, default=(0, ()))[1])


def _side_branch(done: Sequence[int], needed: int) -> int:
    """One that holds the call up no further, and is in use if may be; else the longest idle."""
    sides = range(1, BRANCHES)
    if free := [branch for branch in sides if not done[branch] & ~needed]:
        return max(free, key=done.__getitem__)
    return min(sides, key=done.__getitem__)

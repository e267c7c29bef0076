"""Which pieces of work must keep their order. A set of them is an int, with a bit for each."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence


def ancestors(work: Iterable[Sequence[tuple[Hashable, bool]]]) -> list[int]:
    """For each piece, all that must end before it starts.

    A piece is given as the things that it uses, each with whether it changes that thing.
    """
    found: list[int] = []
    changed: dict[Hashable, int] = defaultdict(int)  # by these, or by their descendants
    used: dict[Hashable, int] = defaultdict(int)
    for at, uses in enumerate(work):
        before = 0
        for thing, changes in uses:
            before |= (used if changes else changed)[thing]
        found.append(before)
        for thing, changes in uses:
            used[thing] |= before | 1 << at
            if changes:
                changed[thing] = used[thing]
    return found


def latest(among: int, ancestors: Sequence[int]) -> Iterator[int]:
    """The members of a set that are no other member's ancestor."""
    while among:
        yield (last := among.bit_length() - 1)
        among &= ~(ancestors[last] | 1 << last)

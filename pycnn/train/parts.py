"""Divides data into what a run trains on, validates on and tests on, with no image in two parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pycnn.data import Dataset, Fold, Split
from pycnn.data.names import listed
from pycnn.dtypes import Array
from pycnn.train.seen import Seen, without

_TENTH = Fold(0, 10)
_LISTED_CLASSES = 50


@dataclass(frozen=True)
class Parts:
    train: Split
    val: Split | None
    test: Split
    seen: Seen  # by the weights, once they have trained on these parts
    notes: tuple[str, ...] = ()

    @property
    def by_name(self) -> dict[str, Split]:
        parts = {"training": self.train, "validation": self.val, "test": self.test}
        return {name: split for name, split in parts.items() if split}

    def renumbered(self, classes: Sequence[str]) -> Self:
        train, test = self.train.renumbered(classes), self.test.renumbered(classes)
        return replace(self, train=train, val=self.val and self.val.renumbered(classes), test=test)

    def table(self) -> list[str]:
        """Lines that give each class's number of images in each part."""
        counts = [split.counts() for split in self.by_name.values()]
        listed, others = self.train.classes[:_LISTED_CLASSES], self.train.classes[_LISTED_CLASSES:]
        rows = [("class", *self.by_name)]
        rows += [(name, *(str(each.get(name, 0)) for each in counts)) for name in listed]
        if others:
            totals = (sum(each.get(name, 0) for name in others) for each in counts)
            rows.append((f"{len(others)} others", *map(str, totals)))
        width = max(len(name) for name, *_ in rows)
        return [f"  {name:{width}}" + "".join(f"{n:>12}" for n in row) for name, *row in rows]


def divide(dataset: Dataset, fold: Fold | None, validates: bool, before: Seen) -> Parts:
    """`before` is what the starting weights have seen. A part that the data lacks is held out of
    its training part: the test part always, and the validation part if the run `validates`."""
    train, notes, held_out = dataset.train, [], Seen().held_out
    for split in filter(None, (dataset.val, dataset.test)):
        if untrained := _lacking(train, split):
            raise ValueError(
                f"{dataset.name} has no training image of {listed(untrained)}, only images to "
                "score. Add some, remove the class, or spell its name alike in each part."
            )
    trained = Seen.union([before, Seen(train.all_digests)])
    test = None if fold or not dataset.test else trained.testable(dataset.test)
    if dataset.test and test is not None and (repeated := len(dataset.test) - len(test)):
        notes.append(f"{repeated} test images are left out, as they are also training images.")
    if test and not without(test, before.validated):
        notes.append("The starting weights were chosen on the test images, which flatters them.")
    if not test:
        # Folds share out all that is unseen. Else an image keeps the part that it had.
        earlier = held_out if fold else before.held_out
        barred = np.concatenate([before.trained, before.validated])
        if fold:  # the last fold is the smallest, so the first can fail before it trains
            _hold_out(
                dataset.name, "test", train, fold._replace(held=fold.shares - 1), barred, earlier
            )
        train, test = _hold_out(dataset.name, "test", train, fold or _TENTH, barred, earlier)
        reason = f"For fold {fold.held + 1}" if fold else "As the data has no test part"
        notes.append(f"{reason}, {len(test)} of the training images are held out to test on.")
        held_out = test.all_digests
    val = dataset.val and without(
        dataset.val, np.concatenate([before.trained, train.all_digests, test.all_digests])
    )
    if dataset.val and val is not None and (repeated := len(dataset.val) - len(val)):
        notes.append(f"{repeated} validation images are left out, as other parts have them too.")
    if validates and not val:
        digests = before.trained, before.validated
        train, val = _hold_out(dataset.name, "validate", train, _TENTH, *digests)
        notes.append(f"{len(val)} of the training images are held out to validate on.")
    if untested := _lacking(test, train):
        notes.append(f"The accuracy says nothing of {listed(untested)}, with no test image.")
    own = Seen(train.all_digests, val.all_digests if val else Seen().validated, held_out)
    return Parts(train, val or None, test, Seen.union([before, own]), tuple(notes))


def _lacking(split: Split, other: Split) -> list[str]:
    """The classes that only the other split has images of."""
    counts = split.counts()
    return [name for name, count in other.counts().items() if count and not counts.get(name)]


def _hold_out(
    name: str, purpose: str, split: Split, fold: Fold, barred: Array, earlier: Array
) -> tuple[Split, Split]:
    """The rest, and what is held out: the `earlier` images and a fold of the new ones, but none
    that is `barred`."""
    assert split.labels is not None
    free = ~split.among(barred)
    held = free & split.among(earlier)
    if not np.isin(split.labels, split.labels[~held]).all():  # a class would not be trained on
        held[:] = False
    if (new := free & ~held).any():
        held[new] = split.take(new).in_fold(fold)
    if not held.any() and not free.all():
        raise ValueError(
            f"The starting weights have seen {(~free).sum()} of the {len(split)} training images "
            f"of {name}, which leaves too few to {purpose} on. Add images, or start from others."
        )
    if not held.any():
        raise ValueError(f"{name} has too few different images to hold some out to {purpose} on.")
    return split.take(~held), split.take(held)

"""Labelled images, their class names, and their division into parts."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pycnn.data.digests import are_among
from pycnn.data.images import ArrayImages, Form, Images
from pycnn.data.names import listed, natural_order
from pycnn.dtypes import Array, int64
from pycnn.problems import Shape

MAX_SKIPPED = 0.05  # the share of a data set's images that may be damaged or missing


def are_numbers(classes: Sequence[str]) -> bool:
    return all(name.isascii() and name.isdigit() for name in classes)


class Skipped(NamedTuple):
    file: str
    reason: str


class Fold(NamedTuple):
    """Share number `held` out of `shares`, each with the same mix of classes."""

    held: int
    shares: int


@dataclass(frozen=True)
class Split:
    """Example i is image `rows[i]`, of class `classes[labels[i]]`."""

    images: Images
    rows: Array
    labels: Array | None = None
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, images: Images, labels: Any = None, origin: object = "labels") -> Self:
        """All of the images, with a number, a name or a one-hot row for each as its label."""
        rows = np.arange(len(images))
        if labels is None:
            return cls(images, rows)
        values, positions = np.unique(_flat(labels, len(images), origin), return_inverse=True)
        names = _class_names(values, origin)
        split = cls(images, rows, positions.astype(int64), names)
        return split.renumbered(sorted(set(names), key=natural_order))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def digests(self) -> Array:
        """A number for each example, which copies of a picture share."""
        return self.images.digests(self.rows)

    @property
    def all_digests(self) -> Array:
        """What a list must hold for `among` to know these pictures in any form."""
        stored, digests = self.images.stored_digests[self.rows], self.digests
        return np.concatenate([digests, stored[stored != digests]])

    def among(self, digests: Array) -> Array:
        """For each example, whether that list has its picture."""
        stored = self.images.stored_digests[self.rows]
        found = are_among(stored, digests)
        if len(digests):
            rest = np.flatnonzero(~found)
            decoded = self.take(rest).digests
            differ = decoded != stored[rest]
            found[rest[differ]] = are_among(decoded[differ], digests)
        return found

    def counts(self) -> dict[str, int]:
        """The number of examples of each class."""
        assert self.labels is not None
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def take(self, chosen: Array) -> Self:
        labels = None if self.labels is None else self.labels[chosen]
        return replace(self, rows=self.rows[chosen], labels=labels)

    def read(self, chosen: Array, form: Form) -> Array:
        return self.images.read(self.rows[chosen], form)

    def unknown_to(self, classes: Sequence[str]) -> list[str]:
        numbers = _numbering(classes, self.classes)
        return [name for name, number in zip(self.classes, numbers, strict=True) if number < 0]

    def renumbered(self, classes: Sequence[str]) -> Self:
        """The same examples, with labels that count in another list of class names."""
        assert self.labels is not None
        if unknown := self.unknown_to(classes):
            raise ValueError(
                f"The data has the label {unknown[0]!r}, which is none of the model's "
                f"{len(classes)} classes: {listed(classes, 12)}"
            )
        labels = np.array(_numbering(classes, self.classes), int64)[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))

    def named(self, classes: Sequence[str]) -> Self:
        """Reads numeric labels as positions in a list of names."""
        numbered = self.renumbered([str(number) for number in range(len(classes))])
        return replace(numbered, classes=tuple(classes))

    def in_fold(self, fold: Fold) -> Array:
        """Which examples the fold has. Copies of a picture stay together, and every class keeps
        a picture outside the fold."""
        assert self.labels is not None
        _, firsts, picture = np.unique(self.digests, return_index=True, return_inverse=True)
        order = self.dealing_order()
        held = np.zeros(len(self), bool)
        held[order[np.isin(order, firsts)][fold.held :: fold.shares]] = True
        held = held[firsts][picture]
        untrained = ~np.isin(self.labels, self.labels[~held])
        return held & ~np.isin(picture, picture[untrained])

    def dealing_order(self) -> Array:
        """Class by class, and shuffled. No seed changes it, so that runs can be compared."""
        assert self.labels is not None
        # RandomState's stream, unlike Generator's, is the same in every version of NumPy.
        shuffled = np.random.RandomState(0).permutation(len(self))
        return shuffled[np.argsort(self.labels[shuffled], kind="stable")]


@dataclass(frozen=True)
class Dataset:
    """`test` is the labelled test part, or else the validation part. `val` is set only where
    there are both. Where there is neither, `fit` holds a part out."""

    name: str
    train: Split
    test: Split | None = None
    notes: tuple[str, ...] = ()  # what the user should know about how the files were read
    val: Split | None = None
    unlabelled: Split | None = None
    skipped: tuple[Skipped, ...] = ()

    @classmethod
    def of(
        cls,
        name: object,
        parts: Mapping[str, Split],
        notes: Sequence[str] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Self:
        """From parts called train, val, test and unlabelled, which get one list of classes.
        The first of train, test and val that there is counts as the training part."""
        keys = [key for key in ("train", "test", "val", "unlabelled") if key in parts]
        train = parts[keys[0]]
        others = [_beside(train, parts[key], key, name) for key in keys[1:]]
        scored = [split for split in others if split.labels is not None]
        bare = [split for split in others if split.labels is None]
        notes = [*notes, *report_skipped(name, skipped, sum(map(len, [train, *scored])))]
        notes += [f"{len(split)} images have no labels, so they are not used." for split in bare]
        if train.labels is not None:
            classes: Sequence[str] = train.classes
            for split in scored:
                if unknown := split.unknown_to(classes):
                    notes.append(f"No training image has the test class {listed(unknown)}.")
                    classes = sorted([*classes, *unknown], key=natural_order)
            train, *scored = (split.renumbered(classes) for split in (train, *scored))
        test, val, *_ = (*scored, None, None)
        unlabelled = bare[0] if bare else None
        return cls(str(name), train, test, tuple(notes), val, unlabelled, tuple(skipped))

    @classmethod
    def from_arrays(
        cls,
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        name: str = "arrays",
        row_shape: Shape | None = None,
    ) -> Self:
        def split(x: Any, y: Any, part: str) -> Split:
            origin = f"{name} ({part} part)"
            return Split.of(ArrayImages(np.asanyarray(x), origin, row_shape), y, origin)

        test = {} if x_test is None else {"test": split(x_test, y_test, "test")}
        return cls.of(name, {"train": split(x_train, y_train, "training"), **test})

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    def labelled(self) -> Self:
        if self.train and self.train.labels is None:
            raise ValueError(
                f"{self.name} has no labels. A CSV file needs a label column, and images need a "
                "folder for each class or a table of their names and labels; `pycnn predict` "
                "takes images without labels."
            )
        return self

    def holding_out(self, fold: Fold) -> Self:
        """Tests on a share of the training part, and trains on the rest."""
        held = self.train.in_fold(fold)
        if held.all() or not held.any():
            raise ValueError(f"{self.name}: {len(held)} images are too few to hold a part out.")
        return replace(self, train=self.train.take(~held), test=self.train.take(held))

    def named(self, classes: Sequence[str]) -> Self:
        parts = {"train": self.train, "test": self.test, "val": self.val}
        named: dict[str, Any] = {key: part.named(classes) for key, part in parts.items() if part}
        return replace(self, **named)

    def fingerprint(self) -> str:
        """The same for the same images and labels in the same parts, wherever they lie."""
        state = hashlib.sha256(ascii(self.classes).encode())
        for part in (self.train, self.val, self.test):
            state.update(len(part or ()).to_bytes(8))
            if part:  # a digest is the same for bytes and for bytes / 255, but a range is not
                images, rows = part.images, part.rows
                for array in (images.stored_digests[rows], images.ranges[rows], part.labels):
                    state.update(b"" if array is None else array.tobytes())
        return state.hexdigest()[:16]


def _beside(train: Split, split: Split, part: str, origin: object) -> Split:
    """One label that is no class, such as test/unknown or -1, only stands in for labels."""
    if not train.classes or len(split.unknown_to(train.classes)) < len(split.classes):
        return split
    if len(split.classes) > 1 and part != "unlabelled":
        raise ValueError(
            f"{origin}: the {part} part has the classes {listed(split.classes)}, and none of them "
            f"is a class of the training part: {listed(train.classes)}."
        )
    return replace(split, labels=None, classes=())


def report_skipped(origin: object, skipped: Sequence[Skipped], kept: int) -> list[str]:
    """Notes that list the files, unless there are too many of them to go on without."""
    if not skipped:
        return []
    lines = [f"  {file}: {reason}" for file, reason in skipped]
    total = kept + len(skipped)
    if not kept or len(skipped) > max(1, MAX_SKIPPED * total):
        head = (
            f"{origin}: {len(skipped)} of {total} images cannot be read, and at most "
            f"{MAX_SKIPPED:.0%} may be skipped:"
        )
        raise ValueError("\n".join([head, *lines[:20], *["  ..."] * (len(lines) > 20)]))
    return [f"Skipped {len(skipped)} of {total} images, which cannot be read:", *lines]


def from_one_hot(rows: Array, origin: object) -> Array:
    wrong = ~np.isin(rows, (0, 1)).all(axis=1) | ((rows == 1).sum(axis=1) != 1)
    if wrong.any():
        raise ValueError(
            f"{origin}: image {wrong.argmax() + 1} has the labels "
            f"{listed(rows[wrong.argmax()], 16)}, which is not a one-hot row. Each image needs "
            "one class; multi-label data is not supported."
        )
    return np.asarray(rows.argmax(axis=1))


def _flat(labels: Any, count: int, origin: object) -> Array:
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and len(labels) == count:
        labels = from_one_hot(labels, origin)
    if labels.shape != (count,):
        raise ValueError(f"{origin}: {count} images need {count} labels, not {labels.shape}.")
    return labels


def _class_names(values: Array, origin: object) -> tuple[str, ...]:
    if values.dtype.kind == "f" and (odd := values[~np.isfinite(values) | (values % 1 != 0)]).size:
        raise ValueError(f"{origin}: the label {odd[0]} is neither a whole number nor a name.")
    items = map(int, values) if values.dtype.kind == "f" else values.tolist()
    return tuple(each.decode() if isinstance(each, bytes) else str(each) for each in items)


def _numbering(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each name in `classes`, or -1. Case and leading zeros count only where
    they tell two names apart."""
    exact = {name: number for number, name in enumerate(classes)}
    own, given = (Counter(map(_loosely, each)) for each in (classes, set(names)))
    loose = {_loosely(name): number for name, number in exact.items()}
    loose = {key: number for key, number in loose.items() if own[key] == given[key] == 1}
    return [exact.get(name, loose.get(_loosely(name), -1)) for name in names]


def _loosely(name: str) -> str:
    number = re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*)?", name)
    return str(int(number[1])) if number else unicodedata.normalize("NFC", name).casefold()

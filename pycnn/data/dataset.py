"""Labelled images, their class names, and their division into training and test parts."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pycnn.data.images import ArrayImages, Form, Images
from pycnn.dtypes import Array, int64
from pycnn.problems import Shape

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(\.0*)?")


def natural_order(name: object) -> tuple[list[Any], str]:
    """A sort key that puts "2" before "10"."""
    pieces = re.split(r"([0-9]{1,18})", str(name).casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], str(name)


def are_numbers(classes: Sequence[str]) -> bool:
    return all(name.isascii() and name.isdigit() for name in classes)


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
                f"{len(classes)} classes: {', '.join(classes[:12])}{', ...' * (len(classes) > 12)}"
            )
        labels = np.array(_numbering(classes, self.classes), int64)[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))

    def named(self, classes: Sequence[str]) -> Self:
        """Reads numeric labels as positions in a list of names."""
        numbered = self.renumbered([str(number) for number in range(len(classes))])
        return replace(numbered, classes=tuple(classes))

    def in_fold(self, fold: Fold) -> Array:
        """Which examples the fold has. No seed changes this, so that runs can be compared."""
        assert self.labels is not None
        # RandomState's stream, unlike Generator's, is the same in every version of NumPy.
        shuffled = np.random.RandomState(0).permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        chosen = np.zeros(len(self), bool)
        chosen[by_class[fold.held :: fold.shares]] = True
        return chosen


@dataclass(frozen=True)
class Dataset:
    """`test` is None where the source has no test part; `fit` then holds one out."""

    name: str
    train: Split
    test: Split | None = None
    notes: tuple[str, ...] = ()  # what the user should know about how the files were read

    @classmethod
    def of(cls, name: str, train: Split, test: Split | None, notes: Sequence[str] = ()) -> Self:
        """Gives both parts one list of classes."""
        if test is not None and test.labels is None:
            test, notes = None, [*notes, "The test images have no labels, so they are not used."]
        if test is None or train.labels is None:
            return cls(name, train, test, tuple(notes))
        classes: Sequence[str] = train.classes
        if unknown := test.unknown_to(classes):
            notes = [*notes, f"No training image has the test class {', '.join(unknown[:12])}."]
            classes = sorted([*classes, *unknown], key=natural_order)
        return cls(name, train.renumbered(classes), test.renumbered(classes), tuple(notes))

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

        test = None if x_test is None else split(x_test, y_test, "test")
        return cls.of(name, split(x_train, y_train, "training"), test)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    def labelled(self) -> Self:
        if self.train.labels is None:
            raise ValueError(
                f"{self.name} has no labels. A CSV file needs a label column, and images need a "
                "folder for each class; `pycnn predict` takes images without labels."
            )
        return self

    def holding_out(self, fold: Fold) -> Self:
        """Tests on a share of the training part, and trains on the rest."""
        held = self.train.in_fold(fold)
        if held.all() or not held.any():
            raise ValueError(f"{self.name}: {len(held)} images are too few to hold a part out.")
        return replace(self, train=self.train.take(~held), test=self.train.take(held))

    def named(self, classes: Sequence[str]) -> Self:
        test = None if self.test is None else self.test.named(classes)
        return replace(self, train=self.train.named(classes), test=test)

    def fingerprint(self) -> str:
        """The same for the same training images and labels, wherever they lie."""
        labels = b"" if self.train.labels is None else self.train.labels.tobytes()
        return hashlib.sha256(self.train.images.fingerprint().encode() + labels).hexdigest()[:16]


def _flat(labels: Any, count: int, origin: object) -> Array:
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.shape != (count,):
        raise ValueError(f"{origin}: {count} images need {count} labels, not {labels.shape}.")
    return labels


def _class_names(values: Array, origin: object) -> tuple[str, ...]:
    if values.dtype.kind == "f" and (odd := values[~np.isfinite(values) | (values % 1 != 0)]).size:
        raise ValueError(f"{origin}: the label {odd[0]} is neither a whole number nor a name.")
    names = [(each.decode() if isinstance(each, bytes) else str(each)) for each in values.tolist()]
    numbers = [_WHOLE_NUMBER.fullmatch(name) for name in names]
    return tuple(str(int(each[1])) for each in numbers if each) if all(numbers) else tuple(names)


def _numbering(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each name in `classes`, or -1. Case counts only where it tells two apart."""
    exact = {name: number for number, name in enumerate(classes)}
    folded: dict[str, int] = {}
    for name, number in exact.items():
        folded[name.casefold()] = -1 if name.casefold() in folded else number
    present = set(names)
    loose = {key: n for key, n in folded.items() if n >= 0 and classes[n] not in present}
    return [exact.get(name, loose.get(name.casefold(), -1)) for name in names]

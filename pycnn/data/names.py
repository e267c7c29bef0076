"""What the names of files, folders and columns say."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

_DIGITS = re.compile(r"([0-9]{1,18})")
_PART_WORDS = {
    "train": "train|training|trn|learn|learning",
    "val": "val|valid|validate|validation|dev|eval|evaluation|publictest",
    "test": "test|testing|tst|holdout|heldout|privatetest",
    "unlabelled": "unlabell?ed|pred|predict|predictions?|inference",
}
_PART_ENDINGS = "(s|sets?|data|dataset|images?|imgs?|files|dir|folder)?"


def natural_order(name: object) -> tuple[list[Any], str]:
    """A sort key that puts "2" before "10"."""
    pieces: list[Any] = _DIGITS.split(str(name).casefold())
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, str(name)


def words(name: str) -> list[str]:
    """Both TrainImages2 and train_images have the words "train" and "images"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


@lru_cache(maxsize=1024)
def part_of(name: str) -> str | None:
    """The part of the data that a name stands for, if it stands for just one."""
    text = " ".join(words(re.sub("(?i)t10k", " test ", name)))
    text = re.sub(r"\b(public|private|hold|held) (test|out)\b", r"\1\2", text)
    found = [
        part
        for part, pattern in _PART_WORDS.items()
        if re.search(rf"\b({pattern}){_PART_ENDINGS}\b", text)
    ]
    return found[0] if len(found) == 1 else None


def last_part(names: Iterable[str]) -> str | None:
    """The part that the last name to have one stands for."""
    return next(filter(None, map(part_of, reversed(list(names)))), None)


def without_part(name: str) -> list[str]:
    """The words that seg_train and seg_test share."""
    return [word for word in words(name) if not part_of(word)]


def is_emnist(name: str) -> bool:
    """Whether a file has the name of one of EMNIST's, which hold every image transposed."""
    sets = "balanced|byclass|bymerge|digits|letters|mnist"
    ending = r"-images[-.]idx3-ubyte|\.csv"
    return bool(re.fullmatch(rf"emnist-({sets})-(train|test)({ending})(\.gz)?", name.lower()))


def listed(things: Iterable[object], most: int = 8) -> str:
    names = list(map(str, things))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")

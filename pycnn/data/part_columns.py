"""The columns of a table that say which part of the data each row is in."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from pycnn.data import text
from pycnn.data.names import listed, part_of, without_part, words
from pycnn.data.tree import File
from pycnn.dtypes import Array

Columns = Mapping[int, Sequence[str]]  # the cells of some columns, by their numbers

_SURE_NAME = re.compile(r"(\w+ )*(usage|split|partition)( id| name| type)?")
_POSSIBLE_NAME = re.compile("set|part|subset|phase|mode|data ?sets?")
_FLAG_WORDS = {"is", "in", "for", "set", "image", "img"}  # as in is_training_img
_YES, _NO = {"1", "true", "t", "yes", "y", "x"}, {"0", "false", "f", "no", "n", ""}


def candidates(header: Sequence[str], sample: Sequence[Sequence[str]]) -> list[int]:
    """Judged by their names and two rows, as a table of pixels is parsed only once."""
    labels = text.label_columns(header)

    def could_divide(name: str, *cells: str) -> bool:
        if (worded := any(map(_is_part, cells))) or not name[-1:].isalpha():
            return worded
        # Without a column of labels, `train` may be one of the classes in one-hot columns.
        return _is_named(name) or (_is_flag(name) and bool(labels or without_part(name)))

    columns = enumerate(zip(header, sample[0], sample[-1], strict=False))
    return [i for i, column in columns if i not in labels and could_divide(*column)]


def dividing(header: Sequence[str], columns: Columns) -> list[int]:
    """Those of the candidates that do divide the rows. One such as `mode` may tell of other
    things, and more than three values are folds or groups."""
    values = {i: Counter(cells) for i, cells in columns.items()}

    def has_codes(i: int) -> bool:
        codes = all(text.number(v) is not None or v.lower() in _YES | _NO for v in values[i])
        sure = _SURE_NAME.fullmatch(" ".join(words(header[i])))
        return _is_named(header[i]) and 2 <= len(values[i]) <= 3 and bool(codes or sure)

    def has_parts(i: int) -> bool:
        parts = list(filter(_is_part, values[i]))
        most = 2 * sum(values[i][part] for part in parts) > values[i].total()
        return most and len(set(map(part_of, parts))) > 1

    def has_flags(i: int) -> bool:  # a bare `val` or `test` may hold anything
        flags = all(_spelt(value) in _YES | _NO for value in values[i])
        return _is_flag(header[i]) and bool(flags or without_part(header[i]))

    return (
        [i for i in columns if _is_named(header[i]) and any(map(part_of, values[i]))]
        or list(filter(has_parts, columns))
        or list(filter(has_flags, columns))
        or list(filter(has_codes, columns))
    )


def rows_by_part(file: File, header: Sequence[str], columns: Columns) -> dict[str, Array]:
    """Nothing if none of the columns divides the rows."""
    chosen = dividing(header, columns)
    if not chosen:
        return {}
    said = np.array([_parts(file, header[i], columns[i]) for i in chosen])
    # A row that no flag marks is in the part that has no flag.
    flagged = {part_of(header[i]) for i in chosen}
    rest = next((part for part in ("train", "test", "val") if part not in flagged), "")
    parts = said[(said != "").argmax(axis=0), np.arange(said.shape[1])]
    for row in np.flatnonzero(((said != parts) & (said != "")).any(axis=0) | (parts + rest == "")):
        raise ValueError(
            f"{file}: the columns {listed(header[i] for i in chosen)} do not put image {row + 1} "
            "in one part. Keep one column, of train, val and test."
        )
    parts = np.where(parts == "", rest, parts)
    return {part: np.flatnonzero(parts == part) for part in np.unique(parts).tolist()}


def _parts(file: File, name: str, cells: Sequence[str]) -> list[str]:
    """The part of each row, or "" where a flag is not set."""
    parts = {cell: part_of(cell) for cell in sorted(set(cells))}
    expected = "none of train, val and test"
    if _is_flag(name) and not any(parts.values()):
        meanings = dict.fromkeys(_NO, "") | dict.fromkeys(_YES, part_of(name))
        parts = {cell: meanings.get(_spelt(cell)) for cell in parts}
        expected = "neither 0 nor 1"
    for cell in (cell for cell, part in parts.items() if part is None):
        raise ValueError(
            f"{file}: {cell!r} in the column {name} is {expected}. Write train, val or test "
            "there, or call a column of 0 and 1 is_train or is_test. If the column is about "
            "something else, rename it."
        )
    each_row = [parts[cell] or "" for cell in cells]
    if _is_flag(name) and "valid" in words(name) and 0 < each_row.count("") < len(cells) / 2:
        raise ValueError(
            f"{file}: the column {name} marks most rows, so it may not mean the validation part. "
            "If it does, call it is_val. If not, rename it."
        )
    return each_row


def _spelt(flag: str) -> str:
    return text.label_text(flag).lower()


def _is_part(cell: str) -> bool:
    return cell[-1:].isalpha() and bool(part_of(cell)) and set(without_part(cell)) <= {"set"}


def _is_named(name: str) -> bool:
    spelt = " ".join(words(name))
    return bool(_SURE_NAME.fullmatch(spelt) or _POSSIBLE_NAME.fullmatch(spelt))


def _is_flag(name: str) -> bool:
    return part_of(name) in ("train", "val", "test") and set(without_part(name)) <= _FLAG_WORDS

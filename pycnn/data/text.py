"""CSV files as rows of cells, however a person or a spreadsheet has saved them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pycnn.data.names import listed, words
from pycnn.data.tree import File, naming_damage

MAX_COLUMNS = 2**20
_SEPARATORS = ",;\t|"
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2**21
_LONGEST_LINE = 32 * MAX_COLUMNS
_LABEL_WORDS = (
    "labels?|class(es)?|targets?|y|digit|category|emotion|breed|species|diagnosis|dx|character"
)
_NO_VALUE = re.compile(r"NaN|nan|[Nn]/[Aa]|NULL|#N/A|#[A-Z/0]+[!?]")
_TOTALS = {"total", "totals", "sum", "grand total"}


class Row(NamedTuple):
    line: int
    cells: list[str]


@contextmanager
def open_text(file: File) -> Iterator[io.TextIOWrapper]:
    with naming_damage(file, csv.Error), file.unpacked() as stream:
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text; save it as CSV UTF-8. {error}") from error


def first_lines(file: File) -> list[str]:
    lines: list[str] = []
    with open_text(file) as text:
        while len(lines) < _SAMPLE_LINES and (line := text.readline(_LONGEST_LINE)):
            if len(line) == _LONGEST_LINE or max(map(line.count, f"{_SEPARATORS} ")) >= MAX_COLUMNS:
                raise ValueError(
                    f"{file}, line {len(lines) + 1}: a row may have at most {MAX_COLUMNS:,} values."
                )
            lines.append(line)
            if sum(map(len, lines)) > _SAMPLE_CHARACTERS + 2 * len(line):
                break
    return lines


def separator_of(lines: Sequence[str]) -> str:
    """The one that the widest rows have most of outside quotes, or else a space."""
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines if not line.startswith("sep=")]
    counts = {each: sum(line.count(each) for line in bare) for each in _SEPARATORS}
    # A separator other than the comma leaves commas free to be decimal marks.
    separator = max(counts, key=lambda each: counts[each] * (1 if each == "," else 2))
    return separator if 2 * counts[separator] >= sum(bool(line.strip()) for line in bare) else " "


def rows_of(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Each row that is not blank, with the line on which it starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    line = 1
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield Row(line, cells)
        line = reader.line_num + 1


def number(cell: str, decimal: str = ",") -> float | None:
    try:
        return float(cell.replace(decimal, ".").encode())  # as bytes, so only ASCII digits count
    except ValueError:
        return None


def label_text(cell: str) -> str:
    """A spreadsheet or NumPy may have written 7 as 7.0 or 7E+00."""
    value = number(cell) if re.search(r"\d([.,]|[eE][+-])\d", cell) else None
    whole = value is not None and value.is_integer()
    return f"{value:.0f}" if whole else unicodedata.normalize("NFC", cell.strip())


def names_labels(column: str) -> bool:
    pattern = rf"(true |image )?({_LABEL_WORDS})( ?(name|id|idx|index|label|code))?"
    return bool(re.fullmatch(pattern, " ".join(words(column)))) and not column[-1].isdigit()


def label_columns(header: Sequence[str]) -> list[int]:
    """Those with a label's name, of which "label" itself comes before any other."""
    # The first test only saves time, on a header of thousands of numbered pixels.
    named = [i for i, name in enumerate(header) if not name[-1:].isdigit() and names_labels(name)]
    return [i for i in named if header[i].lower() == "label"] or named


def unnamed_label(file: File, candidates: Iterable[str]) -> ValueError:
    return ValueError(
        f"{file}: the label could be any of {listed(candidates)}. In the header, call one column "
        "'label'."
    )


def require_classes(file: File, labels: Sequence[str]) -> None:
    """Refuses the slips in a column of labels that would otherwise become classes."""
    counts = Counter(filter(None, labels))
    if labels and labels[-1].lower() in _TOTALS and counts[labels[-1]] == 1:
        raise ValueError(f"{file}: the last row, {labels[-1]!r}, is not an image. Delete it.")
    usual: dict[str, str] = {}
    for label, count in counts.most_common():
        twin = usual.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if len(twin) > 1 and 4 * count < counts[twin]:
            raise ValueError(
                f"{file}: image {labels.index(label) + 1} has the label {label!a}, where "
                f"{counts[twin]} others have {twin!a}. Spell them alike."
            )
    pieces = {label: re.split(r"[\s,;|]+", label) for label in counts}
    lists = [label for label, own in pieces.items() if own[1:] and all(map(counts.get, own))]
    if 4 * len(lists) <= len(counts):  # "baseball bat" may be one class among many
        lists = [label for label in lists if re.search("[,;|]", label)]
    if lists:
        raise ValueError(
            f"{file}: image {labels.index(lists[0]) + 1} has the label {lists[0]!r}, which lists "
            "several classes. Each image needs one class; multi-label data is not supported."
        )
    others = [label for label in counts if not re.fullmatch("[+-]?[0-9]+", label)]
    for label in others:
        stray = len(others) == counts[label] == 1 and counts.total() >= 5 * len(counts)
        if stray or _NO_VALUE.fullmatch(label):
            raise ValueError(
                f"{file}: image {labels.index(label) + 1} has the label {label!r}, which "
                f"{'is the only one that is not a number' if stray else 'marks a missing value'}."
            )

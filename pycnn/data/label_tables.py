"""CSV files that give a label to each of the image files beside them."""

import csv
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress, takewhile

import numpy as np

from pycnn.data import part_columns, text
from pycnn.data.dataset import Skipped, from_one_hot
from pycnn.data.folders import Examples, is_storage
from pycnn.data.names import last_part, part_of, without_part, words
from pycnn.data.table import holds_pixels
from pycnn.data.tree import IMAGE_SUFFIX, File, Folder, naming_damage

_SUFFIX = re.compile(rf"{IMAGE_SUFFIX}$", re.IGNORECASE)
_NAMES_FILES = re.compile(r"\b(ids?|file|img|image|name|path|fname|photo|picture)|(name|path)\b")
_OUTPUT = re.compile("submission|predictions?")
PREDICTED = ["ImageId", "Label"]  # how the header of `predict`'s file begins


class Finder:
    """Finds the images that a cell may mean: by name, with or without folders and suffix."""

    def __init__(self, root: Folder) -> None:
        self.root = root

    def find(self, cell: str) -> list[File]:
        *folders, name = _folded(cell).replace("\\", "/").split("/")
        found = self._by_name.get(name) or self._by_name.get(_unpadded(name), [])
        for depth in range(len(folders), 0, -1) if len(found) > 1 else ():
            if closer := self._by_path.get("/".join([*folders[-depth:], _SUFFIX.sub("", name)])):
                return [each for each in closer if _folded(each.name) == name] or closer
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[File]]:
        index: dict[str, list[File]] = defaultdict(list)
        unpadded: dict[str, list[File]] = defaultdict(list)
        for image in self.root.images:
            stem = (name := _folded(image.name)).rpartition(".")[0]
            index[name].append(image)
            index[stem].append(image)
            if stem.isdigit():
                unpadded[_unpadded(stem)].append(image)
        return unpadded | index

    @cached_property
    def _by_path(self) -> dict[str, list[File]]:
        index = defaultdict(list)
        for image in self.root.images:
            steps = _folded(image.path).rpartition(".")[0][len(self.root.path) + 1 :].split("/")
            for start in range(len(steps) - 1):
                index["/".join(steps[start:])].append(image)
        return index


@dataclass
class Table:
    file: File
    finder: Finder
    header: list[str]
    rows: list[text.Row]
    names: int  # the column of file names

    def column(self, number: int) -> list[str]:
        return [cells[number] if number < len(cells) else "" for _, cells in self.rows]

    @cached_property
    def titles(self) -> list[str]:
        [(width, _)] = Counter(len(row.cells) for row in self.rows).most_common(1)
        return self.header or [f"column {i + 1}" for i in range(width)]

    @cached_property
    def dividing(self) -> dict[int, list[str]]:
        """The columns that give each row's part."""
        whole = [cells for _, cells in self.rows if len(cells) >= len(self.titles)]
        candidates = part_columns.candidates(self.titles, whole or [self.titles])
        columns = {i: self.column(i) for i in candidates if i != self.names}
        return {i: columns[i] for i in part_columns.dividing(self.titles, columns)}

    @cached_property
    def parts(self) -> list[str | None]:
        parts = np.full(len(self.rows), last_part(self.finder.root.steps_to(self.file)), object)
        for part, rows in part_columns.rows_by_part(self.file, self.titles, self.dividing).items():
            parts[rows] = part
        return list(parts)

    @property
    def is_predicted(self) -> bool:
        """Whether `predict` could have written it, which gives each file's path as it was typed.
        A table of true labels with that header mostly has bare names, or is called train.csv."""
        if self.header[:2] != PREDICTED or re.match(r"(?i)train(ing)?(.labels)?\.", self.file.name):
            return False
        names, image = self.column(self.names), next(filter(None, self.images))
        part = last_part(self.finder.root.steps_to(image)[:-1])
        typed = "/" in names[0] or image.place == self.file.place or part in ("test", "unlabelled")
        return "Label2" in self.header or (typed and all(map(_SUFFIX.search, names)))

    @cached_property
    def images(self) -> list[File | None]:
        return _images(self)

    @cached_property
    def labels(self) -> list[str]:
        """Nothing if the table has none."""
        return _labels(self)


@dataclass
class Listing:
    """What some tables say: the label of each image in each part, and the files that are gone."""

    parts: dict[str, Examples] = field(default_factory=lambda: defaultdict(dict))
    missing: list[Skipped] = field(default_factory=list)
    tables: list[File] = field(default_factory=list)
    divides: bool = False  # whether a table, and not only a folder, says what part an image is in


def is_output(file: File) -> bool:
    """A sample submission, or a file of predictions, has labels that are not the truth."""
    return bool(_OUTPUT.search(file.name.lower()))


def not_the_truth(file: File) -> str:
    return (
        f"{file} looks like a file of `pycnn predict`, so its labels are not used. If they are "
        "the true ones, rename its column Label to class."
    )


def open_table(file: File, finder: Finder) -> Table | None:
    """None if no column names the images."""
    lines = text.first_lines(file)
    separator = text.separator_of(lines)
    with naming_damage(file, csv.Error):
        sample = list(text.rows_of(lines, separator))
    best, most = None, 0.0
    for column in range(min(64, max((len(row.cells) for row in sample), default=0))):
        cells = [row.cells[column] if column < len(row.cells) else "" for row in sample]
        hits = [i for i, cell in enumerate(cells) if cell and finder.find(cell)]
        if not hits:
            continue
        header = _header(sample[: hits[0]], len(sample[hits[0]].cells), column)
        title = sample[header].cells[column] if header is not None else ""
        named = _names_files(title)
        # A column of plain numbers could count anything, so it must be called what it is.
        plain = all(text.label_text(cells[i]).isdigit() for i in hits)
        score = len({cells[i] for i in hits}) + (not plain) / 2 + named / 4
        if score > most and (not plain or (named and not holds_pixels(file))):
            best, most = (column, header, hits[0]), score
    if best is None:
        return None
    column, header, first = best
    if header is None:  # the rows of missing files may come first
        listing = (row for row in sample[:first] if _SUFFIX.search("".join(row.cells[column:][:1])))
        start = next(listing, sample[first]).line
    else:
        start = sample[header].line + 1
    with text.open_text(file) as stream:
        rows = [row for row in text.rows_of(stream, separator) if row.line >= start]
    return Table(file, finder, [] if header is None else sample[header].cells, rows, column)


def read_tables(tables: Sequence[Table]) -> Listing:
    listing = Listing()
    said: dict[File, tuple[str, str]] = {}
    named_parts = any(part_of(table.file.name) for table in tables)
    for table in tables:
        if not table.labels:
            continue
        text.require_classes(table.file, table.labels)
        listing.tables.append(table.file)
        listing.divides |= any(table.parts)
        rows = zip(table.rows, table.column(table.names), table.images, table.parts, strict=True)
        for ((line, _), name, image, part), label in zip(rows, table.labels, strict=True):
            if not label:
                continue
            where = f"{table.file}, line {line}"
            if image is None:
                listing.missing += [Skipped(name, f"{where} names it, but there is no such image")]
                continue
            earlier, place = said.setdefault(image, (label, where))
            if earlier != label:
                raise ValueError(
                    f"{image} has the label {earlier!r} in {place} and {label!r} in {where}. Each "
                    "image needs one class; multi-label data is not supported."
                )
            # Beside train.csv and test.csv, a table of everything does not say where images go.
            part = part or last_part(table.finder.root.steps_to(image)[:-1])
            listing.parts[part or ("" if named_parts else "train")][image] = label
    undivided = listing.parts.pop("", {})
    if "train" not in listing.parts and undivided:
        held = {image for examples in listing.parts.values() for image in examples}
        listing.parts["train"] = {i: label for i, label in undivided.items() if i not in held}
    return listing


def named_images(table: Table) -> list[File]:
    """The image of each row, for a table that lists what is to be classified."""
    for (line, _), image in zip(table.rows, table.images, strict=True):
        if image is None:
            raise ValueError(f"{table.file}, line {line}: there is no such image.")
    return list(filter(None, table.images))


def agrees_with_folders(examples: Examples) -> bool:
    """Whether the images of each label have a folder to themselves."""
    return _match([_folder_name(image) for image in examples], list(examples.values()))


def folders_could_be_classes(examples: Examples) -> list[str]:
    """The names of the images' folders, unless they only keep or number them."""
    names = sorted({_folder_name(image) for image in examples})
    stems = {" ".join(words(name)) for name in names}
    series = len(stems) == 1 and len(stem := stems.pop()) > 1 and not text.names_labels(stem)
    plain = [name for name in names if not (is_storage(name) or part_of(name))]
    return plain if len(plain) > 1 and not series else []


def _header(before: Sequence[text.Row], width: int, column: int) -> int | None:
    """Of the full rows above the first image, the one with a name for its column, or the first."""
    titles = {
        i: cells[column]
        for i, (_, cells) in enumerate(before)
        if len(cells) >= width and 2 * sum(map(bool, cells)) > width and cells[column]
    }
    rows = list(takewhile(lambda i: not _SUFFIX.search(titles[i]), titles))[:2]
    return max(rows, key=lambda i: _names_files(titles[i]), default=None)


def _images(table: Table) -> list[File | None]:
    finder, beside, images = table.finder, table.file.place + "/", []

    def distance(image: File, part: str) -> tuple[bool, bool, bool]:
        """Of images with one name, that by the table comes first, then that in the row's part."""
        steps = finder.root.steps_to(image)[:-1]
        plain = any(part_of(step) and not without_part(step) for step in steps)
        return not image.path.startswith(beside), last_part(steps) != part, not plain

    for row, cell in enumerate(table.column(table.names)):
        found, line = finder.find(cell) if cell else [], table.rows[row].line
        if len(found) > 1:
            distances = [distance(each, table.parts[row] or "train") for each in found]
            found = list(compress(found, map(min(distances).__eq__, distances)))
        if len(found) > 1:
            raise ValueError(
                f"{table.file}, line {line}: {cell!r} could be {found[0]} or {found[1]}. Put the "
                "folder's name before it."
            )
        images.append(found[0] if found else None)
    return images


def _labels(table: Table) -> list[str]:
    titles, width = table.titles, len(table.titles)
    for line, cells in table.rows:
        if any(cells[width:]):
            raise ValueError(f"{table.file}, line {line}: {len(cells)} values, not {width}.")
    columns = {
        i: list(map(cache(text.label_text), table.column(i)))
        for i in range(width)
        if i not in (table.names, *table.dividing) and titles[i]
    }
    columns = {i: cells for i, cells in columns.items() if any(cells)}
    numbered = all(map(str.isdigit, table.column(table.names))) and not any(table.parts)
    if numbered and all(len(set(cells)) == len(cells) for cells in columns.values()):
        return []  # a list of the classes and their numbers
    named = [i for i in text.label_columns(table.header) if i in columns]
    if not table.header:  # a name among numbers, such as those of a box
        worded = [i for i, cells in columns.items() if text.number(cells[0]) is None]
        named = worded if len(worded) == 1 < len(columns) else []
    flags = [i for i, cells in columns.items() if set(cells) <= {"0", "1"}]
    if not named and len(flags) == len(columns) > 1:
        rows = np.array([columns[i] for i in flags], int).T
        return [titles[flags[i]] for i in from_one_hot(rows, table.file)]
    repeating = [i for i, cells in columns.items() if 2 <= len(set(cells)) <= len(cells) / 2]
    if not named and len(columns) > 1:
        # A column that follows the folders shows that they are the classes.
        folders = [_folder_name(image) if image else None for image in table.images]
        if not repeating or any(_match(folders, columns[i]) for i in repeating):
            return []
    candidates = named or repeating
    if len(named) > 1 and all(_match(columns[named[0]], columns[i]) for i in named):
        candidates = [min(named, key=lambda i: all(map(str.isdigit, columns[i])))]  # names first
    if len(candidates) > 1 or (candidates and not named and len(columns) > 1):
        raise text.unnamed_label(table.file, (titles[i] for i in named or columns))
    labels = columns[candidates[0]] if candidates else []
    placeholder = "sample" in table.file.name.lower() and len(set(labels)) == 1
    return [] if placeholder else labels


def _match(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _folder_name(image: File) -> str:
    return image.path.rsplit("/", 2)[-2]


def _unpadded(number: str) -> str:
    """A spreadsheet turns 007 into 7, or into 7.0."""
    return text.label_text(number).lstrip("0") or number[:1]


def _names_files(title: str) -> bool:
    return bool(_NAMES_FILES.search(" ".join(words(title)))) and not text.names_labels(title)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()

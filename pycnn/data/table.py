"""CSV files in Kaggle's layout: an image a row, with or without a header and a label column."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, pairwise
from math import isfinite, prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from pycnn.data.binary import naming_damage, open_unpacked, spool
from pycnn.data.dataset import Split
from pycnn.data.images import BLOCK_BYTES, ArrayImages, is_image_length
from pycnn.dtypes import Array, DType, float32, uint8
from pycnn.problems import Shape

_SEPARATORS = ",;\t|"
_LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category"}
_ID_NAMES = {"", "id", "index", "imageid", "image_id", "unnamed: 0", "filename", "file"}
_TOTALS = {"total", "totals", "sum", "grand total"}
_LONGEST_LABEL = 256
_SAMPLE_LINES = 200


@dataclass(frozen=True)
class _Layout:
    separator: str
    decimal: str
    skipped: int  # the lines before the first image: titles, blank lines and the header
    width: int
    pixels: list[int]
    label: int | None


def read_csv(path: Path, row_shape: Shape | None) -> Split:
    with naming_damage(path, csv.Error):
        try:
            layout = _find_layout(path, row_shape)
            pixels, labels = _parse(path, layout)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8. {error}") from error
    if labels and labels[-1].lower() in _TOTALS and labels.count(labels[-1]) == 1:
        raise ValueError(f"{path}: the last row, {labels[-1]!r}, is not an image. Delete it.")
    return Split.of(ArrayImages(pixels, path, row_shape), labels or None, path)


def _open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_unpacked(path), "utf-8-sig")


def _rows(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    reader, line = csv.reader(lines, delimiter=separator), 1
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield line, cells
        line = reader.line_num + 1


def _number(cell: str, decimal: str = ",") -> float | None:
    try:
        return float(cell.replace(decimal, ".").encode())  # as bytes, so only ASCII digits count
    except ValueError:
        return None


def _find_layout(path: Path, row_shape: Shape | None) -> _Layout:
    with _open_text(path) as file:
        lines = list(islice(file, _SAMPLE_LINES))
    # A separator other than the comma leaves commas free to be decimal marks.
    counts = {each: max((line.count(each) for line in lines), default=0) for each in _SEPARATORS}
    separator = max(counts, key=lambda each: counts[each] * (1 if each == "," else 2))
    separator = separator if counts[separator] >= 3 else " "
    rows = list(_rows(iter(lines), separator))
    filled = [sum(map(bool, row)) for _, row in rows]
    first = next((i for i, cells in enumerate(filled) if _starts_table(rows[i][1], filled)), None)
    if first is None or max(filled) < 4:
        raise ValueError(f"{path} has no rows of pixel values.")
    header = rows[first][1] if _is_header(rows[first][1]) else None
    body = rows[first + (header is not None) :]
    if not body:
        raise ValueError(f"{path} has a header but no images.")
    widths = Counter(len(row) for _, row in (*body, rows[first]))
    sample = [row for _, row in body if len(row) == widths.most_common(1)[0][0]]
    if header is not None and any(header[len(sample[0]) :] + sample[0][len(header) :]):
        raise ValueError(
            f"{path}, line {body[0][0]}: {len(sample[0])} values under {len(header)} column names."
        )
    columns = [i for i, cells in enumerate(zip(*sample, strict=True)) if any(cells)]
    names = [name.lower() for name in header] if header else None
    label, pixels = _divide_columns(path, names, columns, sample, row_shape)
    commas = any("," in row[i] for row in sample for i in pixels)
    decimal = "," if commas and separator != "," else "."
    return _Layout(separator, decimal, body[0][0] - 1, len(sample[0]), pixels, label)


def _starts_table(row: list[str], filled: list[int]) -> bool:
    """A title is much shorter than an image. A short row of numbers is damage, not a title."""
    cells = [cell for cell in row if cell]
    numbers = len(cells) > 1 and all(_number(cell) is not None for cell in cells)
    return numbers or 2 * len(cells) > max(filled)


def _is_header(row: list[str]) -> bool:
    inner = [_number(cell) for cell in row[1:-2] if cell]
    numbers = [number for number in inner if number is not None]
    counts_up = len(numbers) > 2 and all(b == a + 1 for a, b in pairwise(numbers))
    return 2 * len(numbers) < len(inner) or counts_up


def _divide_columns(
    path: Path,
    names: list[str] | None,
    columns: list[int],
    sample: list[list[str]],
    row_shape: Shape | None,
) -> tuple[int | None, list[int]]:
    """The label's column, if there is one, and those of the pixels."""

    def is_image(length: int) -> bool:
        return is_image_length(length) if row_shape is None else length == prod(row_shape)

    label = None
    if names:
        # An empty column under a name is kept, so that its missing values are reported.
        named = [i for i, name in enumerate(names) if name not in _ID_NAMES]
        labelled = [i for i in named if names[i] in _LABEL_NAMES]
        if len(labelled) > 1:
            raise ValueError(f"{path}: columns {[i + 1 for i in labelled]} all look like labels.")
        label = labelled[0] if labelled and labelled[0] in columns else None
        columns = [i for i in named if i not in labelled]
        series = _numbered_columns(names)
        others = sorted(set(columns) - set(series))
        if is_image(len(series)) and len(others) < len(series) and (labelled or len(others) < 2):
            return (others[0] if others and not labelled else label), series
    if label is None and not is_image(len(columns)) and is_image(len(columns) - 1):
        label = _label_end(path, names, columns, sample)
    return label, [column for column in columns if column != label]


def _numbered_columns(names: list[str]) -> list[int]:
    """The longest series such as pixel0, pixel1, ..., in the order of its numbers."""
    series = defaultdict(list)
    for column, name in enumerate(names):
        if match := re.fullmatch(r"(\D+)(\d{1,9})", name):
            series[match[1]].append((int(match[2]), column))
    longest: list[tuple[int, int]] = max([[], *series.values()], key=len)
    return [column for _, column in sorted(longest)]


def _label_end(
    path: Path, names: list[str] | None, columns: list[int], sample: list[list[str]]
) -> int:
    """Which of the outer columns is the label: the one that is unlike the column beside it."""
    ends = {columns[0]: columns[1], columns[-1]: columns[-2]}
    stems = [re.sub(r"\d+", "", name) for name in names or ()]
    odd_names = [end for end, beside in ends.items() if stems and stems[end] != stems[beside]]
    words = [end for end in ends if all(_number(row[end]) is None for row in sample)]
    for found in (odd_names, words):
        if len(found) == 1:
            return found[0]
    values = {
        i: np.array([_number(row[i]) or 0 for row in sample]) for i in (*ends, *ends.values())
    }
    likeness = {end: _likeness(values[end], values[beside]) for end, beside in ends.items()}
    label, pixel = sorted(ends, key=likeness.__getitem__)
    if likeness[label] + 0.4 < likeness[pixel] or likeness[label] < likeness[pixel] == 1:
        return label
    label, pixel = sorted(ends, key=lambda end: values[end].max())
    if 0 < 4 * values[label].max() < np.median(values[pixel]):
        return label
    raise ValueError(
        f"{path}: the label could be the first or the last of the {len(columns)} columns. "
        "Add a header row that calls its column 'label'."
    )


def _likeness(column: Array, beside: Array) -> float:
    """From 0 for unrelated columns to 1. Labels are whole, so a fraction marks a pixel."""
    if not np.isfinite([column, beside]).all() or (column % 1).any():
        return 1.0
    varied = len(column) >= 16 and column.std() > 0 and beside.std() > 0
    return max((column == beside).mean(), np.corrcoef(column, beside)[0, 1] if varied else 0)


def _parse(path: Path, layout: _Layout) -> tuple[Array, list[str]]:
    """The pixels and the labels. Most files hold bytes, which parse three times as fast."""
    for dtype in (uint8, float32):
        labels: list[str] = []
        try:
            values = spool(_pixel_blocks(path, layout, dtype, labels))
            return values.view(dtype).reshape(-1, len(layout.pixels)), labels
        except ValueError as error:
            reason = f": {error}"
    raise ValueError(f"{path}{_first_fault(path, layout) or reason}")


def _pixel_blocks(path: Path, layout: _Layout, dtype: DType, labels: list[str]) -> Iterator[Array]:
    """Parses the file a block at a time, adding to `labels` as it goes."""
    types = ["U1"] * layout.width
    for column in layout.pixels:
        types[column] = dtype.str
    if layout.label is not None:
        types[layout.label] = f"U{_LONGEST_LABEL}"
    row = np.dtype([(str(column), kind) for column, kind in enumerate(types)])
    options: dict[str, Any] = {"comments": None, "quotechar": '"', "ndmin": 1}
    options |= {"delimiter": layout.separator, "max_rows": BLOCK_BYTES // row.itemsize + 1}
    with _open_text(path) as file:
        lines = _filled_lines(file, layout)
        for first in lines:
            table = np.loadtxt(chain([first], lines), row, **options)
            pixels = structured_to_unstructured(table[list(map(str, layout.pixels))])
            cells = [] if layout.label is None else table[str(layout.label)].tolist()
            if not np.isfinite(pixels).all() or not all(map(str.strip, cells)):
                raise ValueError("a value is missing or too large")
            labels += map(cache(_label), cells)
            yield np.ascontiguousarray(pixels)


def _filled_lines(file: Iterator[str], layout: _Layout) -> Iterator[str]:
    blank = f'{layout.separator} \t"\n'
    lines = (line for line in islice(file, layout.skipped, None) if line.strip(blank))
    return lines if layout.decimal == "." else (line.replace(",", ".") for line in lines)


def _label(cell: str) -> str:
    """A label as text. A spreadsheet or NumPy may have written 7 as 7.0 or 7.0e+00."""
    number = _number(cell, ".") if re.search(r"\d\.\d", cell) else None
    return str(int(number)) if number is not None and number.is_integer() else cell.strip()


def _first_fault(path: Path, layout: _Layout) -> str | None:
    """Where and why parsing failed. NumPy counts rows and not lines, so this reads again."""
    with _open_text(path) as file:
        for line, row in _rows(file, layout.separator):
            if line <= layout.skipped:
                continue
            if len(row) != layout.width:
                return f", line {line}: {len(row)} values, where other rows have {layout.width}."
            if layout.label is not None and not row[layout.label]:
                return f", line {line}: the label is missing."
            for column in layout.pixels:
                number = _number(row[column], layout.decimal)
                if number is None or not isfinite(number):
                    return f", line {line}, column {column + 1}: {row[column]!r} is not a number."
    return None

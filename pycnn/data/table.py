"""CSV files of pixels: an image a row, in a column for each pixel or all in one cell."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby, islice, pairwise
from math import isfinite, prod
from typing import Any

import numpy as np

from pycnn.backends.cpu.cores import usable_cores
from pycnn.data import part_columns, text
from pycnn.data.dataset import Split
from pycnn.data.images import BLOCK_BYTES, ArrayImages, is_image_length
from pycnn.data.names import is_emnist
from pycnn.data.reading import Reading
from pycnn.data.text import Row, number
from pycnn.data.tree import File, naming_damage, spool
from pycnn.dtypes import Array, DType, float32, uint8
from pycnn.problems import Shape

_ID_NAMES = {"", "id", "index", "imageid", "image_id", "unnamed: 0", "filename", "file"}
_MANY_NUMBERS = re.compile(r'(?:(?<![\w.])[-+]?\d[\d.e+-]*+"?[,;| \t]++"?){15}')
_ROWS_AT_ONCE = 32
_PIXEL_CELL = re.compile(r"\[?\s*(?:[-+]?\d[\d.e+-]*+[,\s]++){3}[-+]?\d")
_MAX_NUMBERED_CLASSES = 100  # in a column with no name; pixels take up to 256 values


@dataclass(frozen=True)
class _Layout:
    separator: str
    decimal: str
    skipped: int  # the lines before the first image: titles, blank lines and the header
    width: int
    pixels: list[int]
    label: int | None
    parts: Sequence[int] = ()  # the columns that may divide the rows
    names: Sequence[str] = ()

    @property
    def has_pixel_cell(self) -> bool:
        return len(self.pixels) == 1


def holds_pixels(file: File) -> bool:
    """Whether the first rows have many numbers in a row, as no table of names or results has."""
    with file.unpacked() as stream, naming_damage(file):
        return bool(_MANY_NUMBERS.search(stream.read(2**20).decode("latin-1")))


def read_csv(file: File, reading: Reading) -> dict[str, Split]:
    """Each part that a column names, or else all of the rows as `train`."""
    row_shape = reading.row_shape
    layout = _find_layout(file, row_shape)
    pixels, cells = _parse(file, layout)
    type_ = "integer" if pixels.dtype == uint8 or not (pixels % 1).any() else "float"
    labels = [] if layout.label is None else list(map(cache(text.label_text), cells[layout.label]))
    text.require_classes(file, labels)
    columns = {i: cells[i] for i in layout.parts if reading.divides}
    parts = part_columns.rows_by_part(file, layout.names, columns)
    images = ArrayImages(pixels, file, row_shape, type_=type_, transposed=is_emnist(file.name))
    whole = Split.of(images, labels or None, file)
    return {part: whole.take(rows) for part, rows in parts.items()} if parts else {"train": whole}


def _find_layout(file: File, row_shape: Shape | None) -> _Layout:
    lines = text.first_lines(file)
    separator = text.separator_of(lines)
    with naming_damage(file, csv.Error):
        rows = list(text.rows_of(lines, separator))
    if layout := _layout_with_cell(file, rows, separator):
        return layout
    filled = [sum(map(bool, row.cells)) for row in rows]
    first = next((i for i, row in enumerate(rows) if _starts_table(row.cells, max(filled))), None)
    if first is None or max(filled) < 4:
        raise ValueError(
            f"{file} has no rows of pixel values, and names no image file that lies beside it."
        )
    header = rows[first].cells if _is_header(rows[first].cells) else []
    body = rows[first + bool(header) :]
    if not body:
        raise ValueError(f"{file} has a header but no images.")
    [(width, _)] = Counter(len(row.cells) for row in (*body, rows[first])).most_common(1)
    sample = [row.cells for row in body if len(row.cells) == width]
    if header and any(header[width:] + sample[0][len(header) :]):
        raise ValueError(
            f"{file}, line {body[0].line}: {width} values under {len(header)} column names."
        )
    names, skipped = [name.lower() for name in header], body[0].line - 1
    columns = [i for i, cells in enumerate(zip(*sample, strict=True)) if any(cells)]
    parts = part_columns.candidates(header, sample)

    def is_image(length: int) -> bool:
        return is_image_length(length) if row_shape is None else length == prod(row_shape)

    label = None
    if names:
        # An empty column under a name is kept, so that its missing values are reported.
        named = [i for i, name in enumerate(names) if name not in _ID_NAMES and i not in parts]
        labelled = _label_column(file, header)
        label = labelled if labelled in columns else None
        columns = [i for i in named if i != labelled]
        series = _numbered_columns(names)
        others = sorted(set(columns) - set(series))
        if is_image(len(series)) and len(others) < len(series):
            if labelled is None and len(others) > 1:
                raise text.unnamed_label(file, [header[i] for i in others])
            columns, label = series, others[0] if others and labelled is None else label
    if label is None and not is_image(len(columns)) and is_image(len(columns) - 1):
        ends = _Layout(separator, ",", skipped, width, [columns[0], columns[-1]], None)
        label = _label_end(file, names, columns, ends)
    pixels = [column for column in columns if column != label]
    commas = separator != "," and any("," in row[i] for row in sample for i in pixels)
    return _Layout(separator, "," if commas else ".", skipped, width, pixels, label, parts, header)


def _layout_with_cell(file: File, rows: Sequence[Row], separator: str) -> _Layout | None:
    """As FER2013 has it: a few columns, of which one holds all of the pixels."""
    narrow = (i for i, row in enumerate(rows) if len(row.cells) < 64)
    first = next((i for i in narrow if any(map(_PIXEL_CELL.match, rows[i].cells))), None)
    if first is None:
        return None
    line, cells = rows[first]
    pixels = max(range(len(cells)), key=lambda i: len(cells[i]))
    above = (row for row in rows[:first] if len(row.cells) == len(cells))
    worded = (row for row in above if all(number(cell) is None for cell in row.cells))
    full = (row for row in worded if 2 * sum(map(bool, row.cells)) > len(cells))
    skipped, header = next(full, Row(line - 1, []))
    parts = part_columns.candidates(header, [cells, max(rows[-1].cells, cells, key=len)])
    label = _label_column(file, header)
    others = [i for i, cell in enumerate(cells) if cell and i not in (pixels, *parts)]
    others = [i for i in others if not header or header[i].lower() not in _ID_NAMES]
    if label is None and len(others) > 1:
        raise text.unnamed_label(file, [header[i] if header else f"column {i + 1}" for i in others])
    label = others[0] if label is None and others else label
    return _Layout(separator, ".", skipped, len(cells), [pixels], label, parts, header)


def _starts_table(cells: list[str], widest: int) -> bool:
    """A title is much shorter than an image. A short row of numbers is damage, not a title."""
    cells = [cell for cell in cells if cell]
    numbers = len(cells) > 1 and all(number(cell) is not None for cell in cells)
    return numbers or 2 * len(cells) > widest


def _is_header(cells: list[str]) -> bool:
    inner = [number(cell) for cell in cells[1:-2] if cell]
    numbers = [each for each in inner if each is not None]
    counts_up = len(numbers) > 2 and all(b == a + 1 for a, b in pairwise(numbers))
    return 2 * len(numbers) < len(inner) or counts_up


def _label_column(file: File, header: Sequence[str]) -> int | None:
    found = text.label_columns(header)
    if len(found) > 1:
        raise text.unnamed_label(file, [header[i] for i in found])
    return found[0] if found else None


def _numbered_columns(names: list[str]) -> list[int]:
    """The longest series such as pixel0, pixel1, ..., in the order of its numbers."""
    series = defaultdict(list)
    for column, name in enumerate(names):
        if match := re.fullmatch(r"(\D+)(\d{1,9})", name):
            series[match[1]].append((int(match[2]), column))
    longest: list[tuple[int, int]] = max([[], *series.values()], key=len)
    return [column for _, column in sorted(longest)]


def _label_end(file: File, names: list[str], columns: list[int], ends: _Layout) -> int:
    """The outer column that is named unlike its neighbour, or else that alone can hold labels."""
    first, last = ends.pixels
    stems = [re.sub(r"\d+", "", name) for name in names]
    pairs = (first, columns[1]), (last, columns[-2])
    found = [end for end, beside in pairs if stems and stems[end] != stems[beside]]
    if len(found) != 1:
        values: dict[int, Counter[str]] = {first: Counter(), last: Counter()}
        with text.open_text(file) as stream:
            for line in _filled_lines(stream, ends):
                head = line.split(ends.separator, first + 1)[: first + 1][-1]
                tail = line.rsplit(ends.separator, ends.width - last)[:2][-1]
                values[first][head.strip(' "\n')] += 1
                values[last][tail.strip(' "\n')] += 1
        found = [end for end in values if all(number(cell) is None for cell in values[end])]
        found = found or [end for end in values if _are_class_numbers(values[end])]
    if len(found) != 1:
        raise ValueError(
            f"{file}: the label could be the first or the last of the {len(columns)} columns. "
            "Add a header row that calls its column 'label'."
        )
    return found[0]


def _are_class_numbers(cells: Counter[str]) -> bool:
    """A corner pixel has one value nearly always, or else a great many values."""
    counts = {value: n for cell, n in cells.items() if (value := number(cell)) is not None}
    rows = sum(counts.values())
    if not 2 <= len(counts) <= _MAX_NUMBERED_CLASSES or not all(v.is_integer() for v in counts):
        return False
    consecutive = max(counts) - min(counts) + 1 == len(counts)
    repeated = sorted(counts.values())[len(counts) // 2] >= 5 and max(counts.values()) <= rows * 0.8
    return max(counts.values()) <= 0.9 * rows and (consecutive or repeated)


def _parse(file: File, layout: _Layout) -> tuple[Array, dict[int, list[str]]]:
    """The pixels, and the cells of the label's and the part's columns. Most files hold bytes,
    which parse three times as fast."""
    for dtype in (uint8, float32):
        kept = (i for i in (layout.label, *layout.parts) if i is not None)
        cells: dict[int, list[str]] = {i: [] for i in kept}
        lengths: list[int] = []
        with text.open_text(file) as stream:
            try:
                values = spool(_blocks(stream, layout, dtype, cells, lengths))
                return values.view(dtype).reshape(-1, lengths[0]), cells
            except ValueError as error:
                reason = f": {error}"
    raise ValueError(f"{file}{_first_fault(file, layout) or reason}")


def _blocks(
    stream: Iterator[str],
    layout: _Layout,
    dtype: DType,
    cells: dict[int, list[str]],
    lengths: list[int],
) -> Iterator[Array]:
    """Parses the file a block at a time, adding to `cells` and `lengths` as it goes."""
    # Pixels that stand side by side are one field, which is parsed and copied as a whole.
    pixels = set() if layout.has_pixel_cell else set(layout.pixels)
    fields: list[tuple[str, Any, Shape]] = []
    for are_pixels, run in groupby(range(layout.width), pixels.__contains__):
        columns = list(run)
        one = [(str(columns[0]), dtype, (len(columns),))]
        fields += one if are_pixels else [(str(column), object, ()) for column in columns]
    runs = [name for name, _, shape in fields if shape]
    order = (
        None if layout.pixels == sorted(layout.pixels) else np.argsort(np.argsort(layout.pixels))
    )
    lines = _filled_lines(stream, layout)
    if layout.decimal != ".":
        lines = (line.replace(",", ".") for line in lines)
    row_type = np.dtype(fields)
    for first in lines:
        count = BLOCK_BYTES // 4 // len(first) + 1
        table = _table(chain([first], lines), count, row_type, layout)
        if layout.has_pixel_cell:
            rows = [_spaced(cell) or "empty" for cell in table[str(layout.pixels[0])]]
            block = _parse_cells(rows, dtype)
        else:
            block = np.concatenate([table[name] for name in runs], axis=1)
        for column, found in cells.items():
            found += (stripped := [cell.strip() for cell in table[str(column)]])
            if column == layout.label and not all(stripped):
                raise ValueError("a value is missing")
        lengths.append(block.shape[1])
        if lengths[-1] != lengths[0] or (dtype != uint8 and not np.isfinite(block).all()):
            raise ValueError("a value is missing or too large")
        yield np.ascontiguousarray(block if order is None else block[:, order])


def _table(lines: Iterator[str], count: int, row_type: DType, layout: _Layout) -> Array:
    if layout.has_pixel_cell:  # splitting is several times as fast, where quotes hide nothing
        taken = list(islice(lines, count))
        rows = [line.split(layout.separator) for line in taken]
        if all(len(row) == layout.width for row in rows):
            bare = [
                tuple(cell.strip().removeprefix('"').removesuffix('"') for cell in r) for r in rows
            ]
            if not any('"' in cell for row in bare for cell in row):
                return np.array(bare, row_type)
        lines = chain(taken, lines)
    options: dict[str, Any] = {"comments": None, "quotechar": '"', "delimiter": layout.separator}
    return np.loadtxt(lines, row_type, ndmin=1, max_rows=count, **options)


def _parse_cells(cells: list[str], dtype: DType) -> Array:
    if dtype != uint8:
        return np.loadtxt(cells, dtype, comments=None, ndmin=2)
    groups = [cells[at : at + _ROWS_AT_ONCE] for at in range(0, len(cells), _ROWS_AT_ONCE)]
    with ThreadPoolExecutor(usable_cores()) as pool:  # unlike loadtxt, fromstring frees the GIL
        return np.concatenate(list(pool.map(_parse_bytes, groups)))


def _parse_bytes(cells: list[str]) -> Array:
    """Each row is closed by 256, which is no byte, so a row of another length shows."""
    values = np.fromstring(" 256 ".join([*cells, ""]), np.int64, sep=" ").reshape(len(cells), -1)
    pixels = values[:, :-1]
    if pixels.view(np.uint64).max() > 255:
        raise ValueError("a row is not of bytes")
    return pixels.astype(uint8)


def _spaced(cell: str) -> str:
    return cell.strip("[] \n").replace(",", " ").replace("\n", " ")


def _filled_lines(stream: Iterator[str], layout: _Layout) -> Iterator[str]:
    blank = f'{layout.separator} \t"\n'
    return (line for line in islice(stream, layout.skipped, None) if line.lstrip(blank))


def _first_fault(file: File, layout: _Layout) -> str | None:
    """Where and why parsing failed. NumPy counts rows and not lines, so this reads again."""
    length = None
    with text.open_text(file) as stream:
        for line, row in text.rows_of(stream, layout.separator):
            if line <= layout.skipped:
                continue
            if len(row) != layout.width:
                return f", line {line}: {len(row)} values, where other rows have {layout.width}."
            if layout.label is not None and not row[layout.label]:
                return f", line {line}: the label is missing."
            pixels = [(column, row[column]) for column in layout.pixels]
            if layout.has_pixel_cell:
                pixels = [(layout.pixels[0], each) for each in _spaced(pixels[0][1]).split()]
            if len(pixels) != (length := length or len(pixels)):
                return f", line {line}: {len(pixels)} pixels, where earlier rows have {length}."
            for column, cell in pixels:
                value = number(cell, layout.decimal)
                if value is None or not isfinite(value):
                    return f", line {line}, column {column + 1}: {cell!r} is not a number."
    return None

import gzip

import numpy as np
import pytest
from sample_data import bars, csv_rows, csv_text, names_of, pixels_of

from pycnn.data import load, table

IMAGES, LABELS = bars(20, side=6)
ROWS = csv_rows(IMAGES, LABELS)
CLEAN = csv_text(ROWS)
LABEL_LAST = [[*row[1:], row[0]] for row in ROWS]


def with_cells(change, separator=","):
    return csv_text([ROWS[0], *([change(cell) for cell in row] for row in ROWS[1:])], separator)


SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "bom_without_header": "\ufeff" + csv_text(ROWS[1:]),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no_final_newline": CLEAN.rstrip(),
    "semicolons": csv_text(ROWS, ";"),
    "tabs": csv_text(ROWS, "\t"),
    "spaces": csv_text(ROWS, " "),
    "space_after_comma": csv_text(ROWS, ", "),
    "upper_case": CLEAN.upper(),
    "no_header": csv_text(ROWS[1:]),
    "label_last": csv_text(LABEL_LAST),
    "label_last_without_header": csv_text(LABEL_LAST[1:]),
    "label_under_another_name": csv_text(LABEL_LAST).replace("label", "kind"),
    "numbered_header": csv_text([[str(i) for i in range(37)], *ROWS[1:]]),
    "index_column": csv_text([[str(i or ""), *row] for i, row in enumerate(ROWS)]),
    "columns_reversed": csv_text([row[::-1] for row in ROWS]),
    "column_of_remarks": csv_text([[*row, "remark"] for row in ROWS]),
    "title": "Digits, exported in May\n\n" + CLEAN,
    "padded_title": "Digits" + "," * 36 + "\n" + "," * 36 + "\n" + CLEAN,
    "title_without_header": "Digits\n" + csv_text(ROWS[1:]),
    "blank_rows": CLEAN.replace("\n", "\n\n  \n" + "," * 36 + "\n"),
    "trailing_separator": CLEAN.replace("\n", ",\n"),
    "quoted": with_cells('"{}"'.format),
    "decimal_points": with_cells("{}.0".format),
    "decimal_commas": with_cells("{},0".format, ";"),
    "numpy_savetxt": with_cells(lambda cell: f"{int(cell):.18e}"),
}


def read(tmp_path, text, **options):
    path = tmp_path / "digits.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return load(path, **options).train


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_to_save_a_table_gives_the_same_data(form, tmp_path):
    split = read(tmp_path, SAVED_AS[form])
    assert pixels_of(split).dtype == np.uint8
    np.testing.assert_array_equal(pixels_of(split)[..., 0], IMAGES)
    assert names_of(split) == [str(label) for label in LABELS]


def test_a_packed_table_of_many_blocks_loses_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 512)
    (tmp_path / "DIGITS.CSV.GZ").write_bytes(gzip.compress(CLEAN.encode()))
    split = load(tmp_path / "DIGITS.CSV.GZ").train
    np.testing.assert_array_equal(pixels_of(split)[..., 0], IMAGES)
    np.testing.assert_array_equal(split.labels, LABELS)


@pytest.mark.parametrize("first_row", [0, 1], ids=["header", "no_header"])
def test_a_table_without_labels_loads_but_cannot_be_trained_on(first_row, tmp_path):
    split = read(tmp_path, csv_text(csv_rows(IMAGES)[first_row:]))
    assert split.labels is None
    np.testing.assert_array_equal(pixels_of(split)[..., 0], IMAGES)
    with pytest.raises(ValueError, match=r"digits\.csv has no labels"):
        load(tmp_path / "digits.csv").labelled()


def test_labels_may_be_words(tmp_path):
    words = [("two\nlines", "dog, small", "#é")[label] for label in LABELS]
    rows = csv_rows(IMAGES, [f'"{word}"' for word in words])[1:]
    assert names_of(read(tmp_path, csv_text(rows))) == words


def test_the_label_is_found_beside_pixels_of_pure_noise(tmp_path, rng):
    noise = rng.integers(0, 256, IMAGES.shape)
    rows = [[*row[1:], row[0]] for row in csv_rows(noise, LABELS)[1:]]
    np.testing.assert_array_equal(read(tmp_path, csv_text(rows)).labels, LABELS)


def test_colour_rows_need_their_shape(tmp_path, rng):
    images = rng.integers(0, 256, (20, 6, 6, 3))
    planar = csv_text(csv_rows(images.transpose(0, 3, 1, 2), LABELS))
    with pytest.raises(ValueError, match=r"--row-shape 3x6x6 if .* or 6x6x3"):
        read(tmp_path, planar)
    for text, shape in ((planar, (3, 6, 6)), (csv_text(csv_rows(images, LABELS)), (6, 6, 3))):
        np.testing.assert_array_equal(pixels_of(read(tmp_path, text, row_shape=shape)), images)


def with_row(line, row):
    return csv_text([*ROWS[: line - 1], row, *ROWS[line:]])


DAMAGED = {
    "empty": ("", "no rows"),
    "header_only": (csv_text(ROWS[:1]), "header but no images"),
    "cut_off": (CLEAN[:-30], r"line 21: \d+ values, where other rows have 37"),
    "short_first_row": (csv_text([ROWS[1][:9], *ROWS[2:]]), "line 1: 9 values"),
    "long_row": (with_row(5, [*ROWS[4], "1"]), "line 5: 38 values"),
    "word_for_pixel": (with_row(4, [*ROWS[3][:-1], "x"]), "line 4, column 37: 'x' is not a number"),
    "empty_pixel": (with_row(4, [*ROWS[3][:-1], ""]), "line 4, column 37: '' is not a number"),
    "nan_pixel": (with_row(4, [*ROWS[3][:-1], "nan"]), "line 4, column 37: 'nan'"),
    "no_label": (with_row(7, ["", *ROWS[6][1:]]), "line 7: the label is missing"),
    "stray_label": (with_row(7, ["l", *ROWS[6][1:]]), "image 6 .* 'l', .* only one that is not"),
    "error_label": (csv_text(csv_rows(IMAGES[:2], ["a", "#REF!"])), "marks a missing value"),
    "misspelt_label": (csv_text(csv_rows(IMAGES[:6], ["cat"] * 5 + ["Cat"])), "'Cat', where 5"),
    "units_row": ("y,pixels,Usage\n-,-,-\n1,1 2 3 4,train", "line 2, column 2: '-' is not"),
    "ambiguous_label": (csv_text([["1"] * 37] * 4), "first or the last"),
    "not_an_image": (csv_text([row[:-3] for row in ROWS]), "33 pixel values .* --row-shape"),
    "total_row": (CLEAN + "Total" + ",9" * 36, "the last row, 'Total', is not an image"),
    "utf16": (CLEAN.encode("utf-16"), "not UTF-8"),
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_a_damaged_table_is_refused_with_its_line_and_cause(fault, tmp_path):
    text, message = DAMAGED[fault]
    with pytest.raises(ValueError, match=rf"digits\.csv.*{message}"):
        read(tmp_path, text)


def test_a_kaggle_folder_trains_on_the_labelled_table(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN)
    (tmp_path / "test.csv").write_text(csv_text(csv_rows(IMAGES)))
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    dataset = load(tmp_path)
    assert (len(dataset.train), dataset.test) == (20, None)
    assert "no labels" in dataset.notes[-1]


@pytest.mark.parametrize("value", [256, -1, 1.5])
def test_a_late_value_that_is_not_a_byte_is_kept(value, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 2000)
    split = read(tmp_path, csv_text([*ROWS[:-1], [*ROWS[-1][:-1], str(value)]]))
    expected = IMAGES.astype(np.float32).ravel()
    expected[-1] = value
    np.testing.assert_array_equal(pixels_of(split).ravel(), expected)
    assert len(split.labels) == len(LABELS)


@pytest.mark.parametrize("cell", ["{}", "{}.0"])
def test_whole_numbers_have_one_scale_however_they_are_written(cell, tmp_path):
    split = read(tmp_path, with_cells(lambda each: cell.format(min(int(each), 16))))
    scale = split.images.scale(split.rows)
    assert (scale.white, scale.type, scale.seen) == (255, "integer", (0, 16))


def test_labels_are_text(tmp_path):
    labels = [("001", "01", "1")[label] for label in LABELS]
    assert names_of(read(tmp_path, csv_text(csv_rows(IMAGES, labels)))) == labels


def test_a_table_that_is_sorted_by_its_label_needs_no_header(tmp_path, rng):
    labels, images = np.repeat([3, 8], 210), rng.integers(0, 256, (420, 4, 4))
    rows = [[*row[1:], row[0]] for row in csv_rows(images, labels)[1:]]
    assert read(tmp_path, csv_text(rows)).counts() == {"3": 210, "8": 210}


def test_a_very_long_line_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 1: a row may have at most 1,048,576 values"):
        read(tmp_path, "1," * 2**20 + "1")


USAGE = ["Training"] * 14 + ["PublicTest"] * 4 + ["PrivateTest"] * 2
CELLS = [" ".join(row[1:]) for row in ROWS[1:]]


def cell_table(header, row, cells=CELLS):
    rows = map(row.format, LABELS, cells, USAGE)
    return "\n".join([header, *rows])


@pytest.mark.parametrize(
    "text",
    [
        cell_table("emotion,pixels,Usage", "{},{},{}"),
        cell_table("mood, Usage, pixels", '{0},{2},"{1}"'),
        cell_table("label,image,split", '{},"[{}]",{}', [c.replace(" ", ", ") for c in CELLS]),
        csv_text([[*row, usage] for row, usage in zip(ROWS, ["set", *USAGE], strict=True)]),
    ],
    ids=["fer2013", "quoted", "lists", "columns"],
)
def test_a_column_divides_the_rows(text, tmp_path):
    (tmp_path / "faces.csv").write_text(text)
    dataset = load(tmp_path)
    for part, rows in (("train", slice(14)), ("val", slice(14, 18)), ("test", slice(18, 20))):
        np.testing.assert_array_equal(pixels_of(getattr(dataset, part))[..., 0], IMAGES[rows])
        np.testing.assert_array_equal(getattr(dataset, part).labels, LABELS[rows])


@pytest.mark.parametrize("row", ["{1}", '"{1}"'])
def test_a_column_of_pixel_cells_has_no_labels(row, tmp_path):
    split = read(tmp_path, cell_table("pixels", row))
    np.testing.assert_array_equal(pixels_of(split)[..., 0], IMAGES)
    assert split.labels is None


@pytest.mark.parametrize("value", [256, -1, 1.5])
def test_a_value_in_a_cell_that_is_not_a_byte_is_kept(value, tmp_path):
    cells = [*CELLS[:-1], f"{CELLS[-1][:-1]}{value}"]
    assert pixels_of(read(tmp_path, cell_table("y,x", "{},{}", cells))).flat[-1] == value


def test_a_short_cell_of_pixels_is_refused_with_its_line(tmp_path):
    cells = [*CELLS[:3], CELLS[3][:-2], *CELLS[4:]]
    with pytest.raises(ValueError, match="line 5: 35 pixels, where earlier rows have 36"):
        read(tmp_path, cell_table("emotion,pixels,Usage", "{},{},{}", cells))

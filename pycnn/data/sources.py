"""From a name, a path or some arrays to a data set, or to the images that are to be classified."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import isqrt, prod
from pathlib import Path
from typing import Any

from pycnn.data import download, layouts
from pycnn.data.dataset import Dataset, Split, report_skipped
from pycnn.data.decoding import unreadable
from pycnn.data.image_files import FileImages
from pycnn.data.images import ArrayImages
from pycnn.data.label_tables import is_output, named_images
from pycnn.data.preprocessing import Preprocessing
from pycnn.data.reading import Reading
from pycnn.data.shapes import shapes
from pycnn.data.tree import File, list_folder
from pycnn.dtypes import Array
from pycnn.garbage import collector_paused
from pycnn.problems import Shape

# A name, a path, (images, labels) or (images, labels, test images, test labels).
Source = str | Path | Dataset | tuple[Any, ...]


def load(
    name_or_path: str | Path,
    *,
    row_shape: Shape | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> Dataset:
    """Opens `shapes`, `mnist`, `fashion-mnist`, `cifar10`, or a file or folder of one's own.

    `row_shape` is an image's shape, where it is stored as one row and is not square and grey.
    """
    return _load(name_or_path, Reading(row_shape), say)


def _load(name_or_path: str | Path, reading: Reading, say: Callable[[str], None]) -> Dataset:
    name, path = str(name_or_path), Path(name_or_path)
    # A folder of that name comes first, unless it is only a run that was named after its data.
    if name in ("shapes", *download.SOURCES) and (
        not path.exists() or (path / "run.json").exists()
    ):
        return _read_public(name, reading._replace(row_shape=None), say)
    path = _existing(name_or_path, f", and is none of shapes, {', '.join(download.SOURCES)}")
    with collector_paused():
        return replace(_read(path.absolute(), reading), name=str(path.absolute()))


def as_dataset(data: Source | None, reading: Reading, say: Callable[[str], None]) -> Dataset:
    """Labelled data, from any form in which `fit` and `evaluate` take it."""
    if data is None:
        data = shapes()
    elif isinstance(data, tuple):
        data = Dataset.from_arrays(*data, row_shape=reading.row_shape)
    elif not isinstance(data, Dataset):
        data = _load(data, reading, say)
    for note in data.notes:
        say(note)
    return data.labelled()


def read_inputs(
    paths: Sequence[str | Path],
    row_shape: Shape | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> Iterator[tuple[list[str] | None, Split]]:
    """What there is to classify in some files and folders, in order, with the names of files.
    A damaged image is skipped if it lies in a folder, and is an error if it was named."""
    sources = [(path, _image_files(path)) for path in map(_existing, paths)]
    for are_images, group in groupby(sources, lambda source: bool(source[1])):
        named = list(group)
        if not are_images:
            for path, _ in named:
                dataset = _read(path.absolute(), Reading(row_shape, training=False, divides=False))
                if other := dataset.unlabelled or dataset.test:
                    say(f"{path} has several parts. Classifying its {len(other)} test images.")
                yield None, other or dataset.train
            continue
        images, skipped = FileImages.intact([file for _, files in named for file in files])
        given = {str(path) for path, _ in named}
        for file, reason in skipped:
            if file in given:
                raise unreadable(file, reason)
        for note in report_skipped(named[0][0], skipped, len(images)):
            say(note)
        yield [file.path for file in images.files], Split.of(images)


def read_array(array: Array, preprocessing: Preprocessing, row_shape: Shape | None = None) -> Split:
    """The images in an array, which may also be a single image."""
    sizes = preprocessing.size, preprocessing.stored
    shape, single, unclear = array.shape, False, False
    if len(shape) == 2 and shape[1] not in map(prod, [row_shape] if row_shape else sizes):
        could_be_rows = isqrt(shape[1]) ** 2 == shape[1] and shape not in sizes
        single = not could_be_rows or shape[0] == shape[1]
        unclear = not single and shape[0] > 1
    elif len(shape) == 3:
        single = shape[2] <= 4 and shape[1:] not in sizes
        unclear = not single and shape[0] == preprocessing.channels > 1
    if unclear:
        raise ValueError(
            f"An array of {shape} could be one image or {shape[0]}. Give it four axes, as "
            "(N, H, W, C) or (N, C, H, W)."
        )
    return Split.of(ArrayImages(array[None] if single else array, "inputs", row_shape))


def files_of(name_or_path: str | Path) -> Iterator[Path]:
    """Every file that reading that source may open."""
    path = Path(name_or_path).expanduser()
    files: list[File] = []
    if path.is_dir():
        listed = (file for file in list_folder(path).files if file.kind)
        files = [file for file in listed if not (file.kind == "csv" and is_output(file))]
    elif path.is_file():
        file = File(path.absolute())
        files = [file, *layouts.companions(file)]
        if file.kind == "csv" and (found := layouts.as_label_table(file)):
            files += found.finder.root.images
    return (Path(file.path) for file in files)


def _read(path: Path, reading: Reading) -> Dataset:
    if path.is_dir():
        return layouts.read_folder(layouts.with_archives(list_folder(path)), reading)
    return layouts.read_file(File(path), reading)


def _read_public(name: str, reading: Reading, say: Callable[[str], None]) -> Dataset:
    if name == "shapes":
        return shapes(training=reading.training)
    dataset = replace(_read(download.fetch(name, say), reading), name=name)
    classes = download.SOURCES[name].classes
    return dataset.named(classes) if classes else dataset


def _image_files(path: Path) -> list[File]:
    """Nothing for a table or an array, or for a folder or an archive that has only those."""
    if path.is_dir():
        return list_folder(path).images
    file = File(path)
    if file.kind == "archive":
        return layouts.open_archive(file).images
    if file.kind == "csv" and (found := layouts.as_label_table(File(path.absolute()))):
        return named_images(found)
    return [file] if file.kind in ("image", None) else []


def _existing(name: str | Path, more: str = "") -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{name} does not exist{more}.")
    return path

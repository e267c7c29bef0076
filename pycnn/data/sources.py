"""Works out what a name or a path holds, and calls its reader."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from pycnn.data import binary, download, folders
from pycnn.data.dataset import Dataset, Split
from pycnn.data.images import ArrayImages, FileImages
from pycnn.data.shapes import shapes
from pycnn.data.table import read_csv
from pycnn.problems import Shape

# A name, a path, (images, labels) or (images, labels, test images, test labels).
Source = str | Path | Dataset | tuple[Any, ...]

_KINDS = {
    "csv": r".*\.(csv|tsv)(\.gz)?",
    "npz": r".*\.npz",
    "npy": r".*\.npy",
    "archive": r".*\.(tar|tar\.gz|tgz)",
    "cifar": binary.CIFAR_BATCH.pattern,
    "idx": r".*(idx\d?([-._]ubyte)?|ubyte)(\.gz)?",
}
# The words that name a part of the data. If several parts could be the test, the first is.
_TRAIN, _TESTS = "train(ing)?", ("test(ing)?|t10k", "val(id(ation)?)?")


def load(
    name_or_path: str | Path,
    *,
    row_shape: Shape | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> Dataset:
    """Opens `shapes`, `mnist`, `fashion-mnist`, `cifar10`, or a file or folder of one's own.

    `row_shape` is an image's shape, where it is stored as one row and is not square and grey.
    """
    name, path = str(name_or_path), Path(name_or_path)
    # A folder of that name comes first, unless it is only a run that was named after its data.
    if name in ("shapes", *download.SOURCES) and (
        not path.exists() or (path / "run.json").exists()
    ):
        return shapes() if name == "shapes" else _read_public(name, say)
    path = _existing(name_or_path, f", and is none of shapes, {', '.join(download.SOURCES)}")
    dataset = _read_folder(path, row_shape) if path.is_dir() else _read_file(path, row_shape)
    return replace(dataset, name=str(path.absolute()))


def as_dataset(data: Source | None, row_shape: Shape | None, say: Callable[[str], None]) -> Dataset:
    """Labelled data, from any form in which `fit` and `evaluate` take it."""
    if data is None:
        data = shapes()
    elif isinstance(data, tuple):
        data = Dataset.from_arrays(*data, row_shape=row_shape)
    elif not isinstance(data, Dataset):
        data = load(data, row_shape=row_shape, say=say)
    for note in data.notes:
        say(note)
    return data.labelled()


def read_inputs(
    paths: Sequence[str | Path], row_shape: Shape | None = None
) -> Iterator[tuple[list[str] | None, Split]]:
    """What there is to classify in some files and folders, in order, with the names of files."""
    for are_tables, group in groupby(map(_existing, paths), lambda path: _kind(path) is not None):
        if are_tables:
            for path in group:
                dataset = _read_file(path, row_shape)
                yield None, dataset.test or dataset.train
        else:
            files = [file for path in group for file in _image_files(path)]
            yield [str(file) for file in files], Split.of(FileImages(files))


def _read_public(name: str, say: Callable[[str], None]) -> Dataset:
    dataset = replace(_read_folder(download.fetch(name, say), None), name=name)
    classes = download.SOURCES[name].classes
    return dataset.named(classes) if classes else dataset


def _image_files(path: Path) -> list[Path]:
    files = list(filter(folders.is_image, folders.files_below(path))) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} holds no images.")
    return files


def _existing(name: str | Path, more: str = "") -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{name} does not exist{more}.")
    return path


def _kind(path: Path) -> str | None:
    return next(
        (kind for kind, name in _KINDS.items() if re.fullmatch(name, path.name.lower())), None
    )


def _read_file(path: Path, row_shape: Shape | None) -> Dataset:
    match _kind(path):
        case "npz":
            return binary.read_npz(path, row_shape)
        case "archive":
            return binary.read_cifar_archive(path)
        case "cifar":
            return binary.read_cifar_files(path, [path, *path.parent.glob(binary.CIFAR_NAMES)])
        case "npy":
            split = Split.of(ArrayImages(binary.read_npy(path), path, row_shape))
        case "idx":
            split = binary.read_idx_split(path, row_shape)
        case "csv":
            split = read_csv(path, row_shape)
        case _:
            raise ValueError(f"{path} is not named as an IDX, CSV, npz or CIFAR-10 file is.")
    return Dataset(str(path), split)


def _read_folder(folder: Path, row_shape: Shape | None) -> Dataset:
    folder = _unwrapped(folder)
    entries = folders.visible(folder)
    subfolders = [entry for entry in entries if entry.is_dir()]
    files = [entry for entry in entries if not entry.is_dir() and _is_data(entry)]
    if any(_kind(file) == "cifar" for file in files):
        return binary.read_cifar_files(folder, entries)
    notes: list[str] = []
    pictured = [each for each in subfolders if _has_images(folders.files_below(each))]
    if files and not pictured:
        if len(files) == 1:
            return _read_file(files[0], row_shape)
        splits = [_read_file(part, row_shape).train for part in _parts(folder, files, notes)]
    elif _are_parts(pictured):
        parts = _parts(folder, pictured, notes)
        splits = [folders.read_images(_unwrapped(part), notes) for part in parts]
    else:
        splits = [folders.read_images(folder, notes)]
    return Dataset.of(str(folder), splits[0], splits[1] if splits[1:] else None, notes)


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves the data in a folder of its own within the folder."""
    used = [each for each in folders.visible(folder) if _has_data(each)]
    if len(used) == 1 and used[0].is_dir() and not _has_images(folders.visible(used[0])):
        return _unwrapped(used[0])
    return folder


def _has_data(path: Path) -> bool:
    files = folders.files_below(path, (path.parent.resolve(),)) if path.is_dir() else [path]
    return any(folders.is_image(each) or _is_data(each) for each in files)


def _has_images(paths: Iterable[Path]) -> bool:
    return any(map(folders.is_image, paths))


def _are_parts(subfolders: Sequence[Path]) -> bool:
    """Whether these divide the data. Next to "bus", a "train" full of images is a class."""
    named = _named(subfolders, "|".join((_TRAIN, *_TESTS)))
    nested = any(not _has_images(folders.visible(each)) for each in named)
    return bool(named) and (nested or named == subfolders)


def _is_data(path: Path) -> bool:
    """An IDX file of labels comes with its images, and an unpacked file stands for its original."""
    unpacked = binary.is_packed(path) and path.with_suffix("").exists()
    labels = _kind(path) == "idx" and "labels" in path.name.lower()
    return _kind(path) is not None and not labels and not unpacked


def _named(paths: Sequence[Path], word: str) -> list[Path]:
    pattern = rf"(.*[^a-z])?({word})(set|data)?([^a-z].*)?"
    return [path for path in paths if re.fullmatch(pattern, path.name.lower())]


def _parts(folder: Path, paths: Sequence[Path], notes: list[str]) -> list[Path]:
    """The training part and the test part, or whichever of them there is."""
    train = _named(paths, _TRAIN)
    test = next(filter(None, (_named(paths, word) for word in _TESTS)), [])
    if len(train) > 1 or len(test) > 1 or not train + test:
        names = ", ".join(path.name for path in paths[:8])
        raise ValueError(
            f"{folder} holds {names}. Give the path of one, or name one 'train' and one 'test'."
        )
    if unused := [path.name for path in paths if path not in train + test]:
        notes.append(f"Not used from {folder}: {', '.join(unused[:8])}.")
    return train + test

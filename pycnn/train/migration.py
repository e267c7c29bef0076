"""Runs of format 1, which kept a fingerprint of their data but no list of their images."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pycnn.data import Dataset, Split, format1
from pycnn.data.image_files import FileImages
from pycnn.data.names import part_of
from pycnn.data.reading import Reading
from pycnn.data.sources import Source, as_dataset
from pycnn.data.tree import Folder, list_folder
from pycnn.problems import Shape
from pycnn.train.parts import Parts
from pycnn.train.seen import Seen
from pycnn.train.settings import Settings

_MARK = "format-1:"  # of a fingerprint, which the data then has to match by the rule of format 1


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 2's settings. The defaults of its new fields train as format 1 did."""
    return settings | {"fingerprint": _MARK + settings["fingerprint"]}


def data_of(
    settings: Settings,
    data: Source | None,
    row_shape: Shape | None,
    say: Callable[[str], None],
    training: bool = True,
) -> Dataset:
    """Data for a run, by default its own. What a run of format 1 trained on is read as it was
    then, if today's rules refuse it or read it another way."""
    data = settings.data if data is None else data
    reading = Reading(row_shape or settings.preprocessing.row_shape, training)
    if not settings.fingerprint.startswith(_MARK) or not isinstance(data, str | Path):
        return as_dataset(data, reading, say)
    reading, now = reading._replace(training=True), None  # the fingerprint is of the training part
    with suppress(ValueError):
        now = as_dataset(data, reading, lambda note: None)
    if now and recovered_parts(settings, now):
        return as_dataset(now, reading, say)
    then = _as_read_then(settings, Path(data).expanduser().absolute(), reading)
    return then or as_dataset(now or data, reading, say)


def _as_read_then(settings: Settings, path: Path, reading: Reading) -> Dataset | None:
    """Format 1 knew no column of parts. It took the outer folders for the classes, in the data or
    in each of its parts."""
    if not path.exists():
        return None
    if not path.is_dir() or not (root := _unwrapped(list_folder(path))).images:
        with suppress(ValueError):
            undivided = as_dataset(path, reading._replace(divides=False), lambda note: None)
            return undivided if _is_own(settings, undivided) else None
        return None
    named = {part_of(each.name): _unwrapped(each) for each in root.image_folders}
    parts = {"train": named.get("train"), "test": named.get("test") or named.get("val")}
    for folders in (parts, {"train": root}):
        splits = {key: _by_class(f) for key, f in folders.items() if f and f.image_folders}
        if "train" in splits and _is_own(settings, dataset := Dataset.of(path, splits)):
            return dataset
    return None


def _unwrapped(folder: Folder) -> Folder:
    inner = folder.image_folders
    return _unwrapped(inner[0]) if len(inner) == 1 and not inner[0].own_images else folder


def _by_class(folder: Folder) -> Split:
    files = [file for each in folder.image_folders for file in each.images]
    return Split.of(FileImages(files), [folder.steps_to(file)[0] for file in files])


def _is_own(settings: Settings, dataset: Dataset) -> bool:
    fingerprint = settings.fingerprint
    return fingerprint.startswith(_MARK) and fingerprint == _MARK + format1.fingerprint(dataset)


def recovered_parts(settings: Settings, dataset: Dataset) -> Parts | None:
    """The parts as the run had them, or None if this is not its data."""
    if not _is_own(settings, dataset):
        return None
    train, test = dataset.train, dataset.test
    seen = Seen(train.all_digests)
    if settings.fold:
        held = format1.in_fold(train, settings.fold)
        train, test = train.take(~held), train.take(held)
        seen = Seen(train.all_digests, held_out=test.all_digests)
    return Parts(train, None, seen.testable(test) or test, seen) if test else None


def recovered_seen(settings: Settings, dataset: Dataset, say: Callable[[str], None]) -> Seen:
    """What a run trained on, found from `dataset` or its own data, if either is as it was then."""
    own = Path(settings.data)
    is_own = own.exists() and own.resolve() == Path(dataset.name).resolve()
    parts = recovered_parts(settings, dataset)
    if parts is None and own.exists():
        with suppress(OSError, ValueError):
            parts = recovered_parts(settings, data_of(settings, None, None, lambda note: None))
    if parts:
        return parts.seen
    if is_own and not dataset.test:
        raise ValueError(
            f"{own} has changed since a run with no list of its images trained on it, so the "
            "held-out ones cannot be found. Give data with a test part of new images."
        )
    say("The run has no list of its training images, so copies of them cannot be left out.")
    return Seen()

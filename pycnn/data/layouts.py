"""Decides which of a folder's files are the data, and reads them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

from pycnn.data import binary, folders, label_tables, table, text
from pycnn.data.archives import Allowance, unpack
from pycnn.data.dataset import Dataset, Skipped, Split
from pycnn.data.folders import Examples
from pycnn.data.image_files import FileImages
from pycnn.data.label_tables import PREDICTED, Finder, Listing, Table
from pycnn.data.names import is_emnist, last_part, listed, part_of
from pycnn.data.reading import UNREAD, Reading
from pycnn.data.tree import File, Folder, list_folder

_DATA_KINDS = ("csv", "npz", "npy", "idx", "cifar")
_DEEPEST_ARCHIVE = 3


def open_archive(archive: File, allowance: Allowance | None = None, depth: int = 1) -> Folder:
    allowance = allowance or Allowance(archive)
    folder = unpack(archive, allowance)
    return folder if depth == _DEEPEST_ARCHIVE else with_archives(folder, allowance, depth + 1)


def with_archives(root: Folder, allowance: Allowance | None = None, depth: int = 1) -> Folder:
    """Archives count as folders where nothing beside them holds pixels."""
    if root.images or not any(file.kind == "archive" for file in root.files):
        return root
    if any(map(_holds_pixels, root.files)):
        return root

    def opened(entry: File | Folder) -> File | Folder:
        if isinstance(entry, Folder):
            return Folder(entry.path, list(map(opened, entry.entries)))
        return open_archive(entry, allowance, depth) if entry.kind == "archive" else entry

    return Folder(root.path, list(map(opened, root.entries)))


def read_folder(root: Folder, reading: Reading) -> Dataset:
    data = _data_files(root)
    if not root.images and not data:
        raise ValueError(f"{root} holds no images, nor any IDX, CSV, npz or CIFAR-10 files.")
    if not root.images:
        return _read_data_files(root, data, reading)
    by_folder: dict[str, Examples] = {}
    with suppress(ValueError):  # raised again below, unless something else gives the labels
        by_folder = folders.examples_by_part(root)
    tables, predicted, unread = _open_tables(root, data, by_folder)
    notes = tuple(map(label_tables.not_the_truth, predicted))
    if (listing := label_tables.read_tables(tables)).parts:
        dataset = _read_listing(root, listing, by_folder, reading)
        return replace(dataset, notes=dataset.notes + notes)
    pixels = [file for file in data if _holds_pixels(file)]
    pictured = {file.place for file in root.images}
    pictured = {path for path in pictured if not folders.is_aside(path.rpartition("/")[2])}
    if pixels and len(pictured - {root.path}) < 2:
        return _read_data_files(root, data, reading)
    if pixels:
        raise ValueError(
            f"{root} can be read in two ways: as the image files in its folders; or as "
            f"{listed(file.name for file in pixels)}. Give the path of one, or move the other away."
        )
    if unread:  # it may hold the labels
        raise unread[0]
    if notes and not any(by_folder.get("train", {}).values()):
        raise ValueError(notes[0])
    dataset = _read_images(root, by_folder or folders.examples_by_part(root), reading)
    return replace(dataset, notes=dataset.notes + notes)


def read_file(file: File, reading: Reading) -> Dataset:
    """A file that was named by itself, with whatever beside it belongs to it."""
    if file.kind == "archive":
        return read_folder(open_archive(file), reading)
    if file.kind not in _DATA_KINDS:
        raise ValueError(f"{file} is not named as an IDX, CSV, npz, CIFAR-10, zip or tar file is.")
    if file.kind == "csv" and (found := as_label_table(file)):
        if found.is_predicted:
            raise ValueError(label_tables.not_the_truth(file))
        listing = label_tables.read_tables([found])
        if not listing.parts:
            raise ValueError(f"{file} names image files, but has no column of labels.")
        root = found.finder.root
        return _read_images(root, listing.parts, reading, listing.missing, [file], whole=False)
    beside = [file, *companions(file)]
    if file.kind == "cifar":
        return binary.read_cifar(file, beside, reading)
    return Dataset.of(file, _read_parts(file, beside, reading), _notes([file]))


def as_label_table(file: File) -> Table | None:
    """A table that names images in its own folder or below it."""
    if table.holds_pixels(file):
        return None
    return label_tables.open_table(file, Finder(list_folder(file.place)))


def companions(file: File) -> list[File]:
    """The files beside this one that hold its labels or the names of its classes."""
    if file.kind not in ("idx", "npy", "cifar"):
        return []
    siblings = [File(path) for path in sorted(Path(file.place).iterdir()) if path.is_file()]
    if file.kind == "cifar":
        return [each for each in siblings if each.kind == "cifar_names"]
    return list(filter(None, [binary.labels_beside(file, siblings)]))


def _data_files(root: Folder) -> list[File]:
    """A file of labels comes with its images, and an unpacked file stands for its original."""
    files = [file for file in root.files if file.kind in _DATA_KINDS]
    paths = {file.path for file in files}
    unpacked = (file for file in files if not (file.is_gzipped and file.path[:-3] in paths))
    return [file for file in unpacked if not binary.holds_labels(file)]


def _holds_pixels(file: File) -> bool:
    if file.kind == "csv":
        return not label_tables.is_output(file) and table.holds_pixels(file)
    if file.kind == "npz":
        return binary.has_images(file)
    return file.kind in ("idx", "cifar")


def _read_data_files(root: Folder, files: list[File], reading: Reading) -> Dataset:
    if any(file.kind == "cifar" for file in files):
        places = sorted({file.place for file in files if file.kind == "cifar"})
        if len(places) > 1:
            raise ValueError(f"CIFAR-10's batches are in {listed(places)}. Give the path of one.")
        return binary.read_cifar(root, root.files, reading)
    wide = [file for file in files if file.kind != "csv" or _holds_pixels(file)]
    candidates = wide or [file for file in files if not label_tables.is_output(file)] or files
    # The folder's own files come before others for the same part, which are often copies.
    top = commonpath(file.place for file in candidates)
    taken = {part_of(file.name) or "train" for file in candidates if file.place == top}
    candidates = [
        file
        for file in candidates
        if file.place == top or (last_part(root.steps_to(file)) or "train") not in taken
    ]
    if len(candidates) == 1:
        used, parts = candidates, _read_parts(candidates[0], root.files, reading)
    else:
        steps = [root.steps_to(file) for file in candidates]
        names = [next(filter(part_of, reversed(each)), each[-1]) for each in steps]
        chosen = folders.choose_parts(root, candidates, names)
        used, parts = list(chosen.values()), {}
        if "train" not in chosen and (rest := [e.name for e in candidates if e not in used]):
            raise ValueError(
                f"{root} has {listed(rest)} beside {listed(each.name for each in used)}, and "
                "nothing that is named as the training part. Name one 'train', or give its path."
            )
        for part, file in chosen.items():
            skipped = reading.skips(part, chosen)
            own = {part: UNREAD} if skipped else _read_parts(file, root.files, reading)
            # A file's own division holds within the part that its name gives.
            for inner, split in ({part: own.popitem()[1]} if len(own) == 1 else own).items():
                if parts.setdefault(inner, split) is not split:
                    raise ValueError(f"{root}: two of {listed(used)} have a {inner} part.")
    notes = _notes(used)
    if unused := [file.name for file in files if file not in used]:
        notes.append(f"Not used from {root}: {listed(unused)}.")
    if root.images:
        notes.append(f"Not used from {root}: {len(root.images)} image files.")
    return Dataset.of(root, parts, notes)


def _read_parts(file: File, others: Sequence[File], reading: Reading) -> dict[str, Split]:
    if file.kind == "npz":
        return binary.read_npz(file, reading)
    if file.kind == "csv":
        return table.read_csv(file, reading)
    siblings = [each for each in others if each.place == file.place]
    # Some archives give each file a folder of its own.
    elsewhere = [each for each in others if part_of(each.name) or file.place.endswith(file.name)]
    labels = binary.labels_beside(file, [*siblings, *elsewhere])
    return {"train": binary.read_array_file(file, labels, reading.row_shape)}


def _notes(files: Sequence[File]) -> list[str]:
    emnist = any(is_emnist(file.name) for file in files)
    return ["EMNIST's files hold each image transposed, so they are turned upright."] * emnist


def _open_tables(
    root: Folder, data: Sequence[File], by_folder: Mapping[str, Examples]
) -> tuple[list[Table], list[File], list[ValueError]]:
    """The tables of file names and labels, those of predictions, and why any could not be opened.
    Where the folders give every image a class, a table that says nothing clear is about something
    else."""
    labelled = [all(examples.values()) for examples in by_folder.values()]
    settled = all(labelled) and label_tables.folders_could_be_classes(by_folder.get("train", {}))
    lists = [] if labelled and all(labelled) else [f for f in root.files if f.kind == "list"]
    finder, tables, predicted, unread = Finder(_innermost(root)), [], [], []
    for file in (*(each for each in data if each.kind == "csv"), *lists):
        if label_tables.is_output(file) or any(map(folders.is_aside, root.steps_to(file)[:-1])):
            continue
        found = None
        try:
            found = label_tables.open_table(file, finder)
            if found and ((settled and found.header[:2] == PREDICTED) or found.is_predicted):
                predicted.append(file)
            elif found and found.labels:
                tables.append(found)
        except ValueError as error:
            if found and text.label_columns(found.header):
                raise
            if not settled and file.kind == "csv":
                unread.append(error)
    return tables, predicted, unread


def _innermost(folder: Folder) -> Folder:
    """The name of a folder that holds everything, such as deep_learning, tells of no part."""
    used = [e for e in folder.entries if (e.kind if isinstance(e, File) else e.files)]
    return _innermost(used[0]) if len(used) == 1 and isinstance(used[0], Folder) else folder


def _read_listing(
    root: Folder, listing: Listing, by_folder: Mapping[str, Examples], reading: Reading
) -> Dataset:
    labelled = {part: each for part, each in by_folder.items() if any(each.values())}
    in_tables = {image for examples in listing.parts.values() for image in examples}
    train = listing.parts.get("train") or next(iter(listing.parts.values()))
    agrees = label_tables.agrees_with_folders(train)
    names = [] if agrees else label_tables.folders_could_be_classes(train)
    if "train" in listing.parts and in_tables.isdisjoint(others := labelled.get("train", {})):
        names = names or sorted(filter(None, set(others.values())))
    if names:
        raise ValueError(
            f"{root} can be read in two ways: with the labels in {listing.tables[0]}; or with the "
            f"folders {listed(names)} as classes. For the first, give that table's path. For the "
            "second, move the table away."
        )
    in_folders = {image for examples in labelled.values() for image in examples}
    divided = set(labelled) != {"train"} or in_tables == in_folders
    same_parts = not listing.divides or (divided and set(listing.parts) <= set(labelled))
    if agrees and in_tables <= in_folders and same_parts:
        return _read_images(root, by_folder, reading)
    # A part that no table covers, such as train/CLASS beside a table for test/, keeps its folders.
    kept = {part: each for part, each in labelled.items() if in_tables.isdisjoint(each)}
    return _read_images(root, kept | listing.parts, reading, listing.missing, listing.tables)


def _read_images(
    root: Folder,
    parts: Mapping[str, Examples],
    reading: Reading,
    missing: Sequence[Skipped] = (),
    tables: Sequence[File] = (),
    whole: bool = True,
) -> Dataset:
    """`whole` says that all of the folder was asked for, so that what is left needs a word."""
    notes = [f"The labels are from {listed(tables)}."] if tables else []
    used = {*tables, *(image for examples in parts.values() for image in examples)}
    if tables and whole:
        rest = [image for image in root.images if image not in used]
        held = [i for i in rest if last_part(root.steps_to(i)[:-1]) in ("test", "unlabelled")]
        parts = {**parts, "unlabelled": dict.fromkeys(held)} if held else parts
        used.update(held)
    if whole and (unused := [file for file in root.files if file not in used]):
        notes.append(
            f"Not used: {len(unused)} of the files in {root}, such as "
            f"{'/'.join(root.steps_to(unused[0]))}. They are not images, or have no class or part."
        )
    if not tables and (empty := folders.empty_classes(root, parts.get("train", {}))):
        notes.append(f"These folders hold no images, so they are no classes: {listed(empty)}.")
    splits, skipped = {}, list(missing)
    for part, examples in parts.items():
        if reading.skips(part, parts):
            splits[part] = UNREAD
            continue
        if not any(examples.values()):
            splits[part] = Split.of(FileImages(list(examples)))
            continue
        images, damaged = FileImages.intact(list(examples))
        skipped += damaged
        labels = [examples[file] for file in images.files]
        lost = set(examples.values()) - set(labels)
        if lost and (part == "train" or not labels):
            first = next(image for image, label in examples.items() if label in lost)
            raise ValueError(
                f"No {part} image of the class {examples[first]} can be read. "
                f"{first}: {dict(damaged)[first.path]}"
            )
        splits[part] = Split.of(images, labels, root)
    return Dataset.of(root, splits, notes, skipped)

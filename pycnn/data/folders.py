"""Folders of image files: one for each class, or no labels at all."""

import os
from collections.abc import Iterator
from pathlib import Path

from pycnn.data.dataset import Split, natural_order
from pycnn.data.images import IMAGE_SUFFIX, FileImages

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without those that systems and editors leave behind."""
    names = (name for name in os.listdir(folder) if not name.startswith((".", "~$")))
    kept = (name for name in names if name.lower() not in _SYSTEM_NAMES)
    return [folder / name for name in sorted(kept, key=natural_order)]


def is_image(path: Path) -> bool:
    return bool(IMAGE_SUFFIX.fullmatch(path.suffix))


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, except back to a folder that is being listed."""
    if (real := folder.resolve()) in above:
        return
    for entry in visible(folder):
        yield from files_below(entry, (*above, real)) if entry.is_dir() else (entry,)


def read_images(folder: Path, notes: list[str]) -> Split:
    """Each subfolder that has images is a class. With no such subfolder, there are no labels."""
    files = list(files_below(folder))
    images = [path for path in files if is_image(path)]
    if not images:
        raise ValueError(f"{folder} holds no images, nor any IDX, CSV, npz or CIFAR-10 files.")
    labelled = [path for path in images if path.parent != folder]
    used = labelled or images
    if skipped := sorted(set(files) - set(used)):
        notes.append(
            f"Skipped {len(skipped)} of the files in {folder}, such as {skipped[0].name}: they are "
            "in no image format that can be read, or in no class's folder."
        )
    labels = [path.parts[len(folder.parts)] for path in labelled]
    return Split.of(FileImages(used), labels or None, folder)

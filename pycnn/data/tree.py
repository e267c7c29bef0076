"""Files and folders, which look the same whether they lie on a disk or in an archive."""

import gzip
import io
import mmap
import os
import re
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any

import numpy as np

from pycnn.data.names import natural_order
from pycnn.dtypes import Array, uint8

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
IMAGE_SUFFIX = r"\.(?:avif|bmp|gif|jfif|jpe?g|png|p[bgnp]m|tiff?|webp)"
_ARCHIVE_SUFFIX = r"\.(?:zip|tar|tar\.(?:gz|bz2|xz)|tgz)"
_KINDS = {
    "image": rf".*{IMAGE_SUFFIX}",
    "csv": r".*\.[ct]sv(?:\.gz)?",
    "npz": r".*\.npz",
    "npy": r".*\.npy",
    "archive": rf".*{_ARCHIVE_SUFFIX}",
    "cifar": r"(?:data_batch_\d+|test_batch)\.bin",
    "cifar_names": r"batches\.meta\.txt",
    "list": r"\D*(?:train|val|test|label|annotation)\D*\.txt",  # not one for each image
    "idx": r".*(?:idx\d?(?:[-._]ubyte)?|ubyte)(?:\.gz)?",
}
_KIND = re.compile("|".join(f"(?P<{k}>{name})" for k, name in _KINDS.items()), re.I | re.S)
_DAMAGE: tuple[type[Exception], ...] = (
    EOFError,
    LZMAError,
    zlib.error,
    struct.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tarfile.TarError,
)


def kind_of(name: str) -> str | None:
    """The format that a file's name promises."""
    match = _KIND.fullmatch(name)
    return match.lastgroup if match else None


def is_hidden(name: str) -> bool:
    """Whether a system or an editor left it behind."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


class File:
    """`content` holds the bytes of an archive's member, whose path exists only in messages."""

    __slots__ = ("content", "kind", "name", "path")

    def __init__(self, path: str | Path, content: Array | None = None) -> None:
        self.path, self.content = str(path), content
        self.name = self.path.rpartition("/")[2]
        self.kind = kind_of(self.name)

    def __str__(self) -> str:
        return self.path

    @property
    def place(self) -> str:
        """The path of its folder."""
        return self.path.rpartition("/")[0]

    @property
    def size(self) -> int:
        return os.stat(self.path).st_size if self.content is None else self.content.size

    @property
    def is_gzipped(self) -> bool:
        return self.name.lower().endswith(".gz")

    def read_bytes(self) -> bytes:
        if self.content is not None:
            return self.content.tobytes()
        with open(self.path, "rb", buffering=0) as stream:
            return stream.read()

    def mapped(self) -> Array:
        with self.open() as stream:
            return map_bytes(stream) if self.content is None else self.content

    def open(self) -> IO[bytes]:
        if self.content is None:
            return open(self.path, "rb")
        return io.BufferedReader(_ArrayStream(self.content), 2**16)

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        with self.open() as stream:
            yield gzip.GzipFile(fileobj=stream) if self.is_gzipped else stream  # type: ignore[misc]


@dataclass(eq=False)
class Folder:
    path: str
    entries: list["File | Folder"] = field(default_factory=list)  # in natural order

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        """The archive cats.zip is the folder cats."""
        return re.sub(rf"(?i){_ARCHIVE_SUFFIX}$", "", self.path.rpartition("/")[2])

    @cached_property
    def files(self) -> list[File]:
        """All of the files below it."""
        nested = ([each] if isinstance(each, File) else each.files for each in self.entries)
        return [file for files in nested for file in files]

    @cached_property
    def images(self) -> list[File]:
        return [file for file in self.files if file.kind == "image"]

    @cached_property
    def own_images(self) -> list[File]:
        return [each for each in self.entries if isinstance(each, File) and each.kind == "image"]

    @cached_property
    def image_folders(self) -> list["Folder"]:
        return [each for each in self.entries if isinstance(each, Folder) and each.images]

    def steps_to(self, file: File) -> list[str]:
        """The names on the way from here to a file, its own last."""
        return file.path[len(self.path) + 1 :].split("/")


def list_folder(path: str | Path, above: tuple[str, ...] = ()) -> Folder:
    """Links are followed, except back to a folder that is being listed. Runs are left out."""
    folder, real = Folder(str(path)), os.path.realpath(path)
    if real in above or (above and os.path.exists(f"{path}/run.json")):
        return folder
    with os.scandir(path) as listing:
        entries = [entry for entry in listing if not is_hidden(entry.name)]
    for entry in sorted(entries, key=lambda entry: natural_order(entry.name)):
        below = list_folder(entry.path, (*above, real)) if entry.is_dir() else File(entry.path)
        folder.entries.append(below)
    return folder


@contextmanager
def naming_damage(origin: object, *more: type[Exception]) -> Iterator[None]:
    """Turns the errors of the unpacking libraries into one that names the file."""
    damage = _DAMAGE + more
    try:
        yield
    except damage as error:
        raise ValueError(
            f"{origin} cannot be read; it may be damaged or cut off: {error}"
        ) from error


def spool(blocks: Iterable[Any]) -> Array:
    """The blocks' bytes, mapped from a temporary file. It has no name, so it is gone when the
    array is, however the process ends."""
    with tempfile.TemporaryFile() as stream:
        stream.writelines(blocks)
        stream.flush()
        return map_bytes(stream)


def map_bytes(stream: IO[bytes]) -> Array:
    empty = not os.fstat(stream.fileno()).st_size
    content = b"" if empty else _Mapping(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(len(content), uint8, content)


def release(array: Array) -> None:
    """If it is a view of a file that was mapped here, leaves the pages to the system's cache, so
    that a pass over the file does not keep all of it resident."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Mapping):
        owner.madvise(mmap.MADV_DONTNEED)


class _Mapping(mmap.mmap):
    """Read-only, unlike a map of the user's, which may hold changes that `release` would lose."""


class _ArrayStream(io.RawIOBase):
    """As BytesIO, but without a copy of the bytes."""

    def __init__(self, content: Array) -> None:
        self._content, self._position = content.data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._content))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._content[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

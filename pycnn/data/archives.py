"""Zip and tar archives. Their members go into one nameless temporary file, so a member's name
never becomes a path on the disk."""

import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from pycnn.data.names import natural_order
from pycnn.data.tree import File, Folder, is_hidden, kind_of, naming_damage, spool

MAX_EXPANSION = 100  # tables of pixels shrink about tenfold, and pictures hardly at all
ALWAYS_ALLOWED = 2**28  # bytes
_ENTRY_BYTES = 512  # what an entry counts for besides its content, so that empty ones add up too


@dataclass
class Allowance:
    """What an archive, with any archives inside it, may still unpack to."""

    archive: File
    used: int = 0

    def __post_init__(self) -> None:
        self.limit = max(ALWAYS_ALLOWED, MAX_EXPANSION * self.archive.size)
        self.room = shutil.disk_usage(tempfile.gettempdir()).free

    def take(self, size: int) -> None:
        self.used += size + _ENTRY_BYTES
        if self.used > self.limit:
            raise ValueError(
                f"{self.archive} unpacks to more than its size limit of {self.limit:,} bytes. "
                "If you trust it, unpack it yourself and give the folder."
            )
        if self.used > self.room:
            raise ValueError(
                f"{self.archive} unpacks to more than the temporary folder (TMPDIR) has room for."
            )


def unpack(archive: File, allowance: Allowance) -> Folder:
    spans: dict[tuple[str, ...], slice] = {}
    members = _zip_members if archive.name.lower().endswith(".zip") else _tar_members

    def blocks(stream: IO[bytes]) -> Iterator[bytes]:
        end = 0
        for name, content in members(stream, allowance):
            steps, start = _steps(archive, name), end
            if not steps or any(map(is_hidden, steps)):
                continue
            if isinstance(content, str):  # a hard link to an earlier member
                spans[steps] = spans.get(_steps(archive, content), slice(0))
                continue
            if content and kind_of(steps[-1]):
                for block in iter(partial(content.read, 2**20), b""):
                    end += len(block)
                    yield block
            spans[steps] = slice(start, end)

    # zipfile raises these for a bad offset, an unknown compression method and encryption.
    with archive.open() as stream, naming_damage(archive, OSError, RuntimeError, UnicodeError):
        unpacked = spool(blocks(stream))
    folders: dict[tuple[str, ...], Folder] = {(): Folder(archive.path)}
    runs = {steps[:-1] for steps in spans if steps[1:] and steps[-1] == "run.json"}
    for steps, span in spans.items():
        if steps[:-1] in runs:
            continue
        for depth in range(1, len(steps)):
            if steps[:depth] not in folders:
                folders[steps[:depth]] = Folder("/".join((archive.path, *steps[:depth])))
                folders[steps[: depth - 1]].entries.append(folders[steps[:depth]])
        folders[steps[:-1]].entries.append(File("/".join((archive.path, *steps)), unpacked[span]))
    for folder in folders.values():
        folder.entries.sort(key=lambda entry: natural_order(entry.name))
    return folders[()]


def _steps(archive: File, name: str) -> tuple[str, ...]:
    steps = tuple(step for step in name.replace("\\", "/").split("/") if step not in ("", "."))
    if ".." in steps or len(steps) > 100:
        raise ValueError(f"{archive} has the member {name[:200]!r}, which is no path inside it.")
    return steps


def _zip_members(stream: IO[bytes], allowance: Allowance) -> Iterator[tuple[str, IO[bytes] | None]]:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            allowance.take(member.file_size)  # zipfile reads no further than this
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                yield member.filename, None
            elif not member.filename.endswith(("/", "\\")):
                with archive.open(member) as content:
                    yield member.filename, content


def _tar_members(
    stream: IO[bytes], allowance: Allowance
) -> Iterator[tuple[str, IO[bytes] | str | None]]:
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            allowance.take(member.size)
            if member.islnk():
                yield member.name, member.linkname
            elif not member.isdir():
                yield member.name, archive.extractfile(member) if member.isfile() else None
        # tarfile takes a header that is cut off for the end, where there must be zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends in the middle of its members")
        while padding := archive.fileobj.read(2**20):  # gzip checks its sum at the very end
            allowance.take(len(padding))

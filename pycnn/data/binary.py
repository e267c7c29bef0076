"""Readers of IDX, NumPy and CIFAR-10 files. Pixels stay on disk until they are needed."""

import gzip
import re
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from pycnn.data.dataset import Dataset, Split
from pycnn.data.images import BLOCK_BYTES, ArrayImages
from pycnn.dtypes import Array, DType, uint8
from pycnn.problems import Shape

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_IMAGE = (3, 32, 32)
_CIFAR_RECORD = 1 + prod(_CIFAR_IMAGE)
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)\.bin", re.IGNORECASE)
CIFAR_NAMES = "batches.meta.txt"
_DAMAGE: tuple[type[Exception], ...] = (
    EOFError,
    zlib.error,
    struct.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tarfile.TarError,
)


@contextmanager
def naming_damage(path: Path, *more: type[Exception]) -> Iterator[None]:
    """Turns the errors of the unpacking libraries into one that names the file."""
    damage = _DAMAGE + more
    try:
        yield
    except damage as error:
        raise ValueError(f"{path} cannot be read; it may be damaged or cut off: {error}") from error


def spool(blocks: Iterable[Any]) -> Array:
    """The blocks' bytes, mapped from a nameless temporary file."""
    with tempfile.TemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        return np.memmap(file, uint8, "r") if file.tell() else np.empty(0, uint8)


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_unpacked(path: Path) -> IO[bytes]:
    return gzip.open(path) if is_packed(path) else path.open("rb")  # type: ignore[return-value]


def read_idx(path: Path) -> Array:
    with naming_damage(path), open_unpacked(path) as file:
        zeros, code, rank = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _IDX_TYPES or not 1 <= rank <= 4:
            hint = " It is compressed: add .gz to its name." if zeros == 0x1F8B else ""
            raise ValueError(f"{path} does not start as an IDX file does.{hint}")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        return _read_values(file, path, shape, np.dtype(_IDX_TYPES[code]))


def read_idx_split(path: Path, row_shape: Shape | None) -> Split:
    """An IDX file of images, with the labels in the file that is named to match, if any."""
    stem = re.split(r"[-._]?idx", path.name.lower())[0].replace("images", "labels")
    siblings = (
        sorted(filter(Path.is_file, path.parent.iterdir())) if "images" in path.name.lower() else []
    )
    labels = next((each for each in siblings if each.name.lower().startswith(stem)), None)
    images = ArrayImages(read_idx(path), path, row_shape)
    return Split.of(images) if labels is None else Split.of(images, read_idx(labels), labels)


def read_npy(path: Path) -> Array:
    with naming_damage(path), path.open("rb") as file:
        return _read_npy(file, path)


def read_npz(path: Path, row_shape: Shape | None) -> Dataset:
    # zipfile raises these for a bad offset, an unknown compression method and encryption.
    with naming_damage(path, OSError, RuntimeError), zipfile.ZipFile(path) as archive:
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

        def array(kinds: Sequence[str], parts: Sequence[str]) -> Array | None:
            pairs = ((kind, part) for part in parts for kind in kinds)
            keys = (key.strip("_") for a, b in pairs for key in (f"{a}_{b}", f"{b}_{a}"))
            if (key := next((key for key in keys if key in members), None)) is None:
                return None
            with archive.open(members[key]) as file:
                return _read_npy(file, f"{path} ({key})")

        x, y = ("x", "images", "data"), ("y", "labels", "targets")
        train, test = ("train", ""), ("test", "val", "valid")
        arrays = [array(kinds, parts) for parts in (train, test) for kinds in (x, y)]
    if arrays[0] is None:
        arrays = [*arrays[2:], None, None]
    if arrays[0] is None:
        raise ValueError(
            f"{path} holds {', '.join(members) or 'nothing'}. Name the arrays x_train, y_train, "
            "x_test and y_test, or x and y."
        )
    return Dataset.from_arrays(*arrays, name=str(path), row_shape=row_shape)


def read_cifar_files(name: Path, paths: Sequence[Path]) -> Dataset:
    return _read_cifar(name, ((path, path.read_bytes()) for path in paths if _is_cifar(path)))


def read_cifar_archive(path: Path) -> Dataset:
    with naming_damage(path), tarfile.open(path, "r|*") as archive:
        members = (each for each in archive if each.isfile() and _is_cifar(Path(each.name)))
        files = ((path / each.name, archive.extractfile(each)) for each in members)
        return _read_cifar(path, ((name, file.read(2**30)) for name, file in files if file))


def _is_cifar(path: Path) -> bool:
    return bool(CIFAR_BATCH.fullmatch(path.name)) or path.name.lower() == CIFAR_NAMES


def _read_cifar(name: Path, files: Iterable[tuple[Path, bytes]]) -> Dataset:
    contents = dict(sorted(files))
    meta = b"".join(data for path, data in contents.items() if path.suffix.lower() == ".txt")
    parts = (
        {path: data for path, data in contents.items() if path.name.lower().startswith(prefix)}
        for prefix in ("data", "test")
    )
    splits = [_cifar_split(part) for part in parts if part]
    if not splits:
        raise ValueError(f"{name} holds none of CIFAR-10's binary batches. Unpack other archives.")
    dataset = Dataset.of(str(name), splits[0], splits[1] if splits[1:] else None)
    with naming_damage(Path(name, CIFAR_NAMES), ValueError):
        classes = [line.strip() for line in meta.decode("utf-8-sig").splitlines() if line.strip()]
        return dataset.named(classes) if classes else dataset


def _cifar_split(batches: dict[Path, bytes]) -> Split:
    for path, data in batches.items():
        whole, rest = divmod(len(data), _CIFAR_RECORD)
        if rest or not whole:
            raise ValueError(
                f"{path} is cut off: record {whole + 1} has {rest} of its {_CIFAR_RECORD} bytes."
            )
        for number, label in enumerate(data[::_CIFAR_RECORD], 1):
            if label > 9:
                raise ValueError(f"{path}: record {number} has the label {label}, not 0 to 9.")
    records = np.frombuffer(b"".join(batches.values()), uint8).reshape(-1, _CIFAR_RECORD)
    images = ArrayImages(records[:, 1:], next(iter(batches)), _CIFAR_IMAGE)
    return Split.of(images, records[:, 0])


def _read_npy(file: IO[bytes], origin: object) -> Array:
    formats = np.lib.format
    try:
        first = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except Exception as error:  # the header is Python source, which can be wrong in many ways
        raise ValueError(f"{origin} is not a NumPy array: {error}") from error
    if dtype.hasobject:
        raise ValueError(f"{origin} holds pickled objects. Save arrays of numbers or strings.")
    values = _read_values(file, origin, shape[::-1] if fortran_order else shape, dtype)
    return values.T if fortran_order else values


def _read_values(file: IO[bytes], origin: object, shape: Shape, dtype: DType) -> Array:
    """The rest of the file as an array. Nothing is allocated on the word of its header."""
    claimed = prod(shape) * dtype.itemsize
    claim = f"{origin}: the header promises {claimed:,} bytes for shape {shape}"
    if min(shape, default=1) < 1 or not claimed:
        raise ValueError(f"{claim}, which holds nothing.")
    if isinstance(file, gzip.GzipFile | zipfile.ZipExtFile):
        if claimed > shutil.disk_usage(tempfile.gettempdir()).free:
            raise ValueError(f"{claim}, more than the temporary folder (TMPDIR) has room for.")
        starts = range(0, claimed + 1, BLOCK_BYTES)
        data = spool(
            takewhile(bool, (file.read(min(BLOCK_BYTES, claimed + 1 - at)) for at in starts))
        )
    else:
        offset = file.tell()
        data = np.memmap(file, uint8, "r")[offset:]
    if data.size != claimed:
        found = "more follow" if data.size > claimed else f"it is cut off after {data.size:,}"
        raise ValueError(f"{claim}, but {found}.")
    return np.asarray(data).view(dtype).reshape(shape)

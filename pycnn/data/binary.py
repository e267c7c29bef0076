"""Readers of IDX, NumPy and CIFAR-10 files. Pixels stay on disk until they are needed."""

import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from itertools import takewhile
from math import prod
from typing import IO

import numpy as np

from pycnn.data.dataset import Dataset, Split
from pycnn.data.images import BLOCK_BYTES, ArrayImages
from pycnn.data.names import is_emnist, listed, part_of, without_part, words
from pycnn.data.reading import UNREAD, Reading
from pycnn.data.tree import File, naming_damage, release, spool
from pycnn.dtypes import Array, DType
from pycnn.problems import Shape

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_IMAGE = (3, 32, 32)
_CIFAR_RECORD = 1 + prod(_CIFAR_IMAGE)
_IMAGE_WORDS = ("x", "images", "image", "imgs", "data")  # of two that are there, the first counts
_LABEL_WORDS = ("y", "labels", "label", "targets", "target")
_UNPACKED_BYTES = 2**18  # at a time, so that they are written while they are in the cache


def holds_labels(file: File) -> bool:
    """Whether it is an IDX or NumPy file that only goes with another."""
    named = set(words(file.name))
    if file.kind == "idx":
        return "labels" in file.name.lower()
    return file.kind == "npy" and bool(named & {*_LABEL_WORDS}) and not named & {"x", "images"}


def labels_beside(file: File, siblings: Sequence[File]) -> File | None:
    """The file that is named as this one is, with "labels" for "images" or "y" for "x"."""

    def rest(each: File) -> list[str]:
        stem = re.split(r"idx|ubyte|\.npy", each.name, flags=re.IGNORECASE)[0]
        stem = re.sub("images|labels", " ", stem, flags=re.IGNORECASE)
        kept = (word for word in words(stem) if word not in _IMAGE_WORDS + _LABEL_WORDS)
        return sorted([*kept, *re.findall(r"\d+", stem)])

    candidates = (each for each in siblings if each.kind == file.kind and holds_labels(each))
    return next((e for e in candidates if e.path != file.path and rest(e) == rest(file)), None)


def read_array_file(file: File, labels: File | None, row_shape: Shape | None) -> Split:
    """An IDX or .npy file of images."""
    read = _read_idx if file.kind == "idx" else _read_npy_file
    transposed = file.kind == "idx" and is_emnist(file.name)
    images = ArrayImages(read(file), file, row_shape, transposed=transposed)
    return Split.of(images, labels and read(labels), labels)


def has_images(npz: File) -> bool:
    with npz.open() as stream, naming_damage(npz), zipfile.ZipFile(stream) as archive:
        names = (name.removesuffix(".npy") for name in archive.namelist())
        return any(_array_name(name)[0] in _IMAGE_WORDS for name in names)


def read_npz(file: File, reading: Reading) -> dict[str, Split]:
    # zipfile raises these for a bad offset, an unknown compression method and encryption.
    damage = naming_damage(file, OSError, RuntimeError, UnicodeError)
    with file.open() as stream, damage, zipfile.ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        members = dict(zip(names, archive.infolist(), strict=True))

        def array(kinds: Sequence[str], part: str) -> Array | None:
            for kind in kinds:
                found = [name for name in names if _array_name(name) == (kind, part)]
                if len(found) > 1:
                    raise ValueError(f"{file}: {listed(found)} could each be the {part} part.")
                if found:
                    return _read_member(file, archive, members[found[0]])
            return None

        parts: dict[str, Split] = {}
        stored = {part for kind, part in map(_array_name, names) if kind in _IMAGE_WORDS and part}
        for part in ("train", "test", "val", "unlabelled", ""):
            if part in stored and reading.skips(part, stored):
                parts[part] = UNREAD
            elif part or "train" not in parts:
                origin = f"{file} ({part} part)" if part else file
                if (pixels := array(_IMAGE_WORDS, part)) is not None:
                    images = ArrayImages(pixels, origin, reading.row_shape)
                    parts[part or "train"] = Split.of(images, array(_LABEL_WORDS, part), origin)
    if not parts:
        raise ValueError(
            f"{file} holds {listed(names) or 'nothing'}. Name the arrays x_train, y_train, "
            "x_test and y_test, or x and y."
        )
    return parts


def read_cifar(name: object, files: Sequence[File], reading: Reading) -> Dataset:
    batches: dict[str, list[File]] = {}
    for file in sorted((each for each in files if each.kind == "cifar"), key=str):
        batches.setdefault(part_of(file.name) or "train", []).append(file)
    parts = {p: UNREAD if reading.skips(p, batches) else _cifar_split(batches[p]) for p in batches}
    dataset = Dataset.of(name, parts)
    for file in files:
        if file.kind == "cifar_names":
            with naming_damage(file, ValueError):
                lines = file.read_bytes().decode("utf-8-sig").splitlines()
                classes = [line.strip() for line in lines if line.strip()]
                return dataset.named(classes) if classes else dataset
    return dataset


def _cifar_split(batches: Sequence[File]) -> Split:
    contents = [file.mapped() for file in batches]
    for file, data in zip(batches, contents, strict=True):
        whole, rest = divmod(len(data), _CIFAR_RECORD)
        if rest or not whole:
            raise ValueError(
                f"{file} is cut off: record {whole + 1} has {rest} of its {_CIFAR_RECORD} bytes."
            )
        labels = data[::_CIFAR_RECORD]
        for row in np.flatnonzero(labels > 9):
            raise ValueError(f"{file}: record {row + 1} has the label {labels[row]}, not 0 to 9.")
    records = np.concatenate(contents).reshape(-1, _CIFAR_RECORD)
    return Split.of(ArrayImages(records[:, 1:], batches[0], _CIFAR_IMAGE), records[:, 0])


def _array_name(name: str) -> tuple[str, str]:
    """What an array holds and for which part: ("x", "train") for X_train, trainX or xtrain."""
    name = re.sub(r"(?i)^([xy])(?=t|val)|(?<=[nltd])([xy])$", r" \1\2 ", name)
    kind = [word for word in without_part(name) if word != "set"]
    return " ".join([*kind, *re.findall(r"\d+", name)]), part_of(name) or ""


def _read_idx(file: File) -> Array:
    with naming_damage(file), file.unpacked() as stream:
        zeros, code, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _IDX_TYPES or not 1 <= rank <= 4:
            hint = " It is compressed: add .gz to its name." if zeros == 0x1F8B else ""
            raise ValueError(f"{file} does not start as an IDX file does.{hint}")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        whole = None if file.is_gzipped else file.mapped()
        return _read_values(stream, whole, file, shape, np.dtype(_IDX_TYPES[code]))


def _read_npy_file(file: File) -> Array:
    with naming_damage(file), file.open() as stream:
        return _read_npy(stream, file.mapped(), file)


def _read_member(file: File, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """A member that is not compressed is mapped from where it lies."""
    with archive.open(member) as stream:
        whole = None
        if member.compress_type == zipfile.ZIP_STORED:
            header = file.mapped()[member.header_offset :]
            whole = header[30 + sum(struct.unpack_from("<HH", header.data, 26)) :][
                : member.file_size
            ]
            checksum = 0
            for start in range(0, len(whole), BLOCK_BYTES):
                release(whole)
                checksum = zlib.crc32(whole[start : start + BLOCK_BYTES].data, checksum)
            if checksum != member.CRC:
                raise zipfile.BadZipFile(f"{member.filename} has the wrong checksum")
        return _read_npy(stream, whole, f"{file} ({member.filename})")


def _read_npy(stream: IO[bytes], whole: Array | None, origin: object) -> Array:
    formats = np.lib.format
    try:
        first = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except Exception as error:  # the header is Python source, which can be wrong in many ways
        raise ValueError(f"{origin} is not a NumPy array: {error}") from error
    if dtype.hasobject:
        raise ValueError(f"{origin} holds pickled objects. Save arrays of numbers or strings.")
    values = _read_values(stream, whole, origin, shape[::-1] if fortran_order else shape, dtype)
    return values.T if fortran_order else values


def _read_values(
    stream: IO[bytes], whole: Array | None, origin: object, shape: Shape, dtype: DType
) -> Array:
    """The rest of the stream as an array, from `whole` if it is mapped. Nothing is allocated on
    the word of its header."""
    claimed = prod(shape) * dtype.itemsize
    claim = f"{origin}: the header promises {claimed:,} bytes for shape {shape}"
    if min(shape, default=1) < 1 or not claimed:
        raise ValueError(f"{claim}, which holds nothing.")
    if whole is None:
        if claimed > shutil.disk_usage(tempfile.gettempdir()).free:
            raise ValueError(f"{claim}, more than the temporary folder (TMPDIR) has room for.")
        starts = range(0, claimed + 1, _UNPACKED_BYTES)
        data = spool(
            takewhile(bool, (stream.read(min(_UNPACKED_BYTES, claimed + 1 - at)) for at in starts))
        )
    else:
        data = whole[stream.tell() :]
    if data.size != claimed:
        found = "more follow" if data.size > claimed else f"it is cut off after {data.size:,}"
        raise ValueError(f"{claim}, but {found}.")
    return data.view(dtype).reshape(shape)

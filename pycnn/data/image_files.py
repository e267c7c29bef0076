"""Images that are held as files. All are checked first, and only JPEG is decoded more than once."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self, TypeVar

import numpy as np

from pycnn.backends.cpu.cores import usable_cores
from pycnn.data import jpeg
from pycnn.data.dataset import Skipped
from pycnn.data.decoding import DAMAGE, decode, eight_bit, orientation, unreadable
from pycnn.data.digests import are_grey, digest, digests_of
from pycnn.data.images import Form, Images, cover, fit, ranges_of, spread
from pycnn.data.scale import BYTES, Scale, are_bytes, type_of
from pycnn.data.tree import File, spool
from pycnn.dtypes import Array, DType, float32, uint8
from pycnn.problems import Shape
from pycnn.problems.window import Pair

T = TypeVar("T")

MAX_DECODED_BYTES = 2**34  # kept in TMPDIR; images beyond that are decoded again when they are read
_SMALL_FILE = 2**13  # below this, threads lose more to Python's lock than they gain
_TASK_BYTES = 2**20


class _Checked(NamedTuple):
    shape: Shape
    dtype: DType
    photo: jpeg.Jpeg | None = None  # set for a JPEG, which is checked without being decoded
    turn: int = 1
    pixels: Array | None = None


class FileImages(Images):
    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    @classmethod
    def intact(cls, files: Sequence[File]) -> tuple[Self, list[Skipped]]:
        """Those of the files that can be read, and the others."""
        results = _check_all(files)
        pairs = list(zip(files, results, strict=True))
        images = cls([file for file, result in pairs if isinstance(result, _Checked)])
        images._checked = [result for result in results if isinstance(result, _Checked)]
        return images, [Skipped(file.path, why) for file, why in pairs if isinstance(why, str)]

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def size(self) -> Pair | None:
        sizes = {(each.shape[0], each.shape[1]) for each in self._checked}
        return sizes.pop() if len(sizes) == 1 else None

    @cached_property
    def channels(self) -> int:
        """One if every image is grey, even where it was saved as colour."""
        rows = [row for row, each in enumerate(self._checked) if each.shape[2] == 3]
        greys = _each(lambda row: are_grey(self._pixels(row)), rows, self.files)
        return 1 if all(greys) else 3

    @cached_property
    def dtype(self) -> DType:
        return uint8 if self._are_bytes(range(len(self))) else float32

    def digests(self, rows: Array) -> Array:
        """A JPEG is decoded in full for this, so only those that are asked for are."""
        digests, known = self._digests
        new = rows[~known[rows]].tolist()
        made = _each(lambda row: digests_of(self._pixels(row)[None])[0], new, self.files)
        digests[new], known[new] = np.fromiter(made, np.uint64), True
        return digests[rows]

    @cached_property
    def _digests(self) -> tuple[Array, Array]:
        return self.stored_digests.copy(), np.array([not e.photo for e in self._checked], bool)

    @cached_property
    def stored_digests(self) -> Array:
        def digest_of(row: int) -> int:
            photo, turn = self._checked[row].photo, self._checked[row].turn
            if photo is None:
                return digests_of(self._pixels(row)[None])[0]
            data = memoryview(self.files[row].read_bytes())
            return digest(bytes([turn]), *(data[start:end] for start, end in photo.picture))

        return np.fromiter(_each(digest_of, range(len(self)), self.files), np.uint64)

    @cached_property
    def ranges(self) -> Array:
        """An 8-bit JPEG counts as using all of its range."""
        pairs = enumerate(self._checked)
        return np.array(
            [BYTES if e.photo else ranges_of(self._pixels(i)[None])[0] for i, e in pairs]
        )

    def have_size(self, size: Pair) -> Array:
        return np.array([each.shape[:2] == size for each in self._checked])

    def name(self, row: int) -> str:
        return self.files[row].path

    def scale(self, rows: Array) -> Scale:
        """Where the files differ in type, the commonest sets the scale."""
        types = [type_of(self._checked[row].dtype) for row in rows]
        [(commonest, _)] = Counter(types).most_common(1)
        rows = rows[np.array(types) == commonest]
        bytewise = self._are_bytes(rows.tolist())
        return Scale.of(commonest, self.ranges[rows], bytewise, lambda i: self._pixels(rows[i]))

    def read(self, rows: Array, form: Form) -> Array:
        if form.channels not in (1, 3):
            raise ValueError(f"Image files have 1 or 3 channels; the model takes {form.channels}.")
        fitted = np.empty((len(rows), *form.size, form.channels), form.dtype(self))
        numbers = rows.tolist()

        def fill(slot: int) -> None:
            fitted[slot] = self._fitted(numbers[slot], form)

        list(_each(fill, range(len(rows)), self.files))
        return fitted

    @cached_property
    def _checked(self) -> list[_Checked]:
        images, skipped = self.intact(self.files)
        if skipped:
            raise unreadable(*skipped[0])
        return images._checked

    def _are_bytes(self, rows: Sequence[int]) -> bool:
        deep = (row for row in rows if self._checked[row].dtype != uint8)
        return all(are_bytes(self._pixels(row)[None])[0] for row in deep)

    def _fitted(self, row: int, form: Form) -> Array:
        checked, least_side = self._checked[row], form.draft_side
        if checked.photo and checked.turn == 1 and form.is_of_bytes:
            photo = checked.photo
            return cover(self._decoded(row, lambda data: photo.decode(data, least_side)), form)
        if form.is_format_1 and form.is_of_bytes and checked.dtype != uint8:
            pixels = eight_bit(self._decoded(row, lambda data: decode(data, deep_colour=False)))
        else:
            pixels = self._pixels(row, least_side)
        return fit(pixels[None], type_of(pixels.dtype), form, lambda _: self.name(row))[0]

    def _pixels(self, row: int, least_side: int | None = None) -> Array:
        _, _, photo, turn, kept = self._checked[row]
        if photo and turn == 1:
            image = self._decoded(row, lambda data: photo.decode(data, least_side))
            return np.atleast_3d(np.asarray(image))
        return self._decoded(row, lambda data: decode(data, least_side)) if kept is None else kept

    def _decoded(self, row: int, decoder: Callable[[bytes], T]) -> T:
        try:
            return decoder(self.files[row].read_bytes())
        except DAMAGE as error:
            raise unreadable(self.name(row), error) from error


def _check(file: File) -> _Checked | str:
    """What the file holds, or why it cannot be read."""
    try:
        data = file.read_bytes()
        if photo := jpeg.inspect(data):
            turn = orientation(data) if photo.has_exif else 1
            size = photo.size if turn >= 5 else photo.size[::-1]
            return _Checked((*size, len(photo.mode)), uint8, photo, turn)
        pixels = decode(data)
    except DAMAGE as error:
        return getattr(error, "strerror", None) or str(error)
    # A JPEG is not kept, as it will be decoded at a fraction of its size.
    return _Checked(pixels.shape, pixels.dtype, pixels=None if jpeg.is_jpeg(data) else pixels)


def _check_all(files: Sequence[File]) -> list[_Checked | str]:
    results: list[_Checked | str] = []
    kept: list[tuple[int, int, _Checked]] = []
    room = min(MAX_DECODED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)

    def blocks() -> Iterator[bytes | Array]:
        end = 0
        # Checking a JPEG is all Python, which threads would only slow down.
        photos = all(file.name.lower().endswith(("jpg", "jpeg")) for file in files)
        checks = _each(lambda row: _check(files[row]), range(len(files)), [] if photos else files)
        for result in checks:
            if isinstance(result, _Checked) and (pixels := result.pixels) is not None:
                result = _Checked(result.shape, result.dtype)
                if end + pixels.nbytes <= room:
                    kept.append((len(results), end, result))
                    yield np.ascontiguousarray(pixels)
                    yield bytes(padding := -pixels.nbytes % 4)
                    end += pixels.nbytes + padding
            results.append(result)

    decoded = spool(blocks())
    for row, start, (shape, dtype, *_) in kept:
        results[row] = _Checked(shape, dtype, pixels=np.ndarray(shape, dtype, decoded, start))
    return results


def _each(work: Callable[[int], T], rows: Sequence[int], files: Sequence[File]) -> Iterator[T]:
    """`work` for each row in turn, on several threads if files like these gain from them.
    Pillow decodes and resizes without Python's lock."""
    sizes = [files[i].size for i in spread(len(files), 8) if _exists(files[i])]
    size, threads = sum(sizes) // max(1, len(sizes)), usable_cores()
    if size < _SMALL_FILE:
        yield from map(work, rows)
        return
    step = max(1, min(_TASK_BYTES // size, len(rows) // (4 * threads)))
    tasks = [rows[first : first + step] for first in range(0, len(rows), step)]
    with ThreadPoolExecutor(threads) as pool:
        # A few tasks ahead and no more, as their results take memory and may not be wanted.
        pending = [pool.submit(list, map(work, task)) for task in tasks[: 2 * threads]]
        for task in chain(tasks[2 * threads :], [rows[:0]] * len(pending)):
            pending.append(pool.submit(list, map(work, task)))
            yield from pending.pop(0).result()


def _exists(file: File) -> bool:
    return file.content is not None or os.path.exists(file.path)

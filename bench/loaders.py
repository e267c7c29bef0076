"""Reading each format into one array beside the usual way: python bench/loaders.py [SCALE...]

A scale of 1 is the size of MNIST, of CIFAR-10, or 2,000 photos. The files are in the page cache,
and a time is the best of three.
"""

import gzip
import shutil
import struct
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas
import torch
from PIL import Image, ImageOps

import pycnn.data
from pycnn.data.images import Form
from pycnn.data.shapes import shapes

PHOTO = Form((64, 64), 3)
ROUNDS = 3


class Format(NamedTuple):
    write: Callable[[Path, int], Path]
    peers: dict[str, Callable[[Path], np.ndarray]]
    form: Form


def digits(scale: int) -> np.ndarray:
    """Mostly black, as handwriting is, so that text and compression have the usual work."""
    sample = shapes().train.read(np.arange(6000), Form((28, 28), 1))[..., 0]
    return np.tile(sample, (10 * scale, 1, 1))


def labels(count: int) -> np.ndarray:
    return (np.arange(count) % 10).astype(np.uint8)


def write_idx(folder: Path, scale: int) -> Path:
    images = digits(scale)
    for name, array in (("labels-idx1", labels(len(images))), ("images-idx3", images)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (path := folder / f"train-{name}-ubyte.gz").write_bytes(
            gzip.compress(header + array.tobytes(), 1)
        )
    return path


def write_npz(folder: Path, scale: int) -> Path:
    images = digits(scale)
    np.savez(folder / "data.npz", x=images, y=labels(len(images)))
    return folder / "data.npz"


def write_csv(folder: Path, scale: int) -> Path:
    table = pandas.DataFrame(digits(1).reshape(-1, 784)).add_prefix("pixel")
    table.insert(0, "label", labels(len(table)))
    header, body = table.to_csv(index=False).split("\n", 1)
    (folder / "train.csv").write_text(f"{header}\n{body * scale}")
    return folder / "train.csv"


def write_cifar(folder: Path, scale: int) -> Path:
    records = np.random.default_rng(0).integers(0, 256, (10_000, 3073), np.uint8)
    records[:, 0] = labels(len(records))
    for number in range(5 * scale):
        records.tofile(folder / f"data_batch_{number + 1}.bin")
    return folder


def write_photos(folder: Path, scale: int) -> Path:
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).resize((500, 375)).save(first := folder / ".first.jpg")
    for number in range(2000 * scale):
        (folder / str(number % 10)).mkdir(exist_ok=True)
        shutil.copy(first, folder / str(number % 10) / f"{number}.jpg")
    return folder


def read_cifar(folder: Path) -> np.ndarray:
    records = np.concatenate([np.fromfile(path, np.uint8) for path in folder.iterdir()])
    return records.reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()


def decode(paths: list[Path]) -> torch.Tensor:
    images = [Image.open(path) for path in paths]
    for image in images:
        image.draft(None, (2 * max(PHOTO.size),) * 2)
    return torch.from_numpy(
        np.stack([ImageOps.fit(each, PHOTO.size, Image.BILINEAR) for each in images])
    )


def read_photos(folder: Path) -> np.ndarray:
    paths, workers = sorted(folder.glob("*/*.jpg")), torch.get_num_threads()
    batches = torch.utils.data.DataLoader(paths, 64, num_workers=workers, collate_fn=decode)
    return torch.cat(list(batches)).numpy()


def read_table(engine: str) -> Callable[[Path], np.ndarray]:
    return lambda path: (
        pandas.read_csv(path, dtype=np.uint8, engine=engine).to_numpy()[:, 1:].copy()
    )


DIGIT = Form((28, 28), 1)
FORMATS = {
    "idx.gz": Format(
        write_idx,
        {"gzip": lambda path: np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, -1, 16)},
        DIGIT,
    ),
    "npz": Format(write_npz, {"numpy": lambda path: np.load(path)["x"]}, DIGIT),
    "csv": Format(write_csv, {"pandas": read_table("c"), "pyarrow": read_table("pyarrow")}, DIGIT),
    "cifar": Format(write_cifar, {"numpy": read_cifar}, Form((32, 32), 3)),
    "photos": Format(write_photos, {"DataLoader": read_photos}, PHOTO),
}


def compare(format_: Format, path: Path) -> str:
    def ours(path: Path) -> np.ndarray:
        split = pycnn.data.load(path).train
        return split.read(np.arange(len(split)), format_.form)

    tracemalloc.start()
    expected = ours(path).ravel()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    readers = {"pycnn": ours} | format_.peers
    times: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(ROUNDS):
        for name, read in readers.items():
            start = time.perf_counter()
            pixels = read(path)
            times[name].append(time.perf_counter() - start)
            assert np.array_equal(pixels.ravel(), expected), name
    results = "  ".join(f"{name} {min(each):.3f} s" for name, each in times.items())
    return f"{results}  pycnn's peak {peak / 2**20:.0f} MiB for {expected.nbytes / 2**20:.0f}"


if __name__ == "__main__":
    for name, format_ in FORMATS.items():
        for scale in map(int, sys.argv[1:] or (1, 10)):
            with TemporaryDirectory() as folder:
                path = format_.write(Path(folder), scale)
                print(f"{name} x{scale}:  {compare(format_, path)}", flush=True)

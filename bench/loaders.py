"""Reading each format into one array beside the usual way.

    python bench/loaders.py [--scales 1 10] [--formats npz photos] [--processor-time]

A scale of 1 is the size of MNIST, of CIFAR-10 or of FER2013, 2,000 photos, or 10,000 small PNG
files. The files are in the page cache, and a time is the best of three. "With digests" adds what
training needs besides the pixels, which no peer computes.
"""

import argparse
import gzip
import io
import os
import resource
import shutil
import struct
import tarfile
import time
import tracemalloc
import zipfile
from collections.abc import Callable
from functools import partial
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


def write_npz(folder: Path, scale: int, save: Callable = np.savez) -> Path:
    images = digits(scale)
    save(folder / "data.npz", x=images, y=labels(len(images)))
    return folder / "data.npz"


def write_fer(folder: Path, scale: int) -> Path:
    faces = np.random.default_rng(0).integers(0, 256, (100, 48 * 48))
    rows = "".join(f"{i % 7},{' '.join(map(str, x))},Training\n" for i, x in enumerate(faces))
    with (folder / "fer2013.csv").open("w") as file:
        file.writelines(["emotion,pixels,Usage\n", *[rows] * 359 * scale])
    return folder / "fer2013.csv"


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


def write_copies(image: Image.Image, suffix: str, count: int, folder: Path, scale: int) -> Path:
    image.save(first := folder / f".first.{suffix}")
    for number in range(count * scale):
        (folder / str(number % 10)).mkdir(exist_ok=True)
        shutil.copy(first, folder / str(number % 10) / f"{number}.{suffix}")
    first.unlink()
    return folder


NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
DEEP_NOISE = Image.fromarray(NOISE[..., 0] * np.float32(8) + 1024).resize((128, 128))
write_photos = partial(write_copies, Image.fromarray(NOISE).resize((500, 375)), "jpg", 2000)
write_png_photos = partial(write_copies, Image.fromarray(NOISE).resize((500, 375)), "png", 500)
write_small = partial(write_copies, Image.fromarray(NOISE[:32, :32]), "png", 10_000)
write_deep = partial(write_copies, Image.fromarray(np.uint16(DEEP_NOISE)), "png", 2000)


def write_named_photos(folder: Path, scale: int) -> Path:
    paths = list(write_photos(folder, scale).glob("*/*"))
    (folder / "images").mkdir()
    for path in paths:
        path.rename(folder / "images" / path.name)
    table = {"id": [path.stem for path in paths], "label": [path.parent.name for path in paths]}
    pandas.DataFrame(table).to_csv(folder / "labels.csv", index=False)
    return folder


def write_archive(kind: str, folder: Path, scale: int) -> Path:
    (photos := folder / "photos").mkdir()
    return Path(shutil.make_archive(str(photos), kind, write_photos(photos, scale)))


def read_cifar(folder: Path) -> np.ndarray:
    records = np.concatenate([np.fromfile(path, np.uint8) for path in folder.iterdir()])
    return records.reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()


def decode(size: tuple[int, int], files: list[Path | io.BytesIO]) -> torch.Tensor:
    images = [Image.open(file) for file in files]
    for image in images:
        image.draft(None, (2 * max(size),) * 2)
    fitted = (
        each if each.size == size else ImageOps.fit(each, size, Image.BILINEAR) for each in images
    )
    pixels = np.stack(list(fitted))
    return torch.from_numpy(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))


def read_files(files: list, size: tuple[int, int] = PHOTO.size) -> np.ndarray:
    workers, collate = os.cpu_count(), partial(decode, size)
    batches = torch.utils.data.DataLoader(files, 64, num_workers=workers, collate_fn=collate)
    return torch.cat(list(batches)).numpy()


def read_folders(size: tuple[int, int]) -> dict[str, Callable[[Path], np.ndarray]]:
    return {"DataLoader": lambda folder: read_files(sorted(folder.glob("*/*")), size)}


def read_named_photos(folder: Path) -> np.ndarray:
    names = pandas.read_csv(folder / "labels.csv")["id"]
    return read_files([folder / "images" / f"{name}.jpg" for name in names])


def read_zip(path: Path) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")]
        return read_files([io.BytesIO(archive.read(name)) for name in names])


def read_tar(path: Path) -> np.ndarray:
    with tarfile.open(path) as archive:
        members = (archive.extractfile(each) for each in archive if each.isfile())
        return read_files([io.BytesIO(member.read()) for member in members])


def read_fer(path: Path) -> np.ndarray:
    return np.stack([np.fromstring(c, np.uint8, sep=" ") for c in pandas.read_csv(path)["pixels"]])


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
    "npz.packed": Format(
        partial(write_npz, save=np.savez_compressed),
        {"numpy": lambda path: np.load(path)["x"]},
        DIGIT,
    ),
    "fer2013": Format(write_fer, {"pandas": read_fer}, Form((48, 48), 1)),
    "csv": Format(write_csv, {"pandas": read_table("c"), "pyarrow": read_table("pyarrow")}, DIGIT),
    "cifar": Format(write_cifar, {"numpy": read_cifar}, Form((32, 32), 3)),
    "photos": Format(write_photos, read_folders(PHOTO.size), PHOTO),
    "photos.table": Format(write_named_photos, {"DataLoader": read_named_photos}, PHOTO),
    "photos.zip": Format(partial(write_archive, "zip"), {"DataLoader": read_zip}, PHOTO),
    "photos.tar.gz": Format(partial(write_archive, "gztar"), {"DataLoader": read_tar}, PHOTO),
    "png.photos": Format(write_png_photos, read_folders(PHOTO.size), PHOTO),
    "png.small": Format(write_small, read_folders((32, 32)), Form((32, 32), 3)),
    "png.16-bit": Format(write_deep, read_folders((128, 128)), Form((128, 128), 1)),
}


def processor_time() -> float:
    """Of this process and of the workers that it has waited for."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def compare(format_: Format, path: Path, clock: Callable[[], float]) -> str:
    def ours(path: Path, digests: bool = False) -> np.ndarray:
        dataset = pycnn.data.load(path)
        if digests:
            dataset.fingerprint(), dataset.train.all_digests
        return dataset.train.read(np.arange(len(dataset.train)), format_.form)

    tracemalloc.start()
    expected = ours(path).ravel()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    readers = {"pycnn": ours, "with digests": partial(ours, digests=True)} | format_.peers
    times = dict.fromkeys(readers, float("inf"))
    for _ in range(ROUNDS):
        for name, read in readers.items():
            start = clock()
            pixels = read(path)
            times[name] = min(times[name], clock() - start)
            assert np.array_equal(pixels.ravel(), expected), name
    ratio = min(times[name] for name in format_.peers) / times["pycnn"]
    results = "  ".join(f"{name} {each:.3f} s" for name, each in times.items())
    memory = f"pycnn's peak {peak / 2**20:.0f} MiB for {expected.nbytes / 2**20:.0f}"
    return f"{ratio:.2f}x  {results}  {memory}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--scales", type=int, nargs="+", default=(1, 10))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = processor_time if options.processor_time else time.perf_counter
    for name in options.formats:
        for scale in options.scales:
            with TemporaryDirectory() as folder:
                path = FORMATS[name].write(Path(folder), scale)
                print(f"{name} x{scale}:  {compare(FORMATS[name], path, clock)}", flush=True)

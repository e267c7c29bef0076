"""Small data sets, and writers of each format that pycnn reads."""

import gzip
import struct

import numpy as np
from PIL import Image

from pycnn.data.images import Form


def bars(count=48, side=12, classes=3, seed=0):
    """Grey noise in a black frame, with a bright bar whose row tells the class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = np.zeros((count, side, side), np.uint8)
    images[:, 1:-1, 1:-1] = rng.integers(0, 80, (count, side - 2, side - 2))
    images[np.arange(count), 1 + labels * ((side - 2) // classes), 1:-1] = 250
    return images, labels


def idx_bytes(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, part, images, labels, packed=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
        data = idx_bytes(array)
        path = folder / f"{part}-{name}-ubyte{'.gz' * packed}"
        path.write_bytes(gzip.compress(data) if packed else data)
    return folder


def csv_rows(images, labels=None):
    """The Kaggle layout, as lists of cells."""
    rows = [[f"pixel{i}" for i in range(images[0].size)]]
    rows += [[str(value) for value in image.flat] for image in images]
    if labels is None:
        return rows
    return [[str(label), *row] for label, row in zip(["label", *labels], rows, strict=True)]


def csv_text(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def write_folders(root, images, labels, names="abc"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{number}.png")
    return root


def write_tree(root, folders):
    """Two images in each of the folders, which are separated by spaces."""
    for folder in folders.split():
        write_folders(root, *bars(2, classes=1), [folder])
    return root


def cifar_bytes(images, labels):
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return np.column_stack([labels, planes]).astype(np.uint8).tobytes()


def pixels_of(split):
    return split.read(np.arange(len(split)), Form(split.images.size, split.images.channels))


def names_of(split):
    return [split.classes[label] for label in split.labels]


def same_weights(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(np.array_equal(x.numpy(), y.numpy()) for x, y in pairs)

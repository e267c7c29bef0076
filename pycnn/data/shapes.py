"""The built-in data: a triangle, circle or rectangle of any place, size and brightness."""

import numpy as np
from PIL import Image, ImageDraw

from pycnn.data.dataset import Dataset, Split
from pycnn.data.images import ArrayImages
from pycnn.data.reading import UNREAD

CLASSES = ("circle", "rectangle", "triangle")
SIDE = 72
_SMALLEST = 12  # in fewer pixels than this, a circle is hardly round


def shapes(train: int = 30_000, test: int = 3_000, training: bool = True) -> Dataset:
    return Dataset("shapes", _draw(train, seed=0) if training else UNREAD, _draw(test, seed=1))


def _draw(count: int, seed: int) -> Split:
    rng = np.random.RandomState(seed)
    labels = np.arange(count) % len(CLASSES)
    width = rng.randint(_SMALLEST, SIDE - 1, count)
    stretched = (width * rng.uniform(0.6, 1.6, count)).clip(_SMALLEST, SIDE - 2).astype(int)
    height = np.where(labels == CLASSES.index("circle"), width, stretched)
    left = rng.randint(1, SIDE - width)
    top = rng.randint(1, SIDE - height) + SIDE * np.arange(count)  # all lie on one tall sheet
    boxes = np.stack([left, top, left + width - 1, top + height - 1], axis=1)
    greys, bases, apexes = rng.randint(128, 256, count), rng.randint(4, size=count), rng.rand(count)

    sheet = Image.new("L", (SIDE, SIDE * count))
    pen = ImageDraw.Draw(sheet)
    columns = (each.tolist() for each in (labels, boxes, greys, bases, apexes))
    for label, box, grey, base, apex in zip(*columns, strict=True):
        if CLASSES[label] == "triangle":
            _paste_triangle(sheet, box, grey, base, apex)
        else:
            (pen.ellipse if CLASSES[label] == "circle" else pen.rectangle)(box, grey)
    images = ArrayImages(np.asarray(sheet).reshape(count, SIDE, SIDE), "shapes")
    return Split(images, np.arange(count), labels.astype(np.int64), CLASSES)


def _paste_triangle(sheet: Image.Image, box: list[int], grey: int, base: int, apex: float) -> None:
    """One side of the box is the base, and the apex lies somewhere on the opposite side."""
    right, bottom = box[2] - box[0], box[3] - box[1]
    corners = [(0, 0), (right, 0), (right, bottom), (0, bottom)]
    a, b, c, d = corners[base:] + corners[:base]
    tip = (c[0] + apex * (d[0] - c[0]), c[1] + apex * (d[1] - c[1]))
    # Pillow's polygons use single precision, which is too coarse far down the sheet.
    patch = Image.new("L", (right + 1, bottom + 1))
    ImageDraw.Draw(patch).polygon([a, b, tip], grey)
    sheet.paste(patch, (box[0], box[1]))

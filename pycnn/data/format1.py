"""How runs of format 1 knew their data and divided it, for resuming and evaluating them."""

from hashlib import sha256

import numpy as np

from pycnn.data.dataset import Dataset, Fold, Split
from pycnn.data.image_files import FileImages
from pycnn.data.images import ArrayImages, spread
from pycnn.dtypes import Array, float32, uint8


def fingerprint(dataset: Dataset) -> str:
    images, labels = dataset.train.images, dataset.train.labels
    if isinstance(images, FileImages):
        content = ascii([(file.name, file.size) for file in images.files]).encode()
    else:
        assert isinstance(images, ArrayImages)
        dtype = uint8 if images.dtype == uint8 and images.ranges.max() > 1 else float32
        content = images.stored[spread(len(images), 64)].astype(dtype).tobytes()
    numbers = b"" if labels is None else labels.tobytes()
    return sha256(sha256(content).hexdigest().encode() + numbers).hexdigest()[:16]


def in_fold(split: Split, fold: Fold) -> Array:
    held = np.zeros(len(split), bool)
    held[split.dealing_order()[fold.held :: fold.shares]] = True
    return held

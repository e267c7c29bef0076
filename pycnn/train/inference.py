"""Running a model over many images, and scoring what it says."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from pycnn.backends import Device
from pycnn.compile import compile
from pycnn.core.context import no_grad
from pycnn.core.tensor import Tensor
from pycnn.data import Split
from pycnn.data.images import BLOCK_BYTES
from pycnn.data.loader import BatchLoader
from pycnn.data.preprocessing import Preprocessing
from pycnn.dtypes import Array
from pycnn.train.ranks import Ranks

_BATCH_PIXELS = 2**19
_LARGEST_BATCH = 256


def by_preprocessing(
    split: Split, preprocessing: Preprocessing
) -> list[tuple[Array, Preprocessing]]:
    """The examples' numbers, in groups with the preprocessing that each still needs. Where a run
    resizes its images, one of the model's size counts as prepared for the exported model: it has
    been cropped, or enlarged by repeating its pixels."""
    size, ready = preprocessing.size, np.zeros(len(split), bool)
    if preprocessing.stored != size and not preprocessing.form.is_format_1:
        ready = split.images.have_size(size)[split.rows]
    if preprocessing.zoom > 1:
        rest = replace(preprocessing, resample="nearest")
    else:
        rest = replace(preprocessing, stored=size, crop=1.0)
    groups = (~ready, preprocessing), (ready, rest)
    return [(np.flatnonzero(chosen), needed) for chosen, needed in groups if chosen.any()]


class Outputs:
    """A model's outputs for a split, in float32. It can be asked again as the model learns.

    By default all but the smallest splits stream, which is quickest if they are used once. A
    single batch that is asked for only `once` is not worth compiling for, though it then
    rounds otherwise than a run's own scores did.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        split: Split,
        preprocessing: Preprocessing,
        device: Device,
        memory_limit: int = BLOCK_BYTES,
        ten_crop: bool = False,
        once: bool = False,
    ) -> None:
        groups = by_preprocessing(split, preprocessing)
        self._places = np.argsort(np.concatenate([chosen for chosen, _ in groups]))
        self._passes = [
            _batched(model, split.take(chosen), needed, device, memory_limit, ten_crop, once)
            for chosen, needed in groups
        ]

    def compute(self, advance: Callable[[int], None] = lambda images: None) -> Array:
        """An array of (crop, image, output)."""
        batches = []
        for batch in chain.from_iterable(each() for each in self._passes):
            batches.append(batch)
            advance(batch.shape[1])
        return np.concatenate(batches, axis=1)[:, self._places]


def _batched(
    model: Callable[[Tensor], Tensor],
    split: Split,
    preprocessing: Preprocessing,
    device: Device,
    memory_limit: int,
    ten_crop: bool,
    once: bool,
) -> Callable[[], Iterator[Array]]:
    """A function that goes through the split, and gives (crop, image, output) for each batch."""
    batch = max(1, min(_LARGEST_BATCH, _BATCH_PIXELS // prod(preprocessing.size), len(split)))
    batches = np.split(np.arange(len(split)), range(batch, len(split), batch))
    # A model of whole images gets them shifted, as magnifying them would change their scale.
    border = -(-min(preprocessing.stored) // 32) if ten_crop and preprocessing.crop == 1 else 0
    loader = BatchLoader(split, preprocessing, device, batch, memory_limit, border)

    def forward(x: Tensor) -> Tensor:
        with no_grad():
            return model(x).float()

    crops = preprocessing.crops(ten_crop)
    net = forward if once and len(batches) * len(crops) == 1 else compile(forward)
    return lambda: (
        np.stack([net(loader.gather(indices, crop)[0]).numpy().copy() for crop in crops])
        for indices in loader.load(batches)
    )


def shared_outputs(
    net: Any,
    split: Split,
    preprocessing: Preprocessing,
    device: Device,
    ranks: Ranks,
    memory_limit: int = BLOCK_BYTES,
) -> Callable[..., Array]:
    """`Outputs.compute`, with each rank doing its share."""
    count, padded = len(split), max(len(split), ranks.size)
    own = split.take(np.arange(padded)[ranks.share(padded)] % count)
    outputs = Outputs(net, own, preprocessing, device, memory_limit)
    return lambda *args: np.concatenate(ranks.gather(outputs.compute(*args)), axis=1)[:, :count]


def mean_log_probabilities(logits: Array) -> Array:
    """From logits of (opinion, image, class), the log of the opinions' mean probability."""
    if not np.isfinite(logits).all():
        raise FloatingPointError("The model gives NaN or infinite scores.")
    logits = logits.astype(np.float64)
    each = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
    return np.logaddexp.reduce(each, axis=0) - np.log(len(logits))


@dataclass(frozen=True)
class Evaluation:
    classes: Sequence[str]
    loss: float
    top5_accuracy: float
    confusion: Array  # [true class, predicted class]

    @classmethod
    def of(cls, log_probabilities: Array, split: Split) -> "Evaluation":
        assert split.labels is not None
        labels, classes = split.labels, len(split.classes)
        ranking = np.argsort(-log_probabilities, axis=1, kind="stable")[:, :5]
        pairs = np.bincount(labels * classes + ranking[:, 0], minlength=classes**2)
        loss = -log_probabilities[np.arange(len(labels)), labels].mean()
        top5 = (ranking == labels[:, None]).any(axis=1).mean()
        return cls(split.classes, float(loss), float(top5), pairs.reshape(classes, classes))

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())

    def per_class(self) -> list[dict[str, Any]]:
        """A figure that divides by zero, as the recall of a class with no images does, is NaN."""
        right, images, named = self.confusion.diagonal(), *map(self.confusion.sum, (1, 0))
        with np.errstate(invalid="ignore"):
            figures = images, right / named, right / images, 2 * right / (images + named)
        keys = "label", "images", "precision", "recall", "f1"
        rows = zip(self.classes, *(column.tolist() for column in figures), strict=True)
        return [dict(zip(keys, row, strict=True)) for row in rows]

    def summary(self) -> dict[str, Any]:
        return {
            "test_accuracy": self.accuracy,
            "top5_accuracy": self.top5_accuracy,
            "test_loss": self.loss,
            "test_images": int(self.confusion.sum()),
        }

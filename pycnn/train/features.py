"""A frozen model's features, computed once, so that its new head trains in seconds."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pycnn import nn
from pycnn.core.precision import precision
from pycnn.data import Split
from pycnn.data.images import Form, Images
from pycnn.data.loader import BatchLoader
from pycnn.data.preprocessing import Preprocessing
from pycnn.dtypes import Array
from pycnn.models.catalogue import HEAD_RECIPE
from pycnn.problems import Augment
from pycnn.problems.window import Pair
from pycnn.train.inference import shared_outputs
from pycnn.train.monitor import Monitor
from pycnn.train.order import order_for
from pycnn.train.ranks import Ranks
from pycnn.train.run import device_of
from pycnn.train.settings import Settings
from pycnn.train.step import TrainingStep


class Task(NamedTuple):
    """A net and its inputs. The first split is the one to train on."""

    net: Any
    splits: list[Split]
    preprocessing: Preprocessing
    augment: Augment


class Features(Images):
    """Each vector poses as an image of one pixel, on a scale that preprocessing leaves alone."""

    def __init__(self, vectors: Array) -> None:
        self._vectors = vectors

    def __len__(self) -> int:
        return len(self._vectors)

    @property
    def size(self) -> Pair:
        return 1, 1

    @property
    def channels(self) -> int:
        return self._vectors.shape[1]

    def read(self, rows: Array, form: Form) -> Array:
        return self._vectors[rows, None, None]

    def in_place_of(self, split: Split) -> Split:
        return replace(split, images=self, rows=np.arange(len(self)))


def head_task(task: Task, settings: Settings, ranks: Ranks, monitor: Monitor) -> Task:
    """The net's last layer, on what the layers before it make of each image."""
    body, head = task.net[:-1], task.net[-1]
    splits: list[Split] = []
    for split in task.splits:
        arithmetic = precision("float32" if splits else settings.precision)  # as `evaluate` scores
        with monitor.bar("Computing features", len(split) // ranks.size), arithmetic:
            outputs = shared_outputs(body, split, task.preprocessing, device_of(head), ranks)
            splits.append(Features(outputs(monitor.advance)[0]).in_place_of(split))
    preprocessing = Preprocessing.plain(splits[0], (1, 1), splits[0].images.channels)
    return Task(nn.Sequential(nn.Flatten(), head), splits, preprocessing, Augment())


def train_head_first(
    model: Any, split: Split, settings: Settings, ranks: Ranks, monitor: Monitor, memory_limit: int
) -> None:
    """Trains the head as `freeze` would. The gradients of a head that is still random would damage
    the layers before it."""
    own = settings.recipe
    monitor.say(f"Training the head alone for {own.head_epochs} epochs, and then all layers.")
    recipe = replace(
        HEAD_RECIPE,
        batch_size=max(HEAD_RECIPE.batch_size, ranks.size),
        epochs=own.head_epochs,
        balance=own.balance,
        label_smoothing=own.label_smoothing,
    )
    whole = Task(model.eval(), [split], settings.preprocessing, Augment())
    net, [features], preprocessing, augment = head_task(whole, settings, ranks, monitor)
    settings = replace(settings, recipe=recipe)
    order = order_for(net, features, settings, ranks)
    loader = BatchLoader(features, preprocessing, device_of(net), order.largest_batch, memory_limit)
    step = TrainingStep(net, loader, augment, settings, ranks)
    for number, indices in enumerate(loader.load(order.batches(0))):
        step.take(indices, recipe.rate(number, order.steps))

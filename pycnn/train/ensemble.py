"""Using finished runs: evaluating them on labelled data, and predicting for new images."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycnn.backends import Device
from pycnn.data import Dataset, Split
from pycnn.data.dataset import are_numbers
from pycnn.data.images import ArrayImages
from pycnn.data.sources import Source, as_dataset, read_inputs
from pycnn.dtypes import Array
from pycnn.files import replacing
from pycnn.problems import Shape
from pycnn.train.inference import Evaluation, Outputs, mean_log_probabilities
from pycnn.train.monitor import Monitor
from pycnn.train.run import Run

Runs = Run | str | Path | Sequence[Run | str | Path]


class Prediction(NamedTuple):
    input: str | int  # a file's path, or a row's number, counted from 1
    label: str
    probability: float


def evaluate(
    runs: Runs,
    data: Source | None = None,
    *,
    device: str | Device | None = None,
    ten_crop: bool = False,
    row_shape: Shape | None = None,
    progress: bool = True,
) -> Evaluation:
    """Scores the data's test part, or all of it if it has none. Several runs average their
    probabilities. By default the data is what the first run was trained on."""
    members, monitor = _open(runs, device), Monitor(progress)
    first = members[0]
    row_shape = row_shape or first.preprocessing.row_shape
    dataset = as_dataset(first.settings.data if data is None else data, row_shape, monitor.say)
    split = dataset.test or _unseen(dataset, members, monitor)
    if are_numbers(split.classes) and not any(map(str.isdigit, first.classes)):
        monitor.say(f"The labels are numbers, so 0 is taken to mean {first.classes[0]}, and so on.")
        split = split.named(first.classes)
    split = split.renumbered(first.classes)
    return Evaluation.of(_log_probabilities(members, split, ten_crop, monitor), split)


def predict(
    runs: Runs,
    inputs: str | Path | Sequence[str | Path] | Array,
    *,
    device: str | Device | None = None,
    ten_crop: bool = False,
    row_shape: Shape | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> list[Prediction]:
    """The likeliest class of each image in some files, folders and tables, or in an array.

    `out` is a CSV file to write them to, in the layout of a Kaggle submission.
    """
    members, monitor = _open(runs, device), Monitor(progress)
    row_shape = row_shape or members[0].preprocessing.row_shape
    groups: list[tuple[list[str] | None, Split]]
    if isinstance(inputs, np.ndarray):
        groups = [(None, Split.of(ArrayImages(inputs, "inputs", row_shape)))]
    else:
        paths = [inputs] if isinstance(inputs, str | Path) else inputs
        if out is not None and any(Path(out).resolve() == Path(each).resolve() for each in paths):
            raise ValueError(f"{out} is an input. Write the predictions to another file.")
        groups = list(read_inputs(paths, row_shape))
    predictions: list[Prediction] = []
    for names, split in groups:
        scores = _log_probabilities(members, split, ten_crop, monitor)
        numbers = range(len(predictions) + 1, len(predictions) + len(split) + 1)
        labels = [members[0].classes[label] for label in scores.argmax(axis=1)]
        predictions += map(Prediction, names or numbers, labels, np.exp(scores.max(1)).tolist())
    if out is not None:
        _write_csv(predictions, Path(out))
    return predictions


def _open(runs: Runs, device: str | Device | None) -> list[Run]:
    listed = [runs] if isinstance(runs, Run | str | Path) else runs
    members = [run if isinstance(run, Run) else Run.load(run, device) for run in listed]
    if not members:
        raise ValueError("Give at least one run.")
    for run in members:
        if run.classes != members[0].classes:
            raise ValueError(f"{members[0].path} and {run.path} have different classes.")
    return members


def _unseen(dataset: Dataset, runs: Sequence[Run], monitor: Monitor) -> Split:
    """Of data with no test part, the images that none of the runs was trained on."""
    split, fingerprint = dataset.train, dataset.fingerprint()
    unseen = np.ones(len(split), bool)
    for run in runs:
        if run.settings.fingerprint == fingerprint:
            unseen &= split.in_fold(run.settings.fold) if run.settings.fold else False
    if not unseen.any():
        monitor.say(f"All of {dataset.name} was trained on, so this score flatters the model.")
        return split
    if not unseen.all():
        monitor.say(f"Scoring the {unseen.sum()} images that were held out of training.")
    return split.take(unseen)


def _log_probabilities(
    runs: Sequence[Run], split: Split, ten_crop: bool, monitor: Monitor
) -> Array:
    logits = []
    with monitor.bar("Classifying", len(runs) * len(split)):
        for run in runs:
            model = run.model.eval()
            outputs = Outputs(model, split, run.preprocessing, run.device, ten_crop=ten_crop)
            logits.append(outputs.compute(monitor.advance))
    return mean_log_probabilities(np.concatenate(logits))


def _write_csv(predictions: Sequence[Prediction], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        rows = ((_as_text(str(each.input)), _as_text(each.label)) for each in predictions)
        csv.writer(file).writerows([("ImageId", "Label"), *rows])


def _as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if re.match(r"(?![+-]\d+\Z)\s*[=+\-@\t\r]", cell) else cell

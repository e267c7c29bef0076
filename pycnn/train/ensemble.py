"""Using finished runs: evaluating them on labelled data, and predicting for new images."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycnn.backends import Device
from pycnn.data import Dataset, Split
from pycnn.data.dataset import are_numbers
from pycnn.data.label_tables import PREDICTED
from pycnn.data.reading import Reading
from pycnn.data.sources import Source, as_dataset, read_array, read_inputs
from pycnn.dtypes import Array
from pycnn.files import replacing
from pycnn.garbage import collector_paused
from pycnn.problems import Shape
from pycnn.train.folder import RunFolder
from pycnn.train.inference import Evaluation, Outputs, mean_log_probabilities
from pycnn.train.migration import data_of
from pycnn.train.monitor import Monitor
from pycnn.train.run import Run, seen_by
from pycnn.train.seen import Seen, without

Runs = Run | str | Path | Sequence[Run | str | Path]


class _Likeliest(NamedTuple):
    input: str | int  # a file's path, or a row's number, counted from 1
    label: str
    probability: float


class Prediction(_Likeliest):
    top: list[tuple[str, float]]  # the `top_k` likeliest labels, with their probabilities

    @classmethod
    def of(cls, input: str | int, top: list[tuple[str, float]]) -> "Prediction":
        prediction = cls(input, *top[0])
        prediction.top = top
        return prediction


def evaluate(
    runs: Runs,
    data: Source | None = None,
    *,
    device: str | Device | None = None,
    ten_crop: bool = False,
    row_shape: Shape | None = None,
    progress: bool = True,
) -> Evaluation:
    """Scores the data's test part, or all of it if it has none, but no image that a run trained
    on. Several runs average their probabilities. By default the data is the first run's."""
    split, log_probabilities = scored(
        runs, data, device=device, ten_crop=ten_crop, row_shape=row_shape, progress=progress
    )
    return Evaluation.of(log_probabilities, split)


def scored(
    runs: Runs,
    data: Source | None = None,
    *,
    device: str | Device | None = None,
    ten_crop: bool = False,
    row_shape: Shape | None = None,
    progress: bool = True,
) -> tuple[Split, Array]:
    """The images that `evaluate` scores, and the log of each class's probability for each."""
    members, monitor = _open(runs, device), Monitor(progress)
    first = members[0]
    split = unseen(members, data, row_shape, monitor)
    if are_numbers(split.classes) and not any(map(str.isdigit, first.classes)):
        monitor.say(f"The labels are numbers, so 0 is taken to mean {first.classes[0]}, and so on.")
        split = split.named(first.classes)
    split = split.renumbered(first.classes)
    return split, _log_probabilities(members, split, ten_crop, monitor)


def predict(
    runs: Runs,
    inputs: str | Path | Sequence[str | Path] | Array,
    *,
    device: str | Device | None = None,
    ten_crop: bool = False,
    row_shape: Shape | None = None,
    top_k: int = 1,
    out: str | Path | None = None,
    progress: bool = True,
) -> list[Prediction]:
    """The likeliest classes of each image in some files, folders and tables, or in an array.

    `out` is a CSV file to write them to, in the layout of a Kaggle submission. With a `top_k`
    above 1, it also has the probabilities.
    """
    if top_k < 1:
        raise ValueError(f"top_k must be 1 or more, not {top_k}.")
    members, monitor = _open(runs, device), Monitor(progress)
    row_shape = row_shape or members[0].preprocessing.row_shape
    paths = [inputs] if isinstance(inputs, str | Path) else inputs
    if out is not None:
        for run in members:
            run.require_safe_output(out, *(() if isinstance(paths, np.ndarray) else paths))
    groups: list[tuple[list[str] | None, Split]]
    if isinstance(paths, np.ndarray):
        groups = [(None, read_array(paths, members[0].preprocessing, row_shape))]
    else:
        groups = list(read_inputs(paths, row_shape, say=monitor.say))
    predictions: list[Prediction] = []
    for names, split in groups:
        scores = _log_probabilities(members, split, ten_crop, monitor, once=True)
        numbers = range(len(predictions) + 1, len(predictions) + len(split) + 1)
        ranking = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
        labels = np.array(members[0].classes, object)[ranking].ravel().tolist()
        probabilities = np.exp(np.take_along_axis(scores, ranking, axis=1)).ravel().tolist()
        pairs = zip(labels, probabilities, strict=True)
        tops = map(list, zip(*[pairs] * ranking.shape[1], strict=True))
        with collector_paused():
            predictions += map(Prediction.of, names or numbers, tops)
    if out is not None:
        _write_csv(predictions, Path(out), min(top_k, len(members[0].classes)))
    return predictions


def _open(runs: Runs, device: str | Device | None) -> list[Run]:
    listed = [runs] if isinstance(runs, Run | str | Path) else runs
    members: list[Run] = []
    for run in listed:
        if isinstance(run, Run):
            members.append(run)
        else:
            folder = RunFolder(Path(run))
            members += (Run.load(each.path, device) for each in folder.folds or [folder])
    if not members:
        raise ValueError("Give at least one run.")
    for run in members:
        if run.classes != members[0].classes:
            raise ValueError(f"{members[0].path} and {run.path} have different classes.")
    return members


def unseen(
    runs: Sequence[Run], data: Source | None, row_shape: Shape | None, monitor: Monitor
) -> Split:
    """The images of the data, by default the first run's, that can test those runs."""
    dataset = _to_score(runs, data, row_shape, monitor)
    seen = Seen.union(run.seen or seen_by(run.settings, dataset, monitor.say) for run in runs)
    for part in filter(None, (dataset.test, dataset.val, dataset.train)):
        if split := seen.testable(part):
            if len(split) < len(part) or (dataset.test and part is not dataset.test):
                monitor.say(f"Scoring the {len(split)} images that were held out of training.")
            if not without(split, seen.validated):
                monitor.say("These images were used to validate, so the score may be too high.")
            return split
    raise ValueError(
        f"Every image of {dataset.name} was trained on, so none can test "
        f"{'these runs together' if runs[1:] else 'the run'}. Give --data with other images."
    )


def _to_score(
    runs: Sequence[Run], data: Source | None, row_shape: Shape | None, monitor: Monitor
) -> Dataset:
    """The training part, which takes longest to read, is left unread if the test part will do."""
    read = partial(data_of, runs[0].settings, data, row_shape)
    seen = Seen.union(run.seen or Seen() for run in runs)
    if all(run.seen for run in runs) and (data is not None or not len(seen.held_out)):
        with suppress(ValueError):  # raised again below, if it holds for all of the data
            dataset = read(lambda note: None, training=False)
            test = dataset.test if dataset.test and len(dataset.test.classes) > 1 else None
            if dataset.train or (test and without(seen.testable(test), seen.validated)):
                return as_dataset(dataset, Reading(), monitor.say)
    return read(monitor.say)


def _log_probabilities(
    runs: Sequence[Run], split: Split, ten_crop: bool, monitor: Monitor, once: bool = False
) -> Array:
    logits = []
    with monitor.bar("Classifying", len(runs) * len(split)):
        for run in runs:
            model = run.model.eval()
            options: dict[str, Any] = {"ten_crop": ten_crop, "once": once}
            outputs = Outputs(model, split, run.preprocessing, run.device, **options)
            logits.append(outputs.compute(monitor.advance))
    return mean_log_probabilities(np.concatenate(logits))


def _write_csv(predictions: Sequence[Prediction], path: Path, top_k: int) -> None:
    ranked = [f"{name}{n}" for n in range(2, top_k + 1) for name in ("Label", "Probability")]
    header = [*PREDICTED, *(["Probability", *ranked] if ranked else [])]
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as written,
        written.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        shown = cache(_as_text)
        for each in predictions:
            name = each.input if isinstance(each.input, int) else _as_text(each.input)
            if ranked:
                cells = (cell for label, p in each.top for cell in (shown(label), f"{p:.6g}"))
                writer.writerow([name, *cells])
            else:
                writer.writerow([name, shown(each.label)])


def _as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if re.match(r"(?![+-]\d+\Z)\s*[=+\-@\t\r]", cell) else cell

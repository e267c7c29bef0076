"""Cross-validation: a run for each fold of the training part."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from pycnn import nn
from pycnn.data import Fold
from pycnn.data.reading import Reading
from pycnn.data.sources import Source, as_dataset
from pycnn.train.fitting import RESUME_NEEDS_OUT, fit
from pycnn.train.folder import RunFolder
from pycnn.train.migration import data_of
from pycnn.train.monitor import Monitor
from pycnn.train.ranks import current_ranks
from pycnn.train.run import Run


def cross_validate(
    model: str | None = None,
    data: Source | None = None,
    folds: int = 5,
    *,
    out: str | Path | None = None,
    runs: str | Path | None = None,
    resume: bool = False,
    **options: Any,
) -> list[Run]:
    """Trains a model for each fold of the training part, in `out`/fold-N, and tests it on that
    fold. The data's own test part is left for `evaluate`. The options are those of `fit`."""
    if folds < 2:
        raise ValueError(f"Cross-validation needs at least 2 folds, not {folds}.")
    if isinstance(model, nn.Module):
        raise ValueError("Each fold needs a fresh model, so cross-validation takes a model's name.")
    ranks = current_ranks()
    with ranks.failing_together():
        say = Monitor(options.get("progress", True) and ranks.rank == 0).say
        if resume:
            if out is None:
                raise ValueError(RESUME_NEEDS_OUT)
            first, _ = RunFolder(Path(out)).fold(0).read()
            dataset = data_of(first, data, None, say)
        else:
            if out is not None:
                ranks.on_rank_zero(RunFolder(Path(out)).require_unused)
            dataset = as_dataset(data, Reading(options.get("row_shape")), say)
        dataset = replace(dataset, notes=())
        if out is None and runs is not None:
            out = ranks.on_rank_zero(lambda: RunFolder.numbered(Path(runs)).path)
    finished: list[Run] = []
    for index in range(folds):
        folder = None if out is None else RunFolder(Path(out)).fold(index)
        begun = bool(resume and folder and ranks.on_rank_zero(folder.description.exists))
        # The first fold settles what was left open, so that a resumed job trains the rest alike.
        settled = finished[0].settings.options if finished and not begun else {}
        chosen = {"model": model, **options, **settled, "fold": Fold(index, folds)}
        finished.append(
            fit(data=dataset, out=folder.path if folder else None, resume=begun, **chosen)
        )
    return finished


def summarise_folds(runs: list[Run]) -> dict[str, Any]:
    """The mean and the standard deviation of the folds' accuracies, and the work in all."""
    folds, accuracies = [run.summary() for run in runs], [run.test_accuracy for run in runs]
    return {
        **{key: folds[0][key] for key in ("model", "data", "device", "precision", "ranks")},
        **{key: sum(fold[key] for fold in folds) for key in ("steps", "train_seconds")},
        "out": runs[0].path and runs[0].path.parent,
        "test_accuracy": fmean(accuracies),
        "deviation": stdev(accuracies),
        "folds": folds,
    }

"""`fit` and `cross_validate`: from a model and some data to finished runs."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from pycnn import nn
from pycnn.backends import Device
from pycnn.core.precision import resolve_precision
from pycnn.core.random import manual_seed
from pycnn.data import Dataset, Fold, Split
from pycnn.data.loader import MEMORY_LIMIT
from pycnn.data.sources import Source, as_dataset
from pycnn.models.weights import Weights
from pycnn.saving import save
from pycnn.train.defaults import choose_settings
from pycnn.train.folder import RunFolder
from pycnn.train.monitor import Monitor
from pycnn.train.ranks import Ranks, current_ranks
from pycnn.train.run import Run, build_model, device_of
from pycnn.train.settings import OPTIONS, Settings
from pycnn.train.trainer import Trainer

_RESUME_NEEDS_OUT = "--resume needs --out, the folder of the run to go on with."


def fit(
    model: str | nn.Module | None = None,
    data: Source | None = None,
    *,
    device: str | Device | None = None,
    out: str | Path | None = None,
    runs: str | Path | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    memory_limit: int = MEMORY_LIMIT,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Trains a model, named or of one's own, and tests it. By default the data is `shapes`.

    The run is written to `out`, or else to a new folder in `runs`, or else nowhere. `options` are
    weights, freeze, precision, seed, image_size, row_shape and the fields of a `Recipe`; what is
    left out, or None, comes from the model's recipe, or from the run that is resumed. The
    precision is by default "auto": the fastest that the device has in hardware.
    """
    ranks = current_ranks()
    with ranks.failing_together(), ExitStack() as claim:
        monitor, given = Monitor(progress and ranks.rank == 0), _given(model, options)
        module = model if isinstance(model, nn.Module) else None
        target = ranks.device(device_of(module) if module is not None and not device else device)
        folder = None if out is None else RunFolder(Path(out))
        saved, results = ranks.on_rank_zero(lambda: _earlier_run(folder, resume, checkpoint_every))
        if resume and not saved:
            monitor.say(f"There is no run to resume in {out}, so one starts there.")
        asked = given.pop("precision", "auto")
        precision = ranks.on_rank_zero(lambda: _precision(asked, saved, target))
        settings, parts, weights = _prepare(module, data, given, saved, monitor)
        settings = replace(settings, precision=precision)
        if folder and results:
            monitor.say(f"The run in {folder.path} has already finished.")
            return Run.load(folder.path, target, module)

        net = _start_model(module, settings, weights).to(target)
        ranks.broadcast([] if module is None else net.state_dict().values())
        monitor.say(_describe(settings, parts, target, ranks))
        trainer = Trainer(net, parts, settings, ranks, monitor, memory_limit)
        if folder is None and runs is not None:
            folder = ranks.on_rank_zero(lambda: RunFolder.numbered(Path(runs)))
        writing = folder if ranks.rank == 0 else None
        if writing:
            claim.enter_context(writing.claimed(settings, resuming=saved is not None))
            monitor.say(f"Writing the run to {writing.path}")
        if folder and saved and folder.checkpoint.exists():
            trainer.resume(folder.checkpoint)
        results = trainer.train(writing.checkpoint if writing else None, checkpoint_every)
        if writing:
            save(net.state_dict(), writing.weights)
            writing.write(settings, results)
            if checkpoint_every is None:
                writing.checkpoint.unlink(missing_ok=True)
        return Run(
            net, settings, ranks.on_rank_zero(lambda: results), folder.path if folder else None
        )


def cross_validate(
    model: str | None = None,
    data: Source | None = None,
    folds: int = 5,
    *,
    out: str | Path | None = None,
    runs: str | Path | None = None,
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
        if out is None and options.get("resume"):
            raise ValueError(_RESUME_NEEDS_OUT)
        say = Monitor(options.get("progress", True) and ranks.rank == 0).say
        dataset = as_dataset(data, options.get("row_shape"), say)
        if out is None and runs is not None:
            out = ranks.on_rank_zero(lambda: RunFolder.numbered(Path(runs)).path)
    dataset = replace(dataset, notes=())
    return [
        fit(model, dataset, out=out and Path(out, f"fold-{n + 1}"), fold=Fold(n, folds), **options)
        for n in range(folds)
    ]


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


def _given(model: object, options: dict[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"fit has no option {min(unknown)!r}. It has {', '.join(sorted(OPTIONS))}.")
    if not isinstance(model, str | nn.Module | None):
        raise TypeError(f"fit takes a model's name or an nn.Module, not {type(model).__name__}.")
    given = {name: value for name, value in options.items() if value is not None}
    if "weights" in given:
        path = Path(given["weights"])
        given["weights"] = str(path.absolute() if path.exists() else given["weights"])
    return given | ({"model": model} if isinstance(model, str) else {})


def _earlier_run(
    folder: RunFolder | None, resume: bool, checkpoint_every: int | None
) -> tuple[Settings | None, dict[str, Any] | None]:
    """What there is to resume. A run that was killed before it wrote anything starts afresh."""
    if checkpoint_every is not None and checkpoint_every < 1:
        raise ValueError(f"checkpoint_every must be 1 or more, not {checkpoint_every}.")
    if folder is None and resume:
        raise ValueError(_RESUME_NEEDS_OUT)
    if folder and resume and folder.description.exists():
        return folder.read()
    if folder:
        folder.require_unused()
    return None, None


def _precision(asked: str, saved: Settings | None, device: Device) -> str:
    """What the device will really compute in. A resumed run keeps to its own where it can."""
    chosen = resolve_precision(asked, device)
    if saved is None:
        return chosen
    own = resolve_precision(saved.precision, device)
    if asked != "auto":
        replace(saved, precision=own).require_unchanged({"precision": chosen})
    return own


def _prepare(
    module: nn.Module | None,
    data: Source | None,
    given: dict[str, Any],
    saved: Settings | None,
    monitor: Monitor,
) -> tuple[Settings, tuple[Split, Split], Weights | None]:
    if saved:
        saved.require_unchanged(given)
        given = {"weights": saved.weights, "row_shape": saved.preprocessing.row_shape}
        data = saved.data if data is None else data
    dataset = as_dataset(data, given.get("row_shape"), monitor.say)
    if saved and saved.fingerprint != dataset.fingerprint():
        raise ValueError(f"{dataset.name} is not the data that this run began with, {saved.data}.")
    weights = Weights.open(given["weights"]) if given.get("weights") else None
    settings = saved or choose_settings(module, dataset, weights, given)
    return settings, _parts(dataset, settings, monitor), weights


def _parts(dataset: Dataset, settings: Settings, monitor: Monitor) -> tuple[Split, Split]:
    if fold := settings.fold:
        reason = (
            "As the data has no test part" if dataset.test is None else f"For fold {fold.held + 1}"
        )
        dataset = dataset.holding_out(fold)
        monitor.say(f"{reason}, 1 in {fold.shares} of the training images is held out to test on.")
    assert dataset.test is not None
    return dataset.train.renumbered(settings.classes), dataset.test.renumbered(settings.classes)


def _start_model(module: nn.Module | None, settings: Settings, weights: Weights | None) -> Any:
    if settings.freeze and not isinstance(module, nn.Sequential | None):
        raise ValueError(
            "freeze needs an nn.Sequential. Else call requires_grad_(False) on layers."
        )
    manual_seed(settings.seed)
    model = build_model(settings) if module is None else module
    if weights is not None:
        weights.load_into(model, keep_head=settings.keeps_head)
    return model


def _describe(settings: Settings, parts: tuple[Split, Split], device: Device, ranks: Ranks) -> str:
    shape = "x".join(map(str, (settings.preprocessing.channels, *settings.preprocessing.size)))
    where = f"{ranks.size} ranks of {device.type}" if ranks.size > 1 else device
    return (
        f"Training {settings.model or 'the model'} on {settings.data} "
        f"({where}, {settings.precision}): {len(parts[0])} training and {len(parts[1])} test "
        f"images of {shape}, in {len(settings.classes)} classes."
    )

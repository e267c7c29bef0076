"""`fit`: from a model and some data to a finished run."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from pycnn import nn
from pycnn.backends import Device
from pycnn.core.precision import resolve_precision, tensor_core_types
from pycnn.core.random import seeded
from pycnn.data import Dataset
from pycnn.data.loader import MEMORY_LIMIT
from pycnn.data.reading import Reading
from pycnn.data.sources import Source, as_dataset
from pycnn.models.weights import Weights
from pycnn.saving import load, save
from pycnn.train import defaults, migration
from pycnn.train.features import train_head_first
from pycnn.train.folder import RunFolder
from pycnn.train.interruption import deferred_signals
from pycnn.train.monitor import Monitor
from pycnn.train.parts import Parts, divide
from pycnn.train.ranks import Ranks, current_ranks
from pycnn.train.run import Run, build_model, device_of, seen_by
from pycnn.train.seen import Seen
from pycnn.train.settings import OPTIONS, Settings
from pycnn.train.trainer import Trainer

RESUME_NEEDS_OUT = "--resume needs --out, the folder of the run to go on with."


class _Start(NamedTuple):
    weights: Weights | None
    parent: Settings | None  # of the run that the weights come from
    seen: Seen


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
    with ranks.failing_together(), ExitStack() as stack:
        monitor, given = Monitor(progress and ranks.rank == 0), _given(model, options)
        module = model if isinstance(model, nn.Module) else None
        target = ranks.device(device or (None if module is None else _home(module, ranks)))
        folder = None if out is None else RunFolder(Path(out))
        saved, results = ranks.on_rank_zero(lambda: _earlier_run(folder, resume, checkpoint_every))
        asked = given.pop("precision", "auto")
        precision = ranks.on_rank_zero(lambda: _precision(asked, saved, target))
        dataset = _dataset(data, given, saved, monitor)
        if folder and results:
            monitor.say(f"The run in {folder.path} has already finished.")
            return Run.load(folder.path, target, module)
        if folder:
            folder.require_apart_from(dataset.name)
        given = saved.options if saved else given
        checkpoint = folder.checkpoint if folder and folder.checkpoint.exists() else None
        start = _start(module, given.get("weights"), checkpoint, dataset, monitor)
        settings, parts = _prepare(module, dataset, given, saved, start, monitor)
        unasked = asked == "auto" and not saved and precision != "float32"
        if unasked and module is not None and defaults.applies_function(module, settings):
            monitor.say("The model has a Function of its own, which may take only float32.")
            precision = "float32"
        settings = replace(settings, precision=precision)

        stack.enter_context(seeded(settings.seed))
        net = _start_model(module, settings, start.weights, target)
        ranks.broadcast([] if module is None else net.state_dict().values())
        for line in _describe(settings, parts, target, ranks):
            monitor.say(line)
        trainer = Trainer(net, parts, start.seen, settings, ranks, monitor, memory_limit)
        if folder is None and runs is not None:
            folder = ranks.on_rank_zero(lambda: RunFolder.numbered(Path(runs)))
        writing = folder if ranks.rank == 0 else None
        if writing:
            stack.enter_context(writing.claimed(settings, resuming=saved is not None))
            monitor.say(f"Writing the run to {writing.path}")
        # Among several ranks a signal cannot wait: the step would need those that it has ended.
        signals = stack.enter_context(deferred_signals(writing is not None and ranks.size == 1))
        if checkpoint:
            trainer.resume(checkpoint)
        elif settings.recipe.head_epochs:
            train_head_first(net, parts.train, settings, ranks, monitor, memory_limit)
        results = trainer.train(writing.checkpoint if writing else None, checkpoint_every, signals)
        if writing and results is None:
            whole = writing.path.parent if writing.is_fold(settings) else writing.path
            monitor.say(f"To go on: pycnn train --resume --out {quote(str(whole))}")
        elif writing:
            save(net.state_dict(), writing.weights, parts.seen.metadata())
            writing.write(settings, results)
            if checkpoint_every is None:
                writing.checkpoint.unlink(missing_ok=True)
    shared = ranks.on_rank_zero(lambda: results or {})
    return Run(net, settings, shared, folder.path if folder else None, parts.seen)


def _given(model: object, options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if (spelt := options.pop("optimizer", None)) is not None:
        if options.get("optimiser") not in (None, spelt):
            raise ValueError("optimizer and optimiser are one option, so give only one of them.")
        options["optimiser"] = spelt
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
    """The settings and the results of the run to resume."""
    if checkpoint_every is not None and checkpoint_every < 1:
        raise ValueError(f"checkpoint_every must be 1 or more, not {checkpoint_every}.")
    if folder is None and resume:
        raise ValueError(RESUME_NEEDS_OUT)
    if folder and resume:
        if not folder.description.exists():
            raise FileNotFoundError(
                f"There is no run to resume in {folder.path}. To start one, leave out --resume."
            )
        return folder.read()
    if folder:
        folder.require_unused()
    return None, None


def _home(module: nn.Module, ranks: Ranks) -> str | Device:
    """A module trains where it lies, but every rank builds it on the first GPU."""
    device = device_of(module)
    return "cuda" if ranks.size > 1 and device.name == "cuda:0" else device


def _precision(asked: str, saved: Settings | None, device: Device) -> str:
    """What the device will really compute in. A resumed run keeps to its own where it can, and
    may be given another where that would be off the tensor cores."""
    chosen = resolve_precision(asked, device)
    if saved is None:
        return chosen
    own = resolve_precision(saved.precision, device)
    if asked == "auto":
        return own
    if own == "float32" or own in tensor_core_types(device):
        replace(saved, precision=own).require_unchanged({"precision": chosen})
    return chosen


def _dataset(
    data: Source | None, given: dict[str, Any], saved: Settings | None, monitor: Monitor
) -> Dataset:
    if saved is None:
        dataset = as_dataset(data, Reading(given.get("row_shape")), monitor.say)
        defaults.require_classes(dataset)
        return dataset
    saved.require_unchanged(given)
    dataset = migration.data_of(saved, data, None, monitor.say)
    if saved.fingerprint != dataset.fingerprint() and not migration.recovered_parts(saved, dataset):
        raise ValueError(
            f"{dataset.name} is not the data that this run began with: its images, labels or class "
            "names differ. Put the data back, or start a new run."
        )
    return dataset


def _start(
    module: nn.Module | None,
    source: str | None,
    checkpoint: Path | None,
    dataset: Dataset,
    monitor: Monitor,
) -> _Start:
    # A checkpoint stands in for the starting weights, which may have gone or changed.
    if checkpoint and (seen := Seen.read(checkpoint)):
        return _Start(Weights(str(checkpoint), checkpoint, load(checkpoint)["model"]), None, seen)
    if not source:
        return _Start(None, None, Seen() if module is None or checkpoint else Seen.by(module))
    weights = Weights.open(source)
    parent, seen = RunFolder(weights.path.parent).settings(), Seen.read(weights.path)
    if parent and not seen:
        seen = seen_by(parent, dataset, monitor.say)
    return _Start(weights, parent, seen or Seen())


def _prepare(
    module: nn.Module | None,
    dataset: Dataset,
    given: dict[str, Any],
    saved: Settings | None,
    start: _Start,
    monitor: Monitor,
) -> tuple[Settings, Parts]:
    if saved and (old := migration.recovered_parts(saved, dataset)):
        parts = replace(old, seen=Seen.union([start.seen, old.seen]))
    else:
        validates = bool(given.get("keep_best") or given.get("patience"))
        parts = divide(dataset, given.get("fold"), validates, start.seen)
    for note in parts.notes:
        monitor.say(note)
    if saved is None:
        settings = defaults.choose_settings(
            module, dataset, parts, start.weights, start.parent, given
        )
    else:  # the data may have moved
        settings = replace(saved, data=dataset.name) if Path(dataset.name).exists() else saved
    return settings, parts.renumbered(settings.classes)


def _start_model(
    module: nn.Module | None, settings: Settings, weights: Weights | None, device: Device
) -> Any:
    if settings.freeze and not isinstance(module, nn.Sequential | None):
        raise ValueError(
            "freeze needs an nn.Sequential. Else call requires_grad_(False) on layers."
        )
    if settings.recipe.head_epochs and not defaults.ends_in_head(module):
        raise ValueError("head_epochs needs an nn.Sequential whose last layer is an nn.Linear.")
    model = build_model(settings, device) if module is None else module.to(device)
    if weights is not None:
        weights.load_into(model, keep_head=settings.keeps_head)
    return model


def _describe(settings: Settings, parts: Parts, device: Device, ranks: Ranks) -> list[str]:
    shape = "x".join(map(str, (settings.preprocessing.channels, *settings.preprocessing.size)))
    where = f"{ranks.size} ranks of {device.type}" if ranks.size > 1 else device
    *others, last = (f"{len(split)} {name}" for name, split in parts.by_name.items())
    lines = [
        f"Training {settings.model or 'the model'} on {settings.data} "
        f"({where}, {settings.precision}): {', '.join(others)} and {last} "
        f"images of {shape}, in {len(settings.classes)} classes.",
        *parts.table(),
    ]
    if settings.model and not settings.weights and defaults.are_few_photos(parts.train):
        lines.append("So few photos train better from --weights timm/resnet18.a1_in1k.")
    return lines

"""The training loop, with its history and its checkpoints."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from pycnn.core.random import get_rng_state, set_rng_state
from pycnn.data.loader import BatchLoader
from pycnn.saving import load, save
from pycnn.train.features import Task, head_task
from pycnn.train.inference import Evaluation, mean_log_probabilities, shared_outputs
from pycnn.train.monitor import Monitor
from pycnn.train.order import batch_norms, order_for
from pycnn.train.parts import Parts
from pycnn.train.ranks import Ranks
from pycnn.train.run import device_of
from pycnn.train.seen import Seen
from pycnn.train.settings import Settings
from pycnn.train.step import Tally, TrainingStep
from pycnn.train.stopping import Best

_CHECKPOINT_SECONDS = 30
_MAX_CHECKS = 30  # a run of very many epochs is not scored after each, unless it may stop early


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # of training alone, without scoring and checkpoints
    tallied_from: int = 0  # the step at which the tally was last cleared
    tallied_images: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    def __init__(
        self,
        model: Any,
        parts: Parts,
        seen_before: Seen,
        settings: Settings,
        ranks: Ranks,
        monitor: Monitor,
        memory_limit: int,
    ) -> None:
        self._model, self._settings, self._ranks, self._monitor = model, settings, ranks, monitor
        self._device, self._seen_before = device_of(model), seen_before
        self._learning = model[-1] if settings.freeze else model
        if settings.freeze:
            model[:-1].requires_grad_(False)
        # Progress is measured on the first of these.
        self._scored = {"val": parts.val, "test": parts.test} if parts.val else {"test": parts.test}
        splits = [parts.train, *self._scored.values()]
        task = Task(model.eval(), splits, settings.preprocessing, settings.augment)
        if settings.features_are_fixed:
            task = head_task(task, settings, ranks, monitor)
        net, (train, *others), preprocessing, augment = task
        self._order = order_for(net, train, settings, ranks)
        largest = self._order.largest_batch
        with monitor.bar("Reading images", 2):
            self._loader = BatchLoader(train, preprocessing, self._device, largest, memory_limit)
            monitor.advance()
            self._outputs = {
                name: shared_outputs(net, split, preprocessing, self._device, ranks, memory_limit)
                for name, split in zip(self._scored, others, strict=True)
            }
        self._step = TrainingStep(net, self._loader, augment, settings, ranks)
        self._best = Best(self._learning, settings.recipe)
        self._progress = Progress()
        self._checkpoint: Path | None = None
        self._started = 0.0

    def resume(self, checkpoint: Path) -> None:
        state = load(checkpoint)
        try:
            self._model.load_state_dict(state["model"])
            self._step.load_state_dict(state["step"])
            set_rng_state(state["generator"], self._device)
            self._progress = Progress(**state["progress"])
            self._best.state = state.get("best", {})
            if hasattr(self._device, "tuner"):
                self._device.tuner.restore(state["plans"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{checkpoint} is not a checkpoint of this run: {error}") from error
        self._monitor.say(f"Resuming after step {self._progress.step}.")

    def train(
        self, checkpoint: Path | None, every: int | None, signals: Sequence[int]
    ) -> dict[str, Any] | None:
        """Runs the remaining steps, and gives the results. If a signal comes, it saves instead."""
        order, progress, recipe = self._order, self._progress, self._settings.recipe
        self._checkpoint, total, epoch = checkpoint, order.steps, order.steps_per_epoch
        record_every = max(1, min(100, total // 100))
        check_every = epoch if recipe.patience else epoch * -(-total // (epoch * _MAX_CHECKS))
        self._learn()
        self._started = saved_at = time.perf_counter()
        batches = () if self._best.has_stalled else order.batches(progress.step)
        with self._monitor.bar("Training", total, progress.step):
            for indices in self._loader.load(batches):
                self._step.take(indices, recipe.rate(progress.step, total))
                progress.step += 1
                progress.tallied_images += len(indices)
                self._monitor.advance()
                if progress.step == total:
                    break
                to_check = min(-progress.step % check_every, total - progress.step)
                if to_check == 0:
                    self._check()
                elif min(progress.step - progress.tallied_from, to_check) >= record_every:
                    self._record()  # but none so near a check that its record would be noisy
                late = time.perf_counter() - saved_at > _CHECKPOINT_SECONDS
                if checkpoint and (progress.step % every == 0 if every else late):
                    self._save(checkpoint)
                    saved_at = time.perf_counter()
                if signals or self._best.has_stalled:
                    break
        if checkpoint and signals:
            self._save(checkpoint)
            self._monitor.say(f"Stopped after step {progress.step}.")
            return None
        return self._finish()

    def _finish(self) -> dict[str, Any]:
        progress, recipe, chosen = self._progress, self._settings.recipe, {}
        if self._best.has_stalled:
            self._monitor.say(f"Stopping early: {recipe.patience} epochs brought no improvement.")
        else:
            evaluation = self._check()
        if recipe.keep_best:
            chosen["best_step"] = self._best.restore()
            self._monitor.say(f"Keeping step {chosen['best_step']}, which validated best.")
        if "val" in self._scored:
            evaluation = self._score("test")
        self._model.eval()
        counts = evaluation.confusion
        return evaluation.summary() | {
            **chosen,
            "train_seconds": progress.seconds,
            "steps": progress.step,
            "device": str(self._device),
            "ranks": self._ranks.size,
            "history": progress.history,
            "confusion": np.column_stack([*counts.nonzero(), counts[counts > 0]]).tolist(),
        }

    def _learn(self) -> None:
        self._learning.train()
        for each in batch_norms(self._learning) if self._settings.recipe.freeze_norm else ():
            each.eval()

    def _record(self) -> dict[str, float]:
        progress, tally = self._progress, self._finite_tally()
        entry = {
            "step": progress.step,
            "epoch": progress.step / self._order.steps_per_epoch,
            "loss": tally.loss / progress.tallied_images,
            "accuracy": tally.right / progress.tallied_images,
        }
        progress.history.append(entry)
        progress.tallied_from, progress.tallied_images = progress.step, 0
        self._step.set_tally(Tally(0, 0, 0))
        self._monitor.retitle(f"Training, loss {entry['loss']:.4f}")
        return entry

    def _check(self) -> Evaluation:
        """Records the progress with a score."""
        entry, part = self._record(), next(iter(self._scored))
        with self._clock_stopped():
            evaluation = self._score(part)
            self._best.offer(evaluation, self._progress.step)
        entry |= {f"{part}_loss": evaluation.loss, f"{part}_accuracy": evaluation.accuracy}
        self._monitor.say(
            f"Epoch {entry['epoch']:.3g}, step {entry['step']}: loss {entry['loss']:.4f}, "
            f"{part} accuracy {evaluation.accuracy:.2%}"
        )
        return evaluation

    def _score(self, part: str) -> Evaluation:
        self._ranks.broadcast(self._model.buffers())
        self._learning.eval()
        logits = self._outputs[part]()
        self._learn()
        if not np.isfinite(logits).all():
            raise self._diverged(f"{part} scores are", self._progress.step)
        return Evaluation.of(mean_log_probabilities(logits), self._scored[part])

    def _save(self, checkpoint: Path) -> None:
        self._finite_tally()
        with self._clock_stopped():
            weights = self._model.state_dict()
            if not all(np.isfinite(each.numpy()).all() for each in weights.values()):
                raise self._diverged("weights are", self._progress.step)
            state = {
                "model": weights,
                "step": self._step.state_dict(),
                "generator": get_rng_state(self._device),
                "progress": asdict(self._progress),
                "best": self._best.state,
                "plans": self._device.tuner.choices if hasattr(self._device, "tuner") else {},
            }
            save(state, checkpoint, self._seen_before.metadata())

    def _finite_tally(self) -> Tally:
        tally = self._step.read_tally()
        if not isfinite(tally.loss):
            raise self._diverged("loss is", self._progress.tallied_from + tally.finite_steps + 1)
        return tally

    def _diverged(self, what: str, step: int) -> FloatingPointError:
        kept = self._checkpoint and self._checkpoint.exists()
        return FloatingPointError(
            f"The {what} NaN or infinite at step {step}, so training has stopped. Try a lower --lr"
            + (", or --precision float32." if self._settings.precision == "float16" else ".")
            + (f" The last good checkpoint is {self._checkpoint}." if kept else "")
        )

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._progress.seconds += time.perf_counter() - self._started
        yield
        self._started = time.perf_counter()

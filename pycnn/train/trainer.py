"""The training loop, with its history and its checkpoints."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from math import isfinite
from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np

from pycnn import nn
from pycnn.core.random import get_rng_state, set_rng_state
from pycnn.data import Split
from pycnn.data.loader import CHUNK_BYTES, BatchLoader
from pycnn.data.preprocessing import Preprocessing
from pycnn.dtypes import Array
from pycnn.problems import Augment
from pycnn.saving import load, save
from pycnn.train.features import Features
from pycnn.train.inference import Evaluation, Outputs, mean_log_probabilities
from pycnn.train.interruption import deferred_interrupt
from pycnn.train.monitor import Monitor
from pycnn.train.order import Order
from pycnn.train.ranks import Ranks
from pycnn.train.run import device_of
from pycnn.train.settings import Settings
from pycnn.train.step import Tally, TrainingStep

_CHECKPOINT_SECONDS = 30
_MAX_TESTS = 30  # a run of very many epochs is not tested after each


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # of training alone, without tests and checkpoints
    tallied_from: int = 0  # the step at which the tally was last cleared
    tallied_images: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    def __init__(
        self,
        model: Any,
        parts: tuple[Split, Split],
        settings: Settings,
        ranks: Ranks,
        monitor: Monitor,
        memory_limit: int,
    ) -> None:
        self._model, self._settings, self._ranks, self._monitor = model, settings, ranks, monitor
        self._device = device_of(model)
        (train, self._test), net = parts, model.eval()
        preprocessing, augment = settings.preprocessing, settings.augment
        self._learning = model[-1] if settings.freeze else model
        if settings.freeze:
            model[:-1].requires_grad_(False)
        if settings.features_are_fixed:
            train, self._test = self._features(train), self._features(self._test)
            preprocessing = Preprocessing.plain(train.images, (1, 1), train.images.channels)
            net, augment = nn.Sequential(nn.Flatten(), self._learning), Augment()
        self._order = _order(net, len(train), settings, ranks)
        largest = self._order.largest_batch
        with monitor.bar("Reading images", 2):
            self._loader = BatchLoader(train, preprocessing, self._device, largest, memory_limit)
            monitor.advance()
            self._test_outputs = self._outputs(net, self._test, preprocessing, memory_limit)
        self._step = TrainingStep(net, self._loader, augment, settings, ranks)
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
            if hasattr(self._device, "tuner"):
                self._device.tuner.restore(state["plans"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{checkpoint} is not a checkpoint of this run: {error}") from error
        self._monitor.say(f"Resuming after step {self._progress.step}.")

    def train(self, checkpoint: Path | None, every: int | None) -> dict[str, Any]:
        """Runs the remaining steps, and gives the results."""
        order, progress, recipe = self._order, self._progress, self._settings.recipe
        self._checkpoint, total = checkpoint, order.steps
        record_every = max(1, min(100, total // 100))
        test_every = order.steps_per_epoch * -(-total // (order.steps_per_epoch * _MAX_TESTS))
        self._learning.train()
        self._started = saved_at = time.perf_counter()
        # Among several ranks Ctrl-C cannot wait: the step would need those that it has ended.
        with (
            deferred_interrupt(checkpoint is not None and self._ranks.size == 1) as interrupted,
            self._monitor.bar("Training", total, progress.step),
        ):
            for indices in self._loader.load(order.batches(progress.step)):
                self._step.take(indices, recipe.rate(progress.step, total))
                progress.step += 1
                progress.tallied_images += len(indices)
                self._monitor.advance()
                if progress.step == total:
                    break
                to_test = min(-progress.step % test_every, total - progress.step)
                if to_test == 0:
                    self._record_with_test()
                elif min(progress.step - progress.tallied_from, to_test) >= record_every:
                    self._record()  # but none so near a test that its record would be noisy
                late = time.perf_counter() - saved_at > _CHECKPOINT_SECONDS
                if checkpoint and (progress.step % every == 0 if every else late):
                    self._save(checkpoint)
                    saved_at = time.perf_counter()
                if interrupted.is_set():
                    break
            if checkpoint and interrupted.is_set():
                self._save(checkpoint)
                self._monitor.say(
                    f"Stopped after step {progress.step}. "
                    f"To go on: pycnn train --resume --out {quote(str(checkpoint.parent))}"
                )
        evaluation = self._record_with_test()
        self._model.eval()
        counts = evaluation.confusion
        return evaluation.summary() | {
            "train_seconds": progress.seconds,
            "steps": total,
            "device": str(self._device),
            "ranks": self._ranks.size,
            "history": progress.history,
            "confusion": np.column_stack([*counts.nonzero(), counts[counts > 0]]).tolist(),
        }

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

    def _record_with_test(self) -> Evaluation:
        entry = self._record()
        with self._clock_stopped():
            self._ranks.broadcast(self._model.buffers())
            self._learning.eval()
            logits = self._test_outputs()
            self._learning.train()
            if not np.isfinite(logits).all():
                raise self._diverged("test scores are", self._progress.step)
            evaluation = Evaluation.of(mean_log_probabilities(logits), self._test)
        entry |= {"test_loss": evaluation.loss, "test_accuracy": evaluation.accuracy}
        self._monitor.say(
            f"Epoch {entry['epoch']:.3g}, step {entry['step']}: loss {entry['loss']:.4f}, "
            f"test accuracy {evaluation.accuracy:.2%}"
        )
        return evaluation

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
                "plans": self._device.tuner.choices if hasattr(self._device, "tuner") else {},
            }
            save(state, checkpoint)

    def _finite_tally(self) -> Tally:
        tally = self._step.read_tally()
        if not isfinite(tally.loss):
            raise self._diverged("loss is", self._progress.tallied_from + tally.finite_steps + 1)
        return tally

    def _diverged(self, what: str, step: int) -> FloatingPointError:
        kept = self._checkpoint and self._checkpoint.exists()
        return FloatingPointError(
            f"The {what} NaN or infinite at step {step}, so training has stopped. Try a lower --lr."
            + (f" The last good checkpoint is {self._checkpoint}." if kept else "")
        )

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        self._progress.seconds += time.perf_counter() - self._started
        yield
        self._started = time.perf_counter()

    def _outputs(
        self, net: Any, split: Split, preprocessing: Preprocessing, memory_limit: int = CHUNK_BYTES
    ) -> Callable[..., Array]:
        """A function that computes the net's outputs, each rank its share of them."""
        count, ranks = len(split), self._ranks
        own = split.take(
            np.arange(max(count, ranks.size))[ranks.share(max(count, ranks.size))] % count
        )
        outputs = Outputs(net, own, preprocessing, self._device, memory_limit)
        return lambda *args: np.concatenate(ranks.gather(outputs.compute(*args)), axis=1)[:, :count]

    def _features(self, split: Split) -> Split:
        with self._monitor.bar("Computing features", len(split) // self._ranks.size):
            outputs = self._outputs(self._model[:-1], split, self._settings.preprocessing)
            return Features(outputs(self._monitor.advance)[0]).in_place_of(split)


def _order(net: nn.Module, examples: int, settings: Settings, ranks: Ranks) -> Order:
    if (size := min(examples, settings.recipe.batch_size)) < ranks.size:
        raise ValueError(f"A batch of {size} cannot be shared by {ranks.size} ranks.")
    # Batch norm has no statistics for a single value.
    normalises = any(isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) for each in net.modules())
    return Order(examples, settings.recipe, settings.seed, ranks.size * (1 + normalises))

"""A trained model, with all that is needed to use it and to tell how it was made."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pycnn import nn
from pycnn.backends import Device, default_device, get_device
from pycnn.core.creation import tensor
from pycnn.core.random import seeded
from pycnn.core.tensor import Tensor
from pycnn.data import Dataset, Split
from pycnn.data.loader import BatchLoader
from pycnn.data.preprocessing import Preprocessing
from pycnn.data.sources import files_of, read_inputs
from pycnn.data.tree import File
from pycnn.dtypes import Array, float32
from pycnn.models import architecture
from pycnn.models.weights import Weights
from pycnn.train.folder import RunFolder, require_no_run_file
from pycnn.train.inference import by_preprocessing
from pycnn.train.migration import recovered_seen
from pycnn.train.seen import Seen
from pycnn.train.settings import Settings


@dataclass(frozen=True)
class Run:
    model: Any
    settings: Settings
    results: dict[str, Any]
    path: Path | None = None
    seen: Seen | None = None  # None for a run of format 1

    def __post_init__(self) -> None:
        if self.seen:
            self.seen.remember_for(self.model[-1] if self.settings.freeze else self.model)

    @classmethod
    def load(
        cls, path: str | Path, device: str | Device | None = None, model: nn.Module | None = None
    ) -> Self:
        """Opens a finished run. `model` is needed only if it trained a module of one's own."""
        folder = RunFolder.named(Path(path))
        settings, results = folder.read()
        if results is None:
            raise ValueError(f"This run has not finished: pycnn train --resume --out {folder.path}")
        target = get_device(device)
        with seeded(0):  # the weights that it is built with are not drawn from the user's generator
            model = build_model(settings, target) if model is None else model
        Weights.open(folder.weights).load_into(model, keep_head=True)
        return cls(
            model.to(target).eval(), settings, results, folder.path, Seen.read(folder.weights)
        )

    @property
    def device(self) -> Device:
        return device_of(self.model)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.settings.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.settings.preprocessing

    @property
    def test_accuracy(self) -> float:
        return self.results["test_accuracy"]

    @property
    def history(self) -> list[dict[str, float]]:
        """Each has step, epoch, loss and accuracy; some also val_loss and val_accuracy or, in a
        run with no validation part, test_loss and test_accuracy."""
        return self.results["history"]

    @property
    def confusion(self) -> Array:
        """The number of test images for each [true class, predicted class]."""
        matrix = np.zeros((len(self.classes),) * 2, np.int64)
        for true, predicted, count in self.results["confusion"]:
            matrix[true, predicted] = count
        return matrix

    def summary(self) -> dict[str, Any]:
        facts = {key: getattr(self.settings, key) for key in ("model", "data", "precision")}
        facts["out"] = self.path
        return facts | {k: v for k, v in self.results.items() if k not in ("history", "confusion")}

    def batch(self, paths: Sequence[str | Path]) -> Tensor:
        """The model's input for some image files, or for the rows of one table."""
        (_, split), *others = read_inputs(paths, self.preprocessing.row_shape)
        if others:
            raise ValueError("One batch is made of image files, or of one table.")
        return self.inputs(split)

    def inputs(self, split: Split) -> Tensor:
        """The model's input for all of a split, as one batch."""
        x = np.empty((len(split), self.preprocessing.channels, *self.preprocessing.size), float32)
        for chosen, needed in by_preprocessing(split, self.preprocessing):
            loader = BatchLoader(split.take(chosen), needed, self.device, len(chosen))
            [indices] = loader.load([np.arange(len(chosen))])
            x[chosen] = loader.gather(indices, needed.crops()[0])[0].numpy()
        return tensor(x, device=self.device)

    def require_safe_output(self, out: str | Path, *inputs: str | Path) -> None:
        """Refuses to let `out` replace a file of any run, this run's data, or an input."""
        require_no_run_file(Path(out))
        real = Path(out).resolve()
        if not real.is_file():
            return
        # A run may lie within its data's folder, and its pictures with it.
        is_picture = RunFolder(real.parent).description.exists() and _is_image(real)
        kept: dict[str, Iterable[Path]] = {
            "one of a run's own files": RunFolder(self.path).files if self.path else (),
            "an input": (file for each in inputs for file in _input_files(Path(each).expanduser())),
            "the weights that the run started from": [Path(self.settings.weights or "")],
            "part of the run's data": () if is_picture else files_of(self.settings.data),
        }
        for what, files in kept.items():
            if any(file.exists() and real.samefile(file) for file in files):
                raise ValueError(f"{out} is {what}. Choose another --out.")


def seen_by(settings: Settings, dataset: Dataset, say: Callable[[str], None]) -> Seen:
    """What a run with no list of its images has seen, with the runs that it descends from."""
    lists, sources = [recovered_seen(settings, dataset, say)], set()
    while settings.weights and settings.weights not in sources:
        sources.add(settings.weights)  # a run may have been moved to where its parent was
        parent = RunFolder.named(Path(settings.weights))
        if (earlier := parent.settings()) is None:
            break
        settings = earlier
        lists.append(recovered_seen(settings, dataset, say))
    return Seen.union(lists)


def _is_image(path: Path) -> bool:
    return File(path).kind == "image"


def _input_files(path: Path) -> Iterable[Path]:
    """In a folder of images only they are read, so earlier predictions there can be replaced."""
    files = list(files_of(path))
    return (path.is_dir() and list(filter(_is_image, files))) or [path, *files]


def build_model(settings: Settings, device: Device) -> Any:
    if settings.model is None:
        raise ValueError("This run trained a module that pycnn does not know: pass it as `model`.")
    preprocessing = settings.preprocessing
    sizes = preprocessing.channels, len(settings.classes), preprocessing.size
    with default_device(device):
        return architecture(settings.model).build(nn, *sizes)


def device_of(model: nn.Module) -> Device:
    for parameter in model.parameters():
        return parameter.device
    raise ValueError("The model has no parameters to train.")

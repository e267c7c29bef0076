"""A run's folder: its description, its weights and its checkpoint. Every write is atomic."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from pycnn.data.sources import files_of
from pycnn.files import replacing
from pycnn.models.weights import WEIGHTS_FILE
from pycnn.train import migration
from pycnn.train.settings import Settings

FORMAT = 2


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def numbered(cls, parent: Path) -> Self:
        """Makes a new folder in `parent`, named by the next number."""
        parent.mkdir(parents=True, exist_ok=True)
        last = max((int(name) for name in os.listdir(parent) if name.isdecimal()), default=0)
        for number in count(last + 1):
            with suppress(FileExistsError):
                (parent / str(number)).mkdir()
                break
        return cls(parent / str(number))

    @property
    def description(self) -> Path:
        return self.path / "run.json"

    @property
    def weights(self) -> Path:
        return self.path / WEIGHTS_FILE

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def files(self) -> tuple[Path, ...]:
        return self.description, self.weights, self.checkpoint

    @classmethod
    def named(cls, path: Path) -> Self:
        """A run is named by its folder or by its weights."""
        return cls(path.parent if path.name == WEIGHTS_FILE else path)

    def fold(self, index: int) -> Self:
        """The run of a fold, counted from 0, where this is the folder of a cross-validation."""
        return type(self)(self.path / f"fold-{index + 1}")

    def is_fold(self, settings: Settings) -> bool:
        return (
            settings.fold is not None and self.path.name == self.fold(settings.fold.held).path.name
        )

    def read(self) -> tuple[Settings, dict[str, Any] | None]:
        """The settings, and the results if the run has finished."""
        if not self.description.is_file():
            raise FileNotFoundError(f"{self.path} is not a run: it has no {self.description.name}.")
        try:
            content = json.loads(self.description.read_bytes())
            if content["format"] == 1:
                content["settings"] = migration.upgraded(content["settings"])
            elif content["format"] != FORMAT:
                raise ValueError(
                    f"its format is {content['format']!r}, and this pycnn reads 1 and {FORMAT}"
                )
            return Settings.from_json(content["settings"]), content["results"]
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.description} cannot be read: {cause}") from error

    def settings(self) -> Settings | None:
        return self.read()[0] if self.description.exists() else None

    def write(self, settings: Settings, results: dict[str, Any] | None = None) -> None:
        content = {"format": FORMAT, "settings": asdict(settings), "results": results}
        with replacing(self.description) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n")

    @property
    def folds(self) -> list[Self]:
        """Of the cross-validation in this folder, if it holds one."""
        first = self.fold(0).settings()
        return list(map(self.fold, range(first.fold.shares))) if first and first.fold else []

    def require_unused(self) -> None:
        if any(path.exists() for path in (*self.files, self.fold(0).description)):
            raise FileExistsError(
                f"{self.path} already holds a run. Choose another --out, or pass --resume."
            )

    def require_apart_from(self, data: str) -> None:
        """Readers skip a run's folder, so a run among the data would hide what lies there."""
        within = Path(data).resolve() in self.path.resolve().parents
        if within and not self.description.exists() and any(files_of(self.path)):
            raise ValueError(f"{self.path} holds part of the data. Choose another --out.")

    @contextmanager
    def claimed(self, settings: Settings, resuming: bool) -> Iterator[None]:
        """Keeps other processes out. The system drops the lock if this one is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"Another process is training in {self.path}.") from None
            if resuming:
                for leftover in self.path.glob(".*.safetensors.*.partial"):
                    leftover.unlink()
            else:
                self.require_unused()
            self.write(settings)
            yield
        finally:
            os.close(handle)


def require_no_run_file(out: Path) -> None:
    folder = RunFolder(out.resolve().parent)
    if folder.description.exists() and out.resolve() in folder.files:
        raise ValueError(f"{out} is one of a run's own files. Choose another output.")

"""The images that a model's weights have met, by content. The weights' file carries them."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from pycnn import nn
from pycnn.data import Split
from pycnn.dtypes import Array
from pycnn.saving import load_metadata

_DIGEST = np.dtype("<u8")
_PREFIX = "pycnn.images."


def _none() -> Array:
    return np.empty(0, _DIGEST)


@dataclass(frozen=True, eq=False)
class Seen:
    """Digests of images, by the part that they had."""

    trained: Array = field(default_factory=_none)
    validated: Array = field(default_factory=_none)
    held_out: Array = field(default_factory=_none)  # taken from a training part, to test on

    @classmethod
    def union(cls, members: Iterable["Seen"]) -> Self:
        parts = zip(*(vars(each).values() for each in members), strict=True)
        return cls(*(np.unique(np.concatenate(digests)) for digests in parts))

    @classmethod
    def read(cls, weights: Path) -> Self | None:
        """None if the file does not say."""
        metadata = load_metadata(weights)
        try:
            parts = {
                name: np.frombuffer(b64decode(metadata[_PREFIX + name], validate=True), _DIGEST)
                for name in vars(cls())
                if _PREFIX + name in metadata
            }
        except ValueError as error:
            raise ValueError(f"{weights}: its list of images is damaged: {error}") from error
        return cls(**parts) if parts else None

    @staticmethod
    def by(module: nn.Module) -> "Seen":
        """What a run's model has seen, unless its weights have since been replaced."""
        mark, seen = _MODELS.get(module, (None, Seen()))
        return seen if mark == _mark(module) else Seen()

    def remember_for(self, module: nn.Module) -> None:
        _MODELS[module] = _mark(module), self

    def metadata(self) -> dict[str, str]:
        return {
            _PREFIX + name: b64encode(digests.astype(_DIGEST).tobytes()).decode()
            for name, digests in vars(self).items()
        }

    def testable(self, split: Split) -> Split:
        """Without the images that were trained on; and, if any others remain, without those that
        were validated on."""
        untrained = without(split, self.trained)
        return without(untrained, self.validated) or untrained


_MODELS: WeakKeyDictionary[nn.Module, tuple[int, Seen]] = WeakKeyDictionary()


def _mark(module: nn.Module) -> int:
    *_, last = module.parameters()
    return hash(last.detach().numpy().tobytes())


def without(split: Split, digests: Array) -> Split:
    return split.take(~np.isin(split.digests, digests))

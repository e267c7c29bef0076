"""The images that a model's weights have met, by content. The weights' file carries them."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from pycnn import nn
from pycnn.data import Split
from pycnn.data.digests import digest, distinct
from pycnn.dtypes import Array
from pycnn.saving import load_metadata

_DIGEST = np.dtype("<u8")
_PREFIX = "pycnn.images."
_MARKED_VALUES = 4096  # of a layer's weights, by which it is known again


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
        return cls(*(distinct(np.concatenate(digests)) for digests in parts))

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
        """What was seen by the runs whose layers it has, whether as their model or as a copy. Its
        other layers are noted as having seen nothing, which holds until they change."""
        nothing, marks = Seen(), map(_mark, _matrices(module))
        return Seen.union({nothing, *(_BY_WEIGHTS.setdefault(mark, nothing) for mark in marks)})

    def remember_for(self, module: nn.Module) -> None:
        for weight in _matrices(module):
            if weight.requires_grad:
                _BY_WEIGHTS.setdefault(_mark(weight), self)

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


_BY_WEIGHTS: dict[int, Seen] = {}


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    """A bias may stay at zero, which tells of no run."""
    return [each for each in module.parameters() if each.ndim > 1]


def _mark(weight: nn.Parameter) -> int:
    values = weight.detach().numpy()
    return digest(values.flat[:: 1 + values.size // _MARKED_VALUES].tobytes())


def without(split: Split, digests: Array) -> Split:
    return split.take(~split.among(digests))

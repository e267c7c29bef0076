"""Runs of format 1, which kept a fingerprint of their data but no list of their images."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pycnn.data import Dataset, format1, load
from pycnn.train.parts import Parts
from pycnn.train.seen import Seen
from pycnn.train.settings import Settings

_MARK = "format-1:"  # of a fingerprint, which the data then has to match by the rule of format 1


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 2's settings. The defaults of its new fields train as format 1 did."""
    return settings | {"fingerprint": _MARK + settings["fingerprint"]}


def recovered_parts(settings: Settings, dataset: Dataset) -> Parts | None:
    """The parts as the run had them, or None if this is not its data."""
    before, _, fingerprint = settings.fingerprint.partition(_MARK)
    if before or fingerprint != format1.fingerprint(dataset):
        return None
    train, test = dataset.train, dataset.test
    seen = Seen(train.digests)
    if settings.fold:
        held = format1.in_fold(train, settings.fold)
        train, test = train.take(~held), train.take(held)
        seen = Seen(train.digests, held_out=test.digests)
    return Parts(train, None, seen.testable(test) or test, seen) if test else None


def recovered_seen(settings: Settings, dataset: Dataset, say: Callable[[str], None]) -> Seen:
    """What a run trained on, found from `dataset` or its own data, if either is as it was then."""
    own = Path(settings.data)
    is_own = own.exists() and own.resolve() == Path(dataset.name).resolve()
    parts = recovered_parts(settings, dataset)
    if parts is None and own.exists() and not is_own:
        with suppress(OSError, ValueError):
            parts = recovered_parts(settings, load(own, row_shape=settings.preprocessing.row_shape))
    if parts:
        return parts.seen
    if is_own and not dataset.test:
        raise ValueError(
            f"{own} has changed since a run with no list of its images trained on it, so the "
            "held-out ones cannot be found. Give data with a test part of new images."
        )
    say("The run has no list of its training images, so copies of them cannot be left out.")
    return Seen()

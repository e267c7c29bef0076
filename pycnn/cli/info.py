"""`pycnn info`"""

from collections.abc import Iterator
from typing import Any

from pycnn.cli.frame import DeviceOption, JsonOption, emit


def info(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Show the devices, versions and caches, and why CUDA is unavailable if it is."""
    from pycnn.bench.machine import survey

    facts = survey(device)
    emit(facts, as_json, *_outline(facts))


def _outline(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield f"{indent}{key}"
            yield from _outline(value, indent + "  ")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
            yield f"{indent}{key.replace('_', ' ')}: {text}"

"""Rows of results, and the figures that follow from them."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, Self

from pycnn.bench.cases import Case
from pycnn.bench.roofline import Roofline, useful_flops
from pycnn.bench.timing import Timing
from pycnn.files import replacing

# One implementation in one case, as it appears in JSON. Saved files call its name "contender".
Row = dict[str, Any]

_KERNEL_PASSES = ("forward", "dgrad", "wgrad")


class Failure(NamedTuple):
    name: str
    pass_name: str
    implementation: str
    reason: str

    @classmethod
    def of(cls, case: Case, implementation: str, reason: str) -> Self:
        return cls(case.name, case.pass_name, implementation, reason)

    def __str__(self) -> str:
        return f"{self.name} {self.pass_name}, {self.implementation}: {self.reason}"


def row_of(case: Case, implementation: str) -> Row:
    return {"name": case.name, "pass": case.pass_name, "contender": implementation}


def timed_row(case: Case, modes: dict[str, Timing], rates: bool = True) -> Row:
    """The figures of an implementation's fastest mode."""
    each = {mode: timing.seconds / case.burst for mode, timing in modes.items()}
    mode = min(each, key=each.__getitem__)
    row = {"seconds": each[mode], "spread": modes[mode].spread, "mode": mode, "modes": each}
    if case.problems and rates:
        row["tflops"] = sum(map(useful_flops, case.problems)) / each[mode] / 1e12
        row["gb_per_s"] = sum(problem.traffic for problem in case.problems) / each[mode] / 1e9
        row["cache"] = "cold" if case.cold else "warm"
    return row


def is_ours(row: Row) -> bool:
    return row["contender"].startswith("pycnn")


def add_ratios(rows: Sequence[Row], roofline: Roofline | None, saved: Iterable[Row]) -> None:
    """Gives the rows of one case their share of the roofline, and ours their speed-ups."""
    peers = {row["contender"]: row["seconds"] for row in rows if not is_ours(row)}
    before = {_identity(row): row["seconds"] for row in saved}
    for row in rows:
        if roofline and "tflops" in row:
            row["roofline"] = roofline.share(row["tflops"], row["gb_per_s"])
        if is_ours(row):
            earlier = {"saved": before[_identity(row)]} if _identity(row) in before else {}
            row["speedup"] = {who: each / row["seconds"] for who, each in (peers | earlier).items()}


def _identity(row: Row) -> tuple[str, str, str]:
    return row["name"], row["pass"], row["contender"]


def summarise(rows: Iterable[Row]) -> list[Row]:
    """The geometric mean and least of the speed-ups: by pass, and over a convolution's three."""
    groups: dict[tuple[str, str, str], list[tuple[float, str]]] = defaultdict(list)
    timed = [row for row in rows if row.get("speedup")]
    complete = {row["pass"] for row in timed} >= set(_KERNEL_PASSES)
    for row in timed:
        together = ["three passes"] if complete and row["pass"] in _KERNEL_PASSES else []
        for peer, ratio in row["speedup"].items():
            for group in (row["pass"], *together):
                groups[group, row["contender"], peer].append((ratio, row["name"]))
    return [
        {
            "pass": group,
            "contender": implementation,
            "peer": peer,
            "cases": len(ratios),
            "geometric_mean": geometric_mean(ratio for ratio, _ in ratios),
            "minimum": min(ratios)[0],
            "minimum_at": min(ratios)[1],
        }
        for (group, implementation, peer), ratios in groups.items()
    ]


def write_json(path: Path, report: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(report, indent=1, default=str) + "\n", encoding="utf-8")


def read_saved(path: Path, kind: str, precision: str) -> list[Row]:
    """The timed rows of an earlier run of the same benchmark."""
    try:
        report = json.loads(path.read_bytes())
        found = report["kind"], report["precision"]
        rows = [row for row in report["results"] if _identity(row) and row["seconds"] > 0]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a timed run of `pycnn bench --save`: {error!r}") from None
    if found != (kind, precision):
        raise ValueError(f"{path} holds {found[0]} in {found[1]}, not {kind} in {precision}.")
    return rows


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    flat = [dict(_flattened(row)) for row in rows]
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({key: None for row in flat for key in row}))
        writer.writeheader()
        writer.writerows(flat)


def _flattened(row: Row) -> Iterable[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items() if inner)
        else:
            yield key, value

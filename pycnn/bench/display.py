"""Results as text for the terminal, and as a roofline plot."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from pycnn.bench.results import Row

_MAX_WIDTH = 600


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def _speedups(ratios: dict[str, float]) -> str:
    return ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in ratios.items())


def _modes(seconds: dict[str, float]) -> str:
    ranked = sorted(seconds, key=seconds.__getitem__)
    slower = ", ".join(f"{mode} {duration(seconds[mode])}" for mode in ranked[1:])
    return f"{ranked[0]} ({slower})" if slower else ranked[0]


def _candidates(seconds: dict[str, float]) -> str:
    return ", ".join(f"{plan} {duration(each)}" for plan, each in seconds.items())


def _mebibytes(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"


# A row's key, with its heading and format. A column appears if any row has a value for it.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("case", str),
    "pass": ("pass", str),
    "contender": ("implementation", str),
    "seconds": ("median", duration),
    "spread": ("spread", "{:.0%}".format),
    "tflops": ("TFLOP/s", lambda value: f"{value:.3g}" if value else ""),
    "gb_per_s": ("GB/s", "{:.1f}".format),
    "roofline": ("roofline", "{:.0%}".format),
    "cache": ("cache", str),
    "speedup": ("speed-up", _speedups),
    "launches": ("launches", str),
    "longest_chain": ("longest chain", str),
    "bytes": ("bytes", "{:,}".format),
    "instructions": ("warp instructions", "{:,}".format),
    "mix": ("tensor-core", lambda mix: f"{mix.get('mma', 0) + mix.get('wgmma', 0):,}"),
    "bank_conflicts": ("bank conflicts", "{:,}".format),
    "global_sectors": ("sectors", "{:,}".format),
    "global_bytes_used": ("bytes used", "{:,}".format),
    "peak_bytes": ("peak above idle", _mebibytes),
    "peak_over_torch": ("of torch's", "{:.2f}x".format),
    "growth_bytes": ("growth", _mebibytes),
    "steps": ("over steps", str),
    "peer": ("against", str),
    "cases": ("cases", str),
    "geometric_mean": ("geometric mean", "{:.2f}x".format),
    "minimum": ("minimum", "{:.2f}x".format),
    "minimum_at": ("at", str),
    "modes": ("mode", _modes),
    "plan": ("plan", str),
    "candidates": ("as the tuner timed them", _candidates),
}
_WORDS = (
    "name",
    "pass",
    "contender",
    "speedup",
    "peer",
    "minimum_at",
    "modes",
    "plan",
    "candidates",
)


def table(rows: Sequence[Row]) -> str:
    """Rendered here, so that a narrow terminal or a pipe cuts no figure short."""
    cells = [
        {key: show(row[key]) for key, (_, show) in _COLUMNS.items() if key in row} for row in rows
    ]
    keys = [key for key in _COLUMNS if any(each.get(key) for each in cells)]
    grid = Table(box=None, pad_edge=False)
    for key in keys:
        grid.add_column(_COLUMNS[key][0], justify="left" if key in _WORDS else "right")
    for each in cells:
        grid.add_row(*(each.get(key, "") for key in keys))
    console = Console(width=_MAX_WIDTH, markup=False, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def paragraphs(report: dict[str, Any]) -> Iterator[str]:
    heading = f"{report['hardware'].get('name', '')} ({report['device']}), {report['precision']}"
    if roof := report["roofline"]:
        heading += f"; measured roofline {roof['tflops']:.3g} TFLOP/s, {roof['gb_per_s']:.0f} GB/s"
    yield heading
    yield table(report["results"])
    if len({row["name"] for row in report["results"]}) > 1 and report["summary"]:
        yield f"\n{table(report['summary'])}"
    yield from (f"Skipped {each}" for each in report["skipped"])
    yield from (f"FAILED {each}" for each in report["failures"])


def plot_roofline(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    roof = report["roofline"]
    rows = [row for row in report["results"] if row.get("tflops")]
    if not (roof and rows):
        raise ValueError("Nothing that was timed has a place under a measured roofline.")
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes = figure.subplots()
    intensities = [1e3 * row["tflops"] / row["gb_per_s"] for row in rows]
    ridge = 1e3 * roof["tflops"] / roof["gb_per_s"]
    span = np.array([min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2])
    label = f"measured roof: {roof['tflops']:.3g} TFLOP/s, {roof['gb_per_s']:.0f} GB/s"
    axes.loglog(span, np.minimum(span / ridge, 1) * roof["tflops"], color="0.3", label=label)
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for intensity, row in zip(intensities, rows, strict=True):
        # Winograd does less arithmetic than is counted, so the roof does not bound it.
        name = row["contender"] + ", Winograd" * ("winograd" in row.get("plan", ""))
        series[name].append((intensity, row["tflops"]))
    for name in sorted(series, key=lambda name: (not name.startswith("pycnn"), name)):
        marker = "^" if "Winograd" in name else "o" if name == "pycnn" else "x"
        axes.plot(*zip(*series[name], strict=True), marker, label=name)
    axes.set(
        title=f"{report['kind']} in {report['precision']} on {report['hardware'].get('name', '')}",
        xlabel="FLOP per byte",
        ylabel="TFLOP/s of the plain algorithm, less padding",
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    figure.savefig(path, dpi=130)

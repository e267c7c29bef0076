"""How many cores this process may keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path


def default_threads() -> int:
    """`OMP_NUM_THREADS`, which may list a number for each level of nesting; or else the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(asked) if asked.isdecimal() else 0) or usable_cores()


def usable_cores() -> int:
    """Those open to the process, or fewer if its container has a CPU quota."""
    is_linux = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if is_linux else os.cpu_count() or 1
    return min([cores, *map(ceil, cpu_quotas(Path("/")))])


def cpu_quotas(root: Path) -> Iterator[float]:
    """In cores, of the process's control groups and of all those above them."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            with suppress(OSError):  # a container sees only its own part of the tree
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():  # no limit is "max", or -1
                    yield int(quota) / int(period)

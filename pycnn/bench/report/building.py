"""Makes a copy of the checkout runnable. Its extension is built once for each state of its sources.

Python and the CUDA kernels need no build, so an edit to them costs none.
"""

import hashlib
import shutil
import sys
import sysconfig
from pathlib import Path

from pycnn.bench.report import running
from pycnn.bench.report.stages import Result, Stage
from pycnn.files import replacing

_PROJECT = ("CMakeLists.txt", "setup.py", "pyproject.toml", "README.md", "LICENSE")
_COMPILED = (
    "CMakeLists.txt",
    "setup.py",
    "kernels/bindings/*",
    "kernels/common/*",
    "kernels/cpu/*",
)
_EXTENSION = f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
_PIP = (sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index")


def build(checkout: Path, copy: Path, limit: float, environment: dict[str, str]) -> Result:
    """Once this has passed, `pycnn` can be imported from the folder `copy`."""
    for name in ("pycnn", "kernels"):
        shutil.copytree(
            checkout / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in _PROJECT:
        shutil.copy(checkout / name, copy)
    kept = checkout / "build" / "report" / _digest(copy) / _EXTENSION
    outcome: Result = {"status": "passed", "reason": "the last build still holds"}
    if not kept.exists():
        installed = copy / "installed"
        command = (*_PIP, "--no-compile", "--target", str(installed), str(copy))
        outcome = running.run(Stage("build", limit, command), copy, environment)
        if outcome["status"] != "passed":
            return outcome
        kept.parent.mkdir(parents=True, exist_ok=True)
        with replacing(kept) as partial:
            shutil.copy(installed / "pycnn" / _EXTENSION, partial)
    shutil.copy(kept, copy / "pycnn")
    return outcome


def _digest(root: Path) -> str:
    """Of contents, since copying a checkout to another machine changes the files' times."""
    files = sorted(path for pattern in _COMPILED for path in root.glob(pattern) if path.is_file())
    contents = [(path.name, path.read_bytes()) for path in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

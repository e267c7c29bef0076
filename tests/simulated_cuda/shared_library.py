"""Compiles the few lines of C++ that stand between native callers and Python."""

import atexit
import os
import shutil
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path


@cache
def build(name, source):
    """The path of a shared library, which lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="pycnn-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    options = "-shared", "-fPIC", f"-Wl,-soname,{name}", f"-I{sysconfig.get_path('include')}"
    command = os.environ.get("CXX", "c++"), *options, "-x", "c++", "-", "-o", folder / name
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder / name)

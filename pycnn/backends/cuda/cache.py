"""A disk cache that several processes can share, and whose loss only ever costs time."""

import gzip
import hashlib
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pycnn.files import replacing


def folder() -> Path:
    """PYCNN_CACHE_DIR, or else `pycnn` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("PYCNN_CACHE_DIR") or Path(home, "pycnn"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def path_of(kind: str, key: str) -> Path:
    return folder() / kind / f"{key}.json.gz"


def load(kind: str, key: str) -> Any:
    """The stored value, or None if it is missing or fails gzip's checksum."""
    with suppress(OSError, EOFError, zlib.error, ValueError):
        return json.loads(gzip.decompress(path_of(kind, key).read_bytes()))
    return None


def store(kind: str, key: str, value: Any) -> None:
    """Readers see the whole entry or none of it. A full or read-only disk stores nothing."""
    path = path_of(kind, key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(gzip.compress(json.dumps(value).encode(), compresslevel=1))

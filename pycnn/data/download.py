"""Public data sets by name, downloaded once into a cache and checked by SHA-256."""

import hashlib
import http.client
import os
import shutil
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pycnn.files import replacing


class Source(NamedTuple):
    url: str  # of the folder that has the files
    files: dict[str, str]  # each name, with its SHA-256
    classes: tuple[str, ...] = ()


def _idx_files(*digests: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    names = (f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds)
    return dict(zip(names, digests, strict=True))


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": Source(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz",
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
}


def fetch(name: str, say: Callable[[str], None]) -> Path:
    """The folder that has the data set's files. One that is missing or damaged is downloaded."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pycnn" / "data"
    folder = Path(os.environ.get("PYCNN_DATA_DIR") or default) / name
    source = SOURCES[name]
    for file, digest in source.files.items():
        path = folder / file
        if not (path.exists() and _sha256(path) == digest):
            say(f"Downloading {source.url}/{file} to {folder}")
            folder.mkdir(parents=True, exist_ok=True)
            _download(f"{source.url}/{file}", path, digest)
    return folder


def _download(url: str, path: Path, digest: str) -> None:
    with replacing(path) as partial:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, http.client.HTTPException) as error:
            raise OSError(
                f"Could not download {url}: {error}. Put the file in {path.parent}, or give the "
                "path of a folder that has the data."
            ) from error
        if (found := _sha256(partial)) != digest:
            raise ValueError(f"{url} has the checksum {found}, not {digest}. It was discarded.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

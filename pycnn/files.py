"""Writing a file so that a kill or a full disk leaves either the old one or the new one."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, whose content becomes that of `path` once the block has succeeded.

    Links, permissions and the owner stay. A pipe, a device or a file with several hard links cannot
    be swapped for another, so the finished content is copied into it.
    """
    old = path.stat() if path.exists() else None
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if old and (old.st_nlink > 1 or not path.is_file()):
        with tempfile.TemporaryDirectory() as folder:
            yield (finished := Path(folder, path.name))
            _copy_into(path, finished.read_bytes())
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        if old:  # before the writing, so that private content is never readable
            partial.touch(0o600)
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(PermissionError):  # only root may give a file away
                    os.chown(partial, *owner)
            shutil.copystat(target, partial)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # name the user's file
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def _copy_into(path: Path, content: bytes) -> None:
    if not path.is_file():
        path.write_bytes(content)
        return
    # The file grows first, so that a full disk is found while the old content is whole.
    old_size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(content[old_size:])
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("rb+") as file:
        file.write(content[:old_size])
        file.truncate(len(content))

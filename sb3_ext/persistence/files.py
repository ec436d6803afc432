"""Writing a file whole or not at all, and telling what a file is before it is loaded."""

import errno
import io
import json
import os
import pathlib
import shutil
import tempfile
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 2

File = str | pathlib.Path | io.BufferedIOBase


def require_known_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this sb3-ext reads up to {FORMAT_VERSION}; upgrade sb3-ext"
        )


@contextmanager
def atomic_write(path: File, suffix: str = "") -> Iterator[io.BufferedIOBase]:
    """Open a file whose contents reach ``path`` only once they are complete and on the disk.

    As in SB3, a path without a suffix gets ``suffix``, missing folders are made, a read-only file raises, and an open
    file, a pipe or a device is written as it is.
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = pathlib.Path(path)
    if suffix and not target.suffix:
        target = pathlib.Path(f"{target}.{suffix}")
    while suffix and target.is_dir():
        warnings.warn(f"Path '{target}' is a folder. Will save instead to {target}_2", stacklevel=3)
        target = pathlib.Path(f"{target}_2")
    if target.exists() and not target.is_file():
        with target.open("wb") as file:
            yield file
        return

    partial = _new_partial(target)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        partial.unlink()
        raise
    if target.exists():
        _supersede(target, partial)
    else:
        partial.replace(target.resolve())


def _new_partial(target: pathlib.Path) -> pathlib.Path:
    """An empty file with the target's permissions: beside it or, if its folder is read-only, among temporary files."""
    partial = target.resolve().with_name(f".{uuid.uuid4().hex}.partial")
    if not target.exists():
        partial.parent.mkdir(parents=True, exist_ok=True)
        return partial
    # Renaming would not ask whether the file may be written.
    target.open("ab").close()
    try:
        partial.touch()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        partial = pathlib.Path(tempfile.gettempdir(), partial.name)
        partial.touch()
    partial.chmod(target.stat().st_mode | 0o600)
    return partial


def _supersede(target: pathlib.Path, complete: pathlib.Path) -> None:
    """Give ``target`` the contents of ``complete``, which is deleted only once that has succeeded.

    A rename is atomic, but leaves hard links, open handles and the owner with the old file. Where those matter, the
    old file is rewritten under a hidden name while the new one stands in for it, and then gets its name back.
    """
    real, hidden = target.resolve(), complete.with_suffix(".old.partial")
    old, new = target.stat(), complete.stat()
    keeps_identity = (
        # An empty file is a placeholder, which another process may hold open.
        old.st_size == 0
        or (old.st_nlink, old.st_uid, old.st_gid) != (1, new.st_uid, new.st_gid)
        or any(file.path == str(real) for file in psutil.Process().open_files())
    )
    try:
        if keeps_identity:
            os.link(real, hidden)
        complete.replace(real)
    except OSError:
        # The name cannot be given to another file: its folder is read-only, say, or it is a mount point.
        _rewrite(target, complete)
        complete.unlink()
    else:
        if keeps_identity:
            _rewrite(hidden, real)
            hidden.replace(real)
    finally:
        with suppress(OSError):
            hidden.unlink()


def _rewrite(target: pathlib.Path, source: pathlib.Path) -> None:
    """The file grows first, so that a full disk is met while the old contents are still whole."""
    size = target.stat().st_size
    with source.open("rb") as new:
        try:
            with target.open("ab") as file:
                new.seek(size)
                shutil.copyfileobj(new, file)
        except BaseException:
            os.truncate(target, size)
            raise
        with target.open("r+b") as file:
            new.seek(0)
            shutil.copyfileobj(new, file)
            file.truncate()
            os.fsync(file.fileno())


def read_attributes(path: File) -> dict[str, Any]:
    """A saved model's attributes as plain JSON: nothing is unpickled."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved model ({error})") from error
    finally:
        if file is not path:
            file.close()

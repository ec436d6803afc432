"""Writing a file whole or not at all, and telling what a file is before it is loaded."""

import io
import json
import os
import pathlib
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 1

File = str | pathlib.Path | io.BufferedIOBase


def require_known_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this sb3-ext reads up to {FORMAT_VERSION}; upgrade sb3-ext"
        )


@contextmanager
def atomic_write(path: File, suffix: str = "") -> Iterator[io.BufferedIOBase]:
    """Open a file that takes the place of ``path`` only once it is complete and on the disk.

    As in SB3, a path without a suffix gets ``suffix``, missing folders are made, and an open file is used as it is.
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = pathlib.Path(path)
    if suffix and not target.suffix:
        target = pathlib.Path(f"{target}.{suffix}")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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

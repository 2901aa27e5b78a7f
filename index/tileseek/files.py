"""Atomic writes of files and directories, and cleanup after interrupted writes."""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from tileseek.errors import InvalidRequestError

_PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(target: Path, *, create_parents: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. On success, fsync it and rename it to `target`."""
    if create_parents:
        target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        for path in (*temporary_path.rglob("*"), temporary_path):
            _fsync_path(path)
        temporary_path.replace(target)
        _fsync_path(target.parent)
    finally:
        delete_path(temporary_path)


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, but raise on errors such as `PermissionError` instead of returning False."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def check_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InvalidRequestError(
            f"{directory} exists and is not an empty directory; use another path, or delete it."
        )


def delete_path(path: Path) -> None:
    """Delete a file or directory if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def delete_partials(target: Path) -> None:
    """Delete the temporary paths of interrupted writes to `target`. The caller must be its only writer."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.*{_PARTIAL_SUFFIX}"):
        delete_path(path)


def delete_unused(directory: Path, pattern: str, in_use: Container[str]) -> None:
    """Delete the entries that match the regex `pattern` and are not in `in_use`, and their temporary paths."""
    name_regex = re.compile(rf"{pattern}|\.{pattern}\..*{_PARTIAL_SUFFIX}")
    for path in directory.iterdir():
        if name_regex.fullmatch(path.name) and path.name not in in_use:
            delete_path(path)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

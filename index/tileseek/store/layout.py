"""The files in an index directory."""

import os
import sqlite3
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from tileseek.errors import InvalidRequestError, StoreError
from tileseek.files import path_exists
from tileseek.storage.local import INDEX_MARKER

DATABASE = INDEX_MARKER
CREDENTIALS = "credentials.txt"
BUNDLES, SEGMENTS, LOCKS = "bundles", "faiss", "locks"
POINTER, EDITIONS = "published.txt", "editions"
"""A published copy has these instead of DATABASE. The first line of POINTER names the current edition."""

_LOCK_POLL_SECONDS = 0.01
_READ_ONLY_HINT = (
    f". The directory is read-only, so it can only be searched, which needs {DATABASE}-wal and -shm in it."
)


def is_index(directory: Path | str) -> bool:
    """Whether `directory` is an index or a published copy."""
    directory = Path(directory)
    with translate_storage_errors(directory):
        return path_exists(directory / DATABASE) or path_exists(directory / POINTER)


def contains_only(directory: Path, names: Container[str]) -> bool:
    """Whether `directory` is absent, or has only `names`, hidden files and `lost+found`."""
    if not directory.exists():
        return True
    return directory.is_dir() and all(
        path.name in names or path.name.startswith(".") or path.name == "lost+found"
        for path in directory.iterdir()
    )


def check_can_create_index(directory: Path) -> None:
    """Refuse a directory with other files than those that an interrupted creation leaves."""
    if not contains_only(directory, {BUNDLES, SEGMENTS, LOCKS}):
        raise InvalidRequestError(f"{directory} is neither an index nor an empty directory; name another.")


def create_lock(directory: Path, name: str) -> FileLock:
    """A lock between processes and threads. Waiting for it can be interrupted by a signal."""
    (directory / LOCKS).mkdir(exist_ok=True)
    return FileLock(directory / LOCKS / name, poll_interval=_LOCK_POLL_SECONDS)


@contextmanager
def translate_storage_errors(directory: Path) -> Iterator[None]:
    """Raise SQLite's and the file system's errors as `StoreError`, except those that indicate a bug."""
    try:
        yield
    except sqlite3.ProgrammingError, sqlite3.IntegrityError:
        raise
    except (sqlite3.DatabaseError, OSError) as error:
        is_read_only = not os.access(directory, os.W_OK) and (directory / DATABASE).is_file()
        raise StoreError(
            f"Cannot use the index {directory}: {error}{_READ_ONLY_HINT * is_read_only}"
        ) from error

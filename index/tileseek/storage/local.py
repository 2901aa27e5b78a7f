"""The local file system: recursive listing, symbolic links and mount points."""

# Path objects are too slow for 100,000 files.
# ruff: noqa: PTH114, PTH116, PTH118
import os
import re
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from tileseek.storage.base import FileInfo
from tileseek.storage.locations import iter_parents

INDEX_MARKER = "tileseek.sqlite"
"""A directory that contains this file is an index, and is not searched for imagery."""

_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs\d?|cifs|smb\w*|fuse\..*|fuse|9p|ceph|lustre|glusterfs|gpfs|beegfs|afs|autofs"
)
_MOUNT_TABLE = Path("/proc/self/mounts")
_MOUNT_CACHE_SECONDS = 60


def list_files(root: str, file_filter: Callable[[str], bool]) -> tuple[list[FileInfo], dict[str, OSError]]:
    """The files below `root` whose names pass `file_filter`, and the error of each path that could not be read.

    Each directory is visited once. Symbolic links come last, so that a directory keeps its real path if it can.
    """
    files: list[FileInfo] = []
    errors: dict[str, OSError] = {}
    pending, links, visited = [root], list[str](), set[tuple[int, int]]()
    real_root = os.path.join(os.path.realpath(root), "")
    while pending or links:
        path = pending.pop() if pending else links.pop()
        try:
            stat = os.stat(path)
            if (stat.st_dev, stat.st_ino) in visited:
                continue
            visited.add((stat.st_dev, stat.st_ino))
            directories = _scan_directory(path, file_filter, files, errors)
        except OSError as error:
            errors[path] = error
            continue
        for directory in sorted(directories, reverse=True):
            if not os.path.islink(directory):
                pending.append(directory)
            elif not real_root.startswith(os.path.join(os.path.realpath(directory), "")):
                links.append(directory)  # A link to a parent of `root` would add its siblings.
    return files, errors


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_mount_point(directory: str) -> str | None:
    """The mount point that contains `directory`, or None for the root file system."""
    return next(
        (parent for parent in iter_parents(os.path.realpath(directory)) if os.path.ismount(parent)), None
    )


def is_network_mount(mount_point: str) -> bool:
    """Reads only the mount table, so it cannot block on an unresponsive server."""
    return mount_point in _list_network_mounts(time.monotonic() // _MOUNT_CACHE_SECONDS)


@lru_cache(maxsize=1)
def _list_network_mounts(cache_period: float) -> frozenset[str]:
    try:
        rows = [line.split() for line in os.fsdecode(_MOUNT_TABLE.read_bytes()).splitlines()]
    except OSError:
        return frozenset()
    return frozenset(row[1].replace(r"\040", " ") for row in rows if _NETWORK_FILE_SYSTEM.fullmatch(row[2]))


def _scan_directory(
    path: str, file_filter: Callable[[str], bool], files: list[FileInfo], errors: dict[str, OSError]
) -> list[str]:
    """Append the directory's files to `files`, and return its subdirectories."""
    with os.scandir(path) as iterator:
        entries = {entry.name: entry for entry in iterator if not is_hidden(entry.name)}
    if INDEX_MARKER in entries:
        return []
    directories = []
    for name, entry in entries.items():
        try:
            if entry.is_dir():
                directories.append(entry.path)
            elif entry.is_file():
                if file_filter(name):
                    files.append(FileInfo.from_stat(entry.path, entry.stat()))
            elif entry.is_symlink():
                entry.stat()  # Raises for a dangling link, whose target may be on an unmounted drive.
        except OSError as error:
            if os.path.lexists(entry.path) or not isinstance(error, FileNotFoundError):
                errors[entry.path] = error
    return directories

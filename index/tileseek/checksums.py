"""SHA-256 checksums of the files in a directory, cached by file status so that loading need not read them."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tileseek.files import write_atomically

CACHE_FILE = ".checksums.json"

CacheMode = Literal["off", "read", "update"]
"""`off` hashes every file. The others trust a cached checksum while the file's inode, size, mtime and ctime match."""


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_checksums(directory: Path, names: Iterable[str], cache_mode: CacheMode) -> dict[str, str]:
    """The checksum of each file in `names`. Mode `update` also caches those that had to be computed."""
    cache = {} if cache_mode == "off" else _read_cache(directory)
    checksums, new_entries = {}, {}
    for name in names:
        entry, status = cache.get(name), _get_status(directory / name)
        if not isinstance(entry, list) or entry[:-1] != status:
            entry = new_entries[name] = [*status, compute_sha256(directory / name)]
        checksums[name] = str(entry[-1])
    if new_entries and cache_mode == "update":
        _write_cache(directory, cache | new_entries)
    return checksums


def cache_checksums(directory: Path, checksums: Mapping[str, str]) -> None:
    """Cache `checksums`, which the caller has just verified, under the current status of their files."""
    entries = {name: [*_get_status(directory / name), checksum] for name, checksum in checksums.items()}
    _write_cache(directory, _read_cache(directory) | entries)


def _get_status(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _read_cache(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / CACHE_FILE).read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _write_cache(directory: Path, entries: Mapping[str, Any]) -> None:
    """On a read-only directory this does nothing, and the files are hashed again at the next load."""
    with suppress(OSError), write_atomically(directory / CACHE_FILE, create_parents=False) as temporary:
        temporary.write_text(json.dumps(entries), encoding="utf-8")

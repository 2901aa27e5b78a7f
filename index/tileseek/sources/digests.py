"""Content digests of a source's local files, which identify it after a move or a copy."""

from collections.abc import Generator
from contextlib import suppress
from io import FileIO
from typing import Any

import xxhash

from tileseek.sources.listing import FileVersions
from tileseek.storage.locations import is_url, resolve_reference

Digests = dict[str, str]
"""By file reference."""

_CHUNK_BYTES = 1 << 20
_CHUNKS_PER_STEP = 256


def iter_digest_steps(location: str, files: FileVersions) -> Generator[list[Any], None, Digests]:
    """Return the digests of the readable local `files`. Yields an empty list as a heartbeat every 256 MB."""
    digests, chunk_count = {}, 0
    for reference, _ in files:
        if not is_url(path := resolve_reference(location, reference)):
            with suppress(OSError), FileIO(path) as file:
                hasher = xxhash.xxh3_128()
                while chunk := file.read(_CHUNK_BYTES):
                    hasher.update(chunk)
                    if (chunk_count := chunk_count + 1) % _CHUNKS_PER_STEP == 0:
                        yield []
                digests[reference] = hasher.hexdigest()
    return digests


def compute_digests(location: str, files: FileVersions) -> Digests:
    steps = iter_digest_steps(location, files)
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return Digests(stop.value)

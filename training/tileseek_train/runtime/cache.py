"""The cache directory, and a persistent cache for the preprocessing steps that run before training."""

import hashlib
import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from tileseek.errors import TrainingError
from tileseek_train.runtime.progress import create_progress_bar, map_with_prefetch

_BUSY_TIMEOUT_SECONDS = 600


def get_cache_directory() -> Path:
    """Return `TILESEEK_CACHE`, or `tileseek` in the user's cache directory."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TILESEEK_CACHE") or cache_home / "tileseek")


class StepCache:
    """A SQLite key-value store for the results of one preprocessing `step`.

    `cache_key_fields` holds everything except the key that the values depend on. Its hash is part of the file name.
    """

    def __init__(self, step: str, cache_key_fields: Any) -> None:
        digest = hashlib.sha256(json.dumps(cache_key_fields, sort_keys=True).encode()).hexdigest()[:16]
        self.path = get_cache_directory() / "training" / f"{step}-{digest}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._connections: dict[int, sqlite3.Connection] = {}
        self._lock = threading.Lock()
        self._execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB NOT NULL)")

    def __contains__(self, key: str) -> bool:
        return bool(self._execute("SELECT 1 FROM results WHERE key = ?", (key,)))

    def __getitem__(self, key: str) -> bytes:
        value: bytes = self._execute("SELECT value FROM results WHERE key = ?", (key,))[0][0]
        return value

    def populate[Job](
        self,
        description: str,
        jobs: Sequence[Job],
        process_batch: Callable[[Sequence[Job]], Mapping[str, bytes]],
        batch_size: int,
        thread_count: int = 1,
    ) -> None:
        """Call `process_batch` on each batch of `jobs`, and commit its results, so that a killed step can resume."""
        with create_progress_bar(description, len(jobs), "") as bar:
            batches = batched(jobs, batch_size, strict=False)
            for results in (
                map_with_prefetch(process_batch, batches, thread_count)
                if thread_count > 1
                else map(process_batch, batches)
            ):
                self._execute("INSERT OR IGNORE INTO results VALUES (?, ?)", *results.items())
                bar.update(min(batch_size, len(jobs) - bar.n))

    def find_missing_keys(self, keys: Iterable[str]) -> list[str]:
        return [key for key in dict.fromkeys(keys) if key not in self]

    def _get_connection(self) -> sqlite3.Connection:
        """Return the current process's connection. A SQLite connection must not be used across a fork."""
        if (pid := os.getpid()) not in self._connections:
            self._connections[pid] = sqlite3.connect(
                self.path, timeout=_BUSY_TIMEOUT_SECONDS, check_same_thread=False
            )
            weakref.finalize(self, self._connections[pid].close)
        return self._connections[pid]

    def _execute(self, statement: str, *rows: tuple[Any, ...]) -> list[Any]:
        try:
            with self._lock, self._get_connection() as database:
                return [result for row in rows or [()] for result in database.execute(statement, row)]
        except sqlite3.Error as error:
            raise TrainingError(
                f"Cannot use the cache {self.path} ({error}). Delete it, or set TILESEEK_CACHE to a directory "
                "on a local disk with free space."
            ) from error

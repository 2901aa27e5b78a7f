"""Encoding sources for a generation, in batches that the caller commits. Updates and migrations share it."""

import logging
import math
import random
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from tileseek.encoders.encoder import Encoder
from tileseek.errors import ImageError, StoreError
from tileseek.ingest.batching import EncodedSource, EncodeProgress, encode_sources
from tileseek.ingest.readers import SkipPredicate
from tileseek.ingest.report import OnProgress, Progress
from tileseek.storage.credentials import Credentials
from tileseek.store.database import Store
from tileseek.store.generations import Generation
from tileseek.store.sources import SourceMetadata, SourceVersion, StoredSource
from tileseek.store.transaction import Transaction
from tileseek.vector_index.builder import refresh_segments

EncodeFunction = Callable[
    [Sequence[SourceVersion], Credentials, Encoder, Path, SkipPredicate], Generator[EncodeProgress]
]

_log = logging.getLogger(__name__)

_COMMIT_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.2
_MIN_TILES_BETWEEN_REFRESHES = 20_000


class ReadySource(NamedTuple):
    """A completely encoded source."""

    version: SourceVersion
    metadata: SourceMetadata
    encoded: EncodedSource

    def write(self, transaction: Transaction, generation: Generation) -> None:
        transaction.write_source(
            generation.id, StoredSource(self.version, self.metadata), self.encoded.iter_tiles()
        )


class _StoredVersions:
    """The sources of a generation, as any writer has committed them up to a moment ago. Thread-safe."""

    def __init__(self, store: Store, generation: Generation) -> None:
        self._store, self._generation = store, generation
        self._sources: dict[str, StoredSource] = {}
        self._last_row_id, self._read_time = 0, -math.inf

    def contains(self, version: SourceVersion) -> bool:
        if (now := time.monotonic()) - self._read_time > _POLL_INTERVAL_SECONDS:
            self._read_time = now
            with self._store.begin_read() as transaction:
                self._sources |= transaction.sources.read_by_key(
                    self._generation.id, after_row_id=self._last_row_id
                )
                self._last_row_id = transaction.sources.get_last_row_id()
        return version.is_stored_in(self._sources)


@dataclass
class Pipeline:
    store: Store
    generation: Generation
    encoder: Encoder
    on_progress: OnProgress | None
    encode: EncodeFunction = encode_sources
    failures: dict[SourceVersion, ImageError] = field(default_factory=dict)

    def iter_batches(self, versions: Sequence[SourceVersion]) -> Generator[list[ReadySource]]:
        """Yield about one batch a second. The caller commits it before the next, and closes the generator."""
        if not versions:
            return
        ready: list[ReadySource] = []
        finished_count = tile_count = committed_tile_count = 0
        commit_time, refresh_threshold = time.monotonic(), _MIN_TILES_BETWEEN_REFRESHES
        store = self.store
        try:
            with (
                self._shuffle_if_locked(versions) as ordered,
                closing(
                    self.encode(
                        ordered,
                        store.read_credentials(),
                        self.encoder,
                        store.directory,
                        _StoredVersions(store, self.generation).contains,
                    )
                ) as events,
            ):
                for event in events:
                    ready += filter(None, map(self._accept_source, event.finished))
                    finished_count, tile_count = (
                        finished_count + len(event.finished),
                        tile_count + event.tile_count,
                    )
                    if ready and (
                        finished_count == len(versions)
                        or time.monotonic() - commit_time >= _COMMIT_INTERVAL_SECONDS
                    ):
                        yield ready
                        for source in ready:
                            committed_tile_count += source.metadata.tile_count
                            source.encoded.close()
                        ready, commit_time = [], time.monotonic()
                    if (
                        committed_tile_count >= refresh_threshold
                    ):  # Readers keep rows without a segment in memory.
                        refresh_segments(store, self.generation)
                        refresh_threshold = committed_tile_count + max(
                            _MIN_TILES_BETWEEN_REFRESHES, committed_tile_count // 4
                        )
                    if self.on_progress:
                        self.on_progress(Progress("sources", finished_count, len(versions), tile_count))
        except OSError as error:
            raise StoreError(f"Cannot write to the index {store.directory}: {error}") from error

    def _accept_source(self, source: EncodedSource) -> ReadySource | None:
        if isinstance(source.outcome, SourceMetadata):
            if not source.outcome.tile_count:
                _log.warning("%s contains no data, so it has no tiles", source.version.path.name)
            return ReadySource(source.version, source.outcome, source)
        if source.outcome is not None:
            self.failures[source.version] = source.outcome
        source.close()
        return None

    @contextmanager
    def _shuffle_if_locked(self, versions: Sequence[SourceVersion]) -> Iterator[Sequence[SourceVersion]]:
        """A run that overlaps another, as under cron, shuffles its sources, so that the two divide the work."""
        with ExitStack() as stack:
            try:
                stack.enter_context(
                    self.store.create_lock(f"sources-{self.generation.id}").acquire(blocking=False)
                )
            except Timeout:
                versions = random.sample(versions, len(versions))
            yield versions

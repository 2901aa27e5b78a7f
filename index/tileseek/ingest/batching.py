"""Encoding sources on this machine: tiles are batched across sources, and batches run in parallel."""

import pickle
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from tileseek.encoders.encoder import Encoder
from tileseek.errors import ImageError
from tileseek.imagery.tiling.grid import Tile
from tileseek.ingest.readers import ReadEvent, SkipPredicate, read_sources
from tileseek.storage.credentials import Credentials
from tileseek.store.embeddings import pack_embeddings
from tileseek.store.sources import SourceMetadata, SourceVersion
from tileseek.store.tiles import EncodedTile

_MAX_SPOOL_MEMORY_BYTES = 4 << 20


class EncodedSource:
    """Buffers a source's tiles until they are committed together; those of a large scene go to a temporary file."""

    def __init__(self, version: SourceVersion, temporary_directory: Path) -> None:
        self.version = version
        self.outcome: SourceMetadata | ImageError | None = None
        """None if the source was skipped."""
        self._spool = SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES, dir=str(temporary_directory))  # noqa: SIM115
        self._tile_count = 0

    def add_tile(self, tile: EncodedTile) -> None:
        pickle.dump(tile, self._spool)
        self._tile_count += 1

    def iter_tiles(self) -> Iterator[EncodedTile]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self._tile_count))

    def close(self) -> None:
        self._spool.close()


class EncodeProgress(NamedTuple):
    tile_count: int
    """Encoded since the previous event."""
    finished: list[EncodedSource]


@dataclass
class TileBatch:
    tiles: list[tuple[EncodedSource, Tile]] = field(default_factory=list)
    finished: list[EncodedSource] = field(default_factory=list)
    """The sources that are complete once this batch is encoded."""


def encode_sources(
    versions: Sequence[SourceVersion],
    credentials: Credentials,
    encoder: Encoder,
    temporary_directory: Path,
    should_skip: SkipPredicate,
) -> Generator[EncodeProgress]:
    """Yield one event for each batch, and an empty one after 0.2 s without input, so that the caller can commit."""

    def encode_batch(batch: TileBatch) -> list[bytes]:
        if not batch.tiles:
            return []
        embeddings = encoder.encode_images(np.stack([tile.pixels for _, tile in batch.tiles]))
        return pack_embeddings(embeddings, encoder.manifest.local, "tiles", encoder.hubness)

    def collect_batch(batch: TileBatch, embeddings: Future[list[bytes]]) -> EncodeProgress:
        for (source, tile), embedding in zip(batch.tiles, embeddings.result(), strict=True):
            source.add_tile(
                EncodedTile(tile.window, tile.footprint.to_bytes() if tile.footprint else None, embedding)
            )
        return EncodeProgress(len(batch.tiles), batch.finished)

    running: deque[tuple[TileBatch, Future[list[bytes]]]] = deque()
    with (
        closing(read_sources(versions, credentials, encoder, should_skip)) as events,
        threadpool_limits(1, "blas"),
        ThreadPoolExecutor(encoder.worker_count, "tileseek-encoder") as pool,
    ):
        pool.submit(
            encoder.get_session, "image"
        )  # Loads while the readers start. `encode_batch` raises any failure.
        for batch in _iter_batches(events, encoder.batch_size, temporary_directory):
            running.append((batch, pool.submit(encode_batch, batch)))
            while running and (len(running) > 2 * encoder.worker_count or running[0][1].done()):
                yield collect_batch(*running.popleft())
        while running:
            yield collect_batch(*running.popleft())


def _iter_batches(
    events: Iterable[ReadEvent], batch_size: int, temporary_directory: Path
) -> Iterator[TileBatch]:
    unfinished: dict[str, EncodedSource] = {}
    batch = TileBatch()
    for event in events:
        if event is not None:
            version, message = event
            source = unfinished.get(version.key) or unfinished.setdefault(
                version.key, EncodedSource(version, temporary_directory)
            )
            if isinstance(message, list):
                batch.tiles += ((source, tile) for tile in message)
            else:
                source.outcome = message
                batch.finished.append(unfinished.pop(version.key))
        if event is None or max(len(batch.tiles), len(batch.finished)) >= batch_size:
            yield batch
            batch = TileBatch()
    yield batch

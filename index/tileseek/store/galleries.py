"""Queries that are the same for both galleries, tiles and captions."""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from tileseek.store.embeddings import Gallery
from tileseek.store.sql import IN_ARRAY, to_json_array
from tileseek.types import RowIds

_CHUNK_ROWS = 4096
# A unary + keeps SQLite from using an index on that column instead of the row id range.
_SCAN_QUERIES: dict[Gallery, str] = {
    "tiles": "SELECT tiles.id, vectors, footprint, IFNULL(acquired_start, acquired), IFNULL(acquired_end, acquired) "
    "FROM tiles CROSS JOIN sources ON sources.id = source "
    "WHERE tiles.generation = ? AND tiles.id > ? ORDER BY tiles.id",
    "captions": "SELECT id, vectors, NULL, NULL, NULL FROM captions WHERE +generation = ? AND id > ? ORDER BY id",
}


class GalleryChunk(NamedTuple):
    """One entry for each row."""

    row_ids: tuple[int, ...]
    embeddings: tuple[bytes, ...]
    footprints: tuple[bytes | None, ...]
    start_times: tuple[float | None, ...]
    end_times: tuple[float | None, ...]


class GalleryTable:
    def __init__(self, db: Connection, gallery: Gallery) -> None:
        self._db, self._gallery = db, gallery

    def count_rows(self, generation_id: int) -> int:
        if self._gallery == "tiles":
            query = "SELECT TOTAL(tiles) FROM sources WHERE generation = ?"
        else:
            query = "SELECT COUNT(*) FROM captions WHERE generation = ?"
        return int(self._db.execute(query, (generation_id,)).fetchone()[0])

    def count_rows_after(self, generation_id: int, row_id: int) -> int:
        query = f"SELECT COUNT(*) FROM {self._gallery} WHERE id > ? AND +generation = ?"
        return int(self._db.execute(query, (row_id, generation_id)).fetchone()[0])

    def get_last_row_id(self) -> int:
        """Of any generation; 0 if the table is empty."""
        return int(self._db.execute(f"SELECT IFNULL(MAX(id), 0) FROM {self._gallery}").fetchone()[0])

    def list_row_ids(self, generation_id: int) -> RowIds:
        # Through their sources, tiles are listed from an index, without reading their embeddings.
        is_tiles = self._gallery == "tiles"
        condition = (
            "source IN (SELECT id FROM sources WHERE generation = ?)" if is_tiles else "generation = ?"
        )
        cursor = self._db.execute(f"SELECT id FROM {self._gallery} WHERE {condition}", (generation_id,))
        return np.fromiter((row_id for (row_id,) in cursor), np.int64)

    def list_embedding_sizes(self, generation_id: int) -> list[int]:
        """The distinct sizes in bytes."""
        query = f"SELECT DISTINCT LENGTH(vectors) FROM {self._gallery} WHERE generation = ?"
        return [size for (size,) in self._db.execute(query, (generation_id,))]

    def read_embeddings(self, row_ids: Iterable[int]) -> dict[int, bytes]:
        """The packed embeddings of those `row_ids` that exist."""
        query = f"SELECT id, vectors FROM {self._gallery} WHERE id {IN_ARRAY}"
        return dict(self._db.execute(query, (to_json_array(row_ids),)))

    def iter_chunks(self, generation_id: int, after_row_id: int = 0) -> Iterator[GalleryChunk]:
        cursor = self._db.execute(_SCAN_QUERIES[self._gallery], (generation_id, after_row_id))
        while rows := cursor.fetchmany(_CHUNK_ROWS):
            yield GalleryChunk(*zip(*rows, strict=True))

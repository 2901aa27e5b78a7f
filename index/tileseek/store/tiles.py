"""The `tiles` table."""

import re
from collections.abc import Iterable, Iterator, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from tileseek.errors import NotFoundError
from tileseek.geo.footprint import Footprint
from tileseek.geo.window import Window
from tileseek.store.sources import JOIN_ROOTS, SOURCE_COLUMNS, StoredSource, parse_source
from tileseek.store.sql import IN_ARRAY, to_json_array

_TILE_ID = re.compile(r"([0-9a-f]{20})" + r"-([0-9]{1,10})" * 4)
_FROM_TILES = "FROM tiles JOIN sources ON sources.id = tiles.source"
_WINDOW = "col, row, tiles.width, tiles.height"
_SELECT_TILES = f"SELECT tiles.id, {_WINDOW}, footprint, {SOURCE_COLUMNS} {_FROM_TILES} {JOIN_ROOTS}"


class EncodedTile(NamedTuple):
    window: Window
    footprint: bytes | None
    embedding: bytes
    """As `pack_embeddings` returns it."""


class StoredTile(NamedTuple):
    row_id: int
    window: Window
    footprint: Footprint | None
    source: StoredSource

    @property
    def id(self) -> str:
        return "-".join([self.source.version.key, *map(str, self.window)])


class TileTable:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def insert(self, generation_id: int, source_row_id: int, tiles: Iterable[EncodedTile]) -> None:
        self._db.executemany(
            "INSERT INTO tiles (generation, source, col, row, width, height, footprint, vectors) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            ((generation_id, source_row_id, *tile.window, tile.footprint, tile.embedding) for tile in tiles),
        )

    def read_by_row_id(self, row_ids: Sequence[int]) -> Iterator[StoredTile]:
        """In the order of `row_ids`."""
        cursor = self._db.execute(f"{_SELECT_TILES} WHERE tiles.id {IN_ARRAY}", (to_json_array(row_ids),))
        rows = {row[0]: row for row in cursor}
        return (_parse_tile(rows[row_id]) for row_id in row_ids)

    def read_by_id(self, generation_id: int, tile_id: str) -> StoredTile:
        condition = f"sources.generation = ? AND key = ? AND ({_WINDOW}) = (?, ?, ?, ?)"
        if match := _TILE_ID.fullmatch(tile_id):
            key, *window = match.groups()
            cursor = self._db.execute(
                f"{_SELECT_TILES} WHERE {condition}", (generation_id, key, *map(int, window))
            )
            if row := cursor.fetchone():
                return _parse_tile(row)
        raise NotFoundError(f"The index has no tile with the id {tile_id[:80]!r}.")

    def iter_source_tiles(self, generation_id: int, key: str) -> Iterator[EncodedTile]:
        """In the order of their windows."""
        condition = "key = ? AND sources.generation = ?"
        query = f"SELECT {_WINDOW}, footprint, vectors {_FROM_TILES} WHERE {condition} ORDER BY {_WINDOW}"
        return (
            EncodedTile(Window(*row[:4]), *row[4:]) for row in self._db.execute(query, (key, generation_id))
        )


def _parse_tile(row: Sequence[Any]) -> StoredTile:
    row_id, col, top, width, height, footprint, *source = row
    return StoredTile(
        row_id,
        Window(col, top, width, height),
        footprint and Footprint.from_bytes(footprint),
        parse_source(source),
    )

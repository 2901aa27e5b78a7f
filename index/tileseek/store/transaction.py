"""A transaction: the only way in which other packages read and write the database."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

from tileseek.store.captions import CaptionTable
from tileseek.store.embeddings import Gallery
from tileseek.store.galleries import GalleryTable
from tileseek.store.generations import GenerationTable
from tileseek.store.roots import RootRegistry
from tileseek.store.segments import SegmentTable
from tileseek.store.sources import SourceTable, StoredSource
from tileseek.store.sql import connect, create_schema
from tileseek.store.tiles import EncodedTile, TileTable

_LIVE = "(SELECT id FROM generations WHERE role = 'live')"
_PUBLISHED_ROWS = {
    "generations": "role = 'live'",
    "roots": f"id IN (SELECT root FROM sources WHERE generation = {_LIVE})",
    "sources": f"generation = {_LIVE}",
    "tiles": f"+generation = {_LIVE}",
    "captions": f"generation = {_LIVE}",
    "bases": f"generation = {_LIVE}",
}


class Transaction:
    """From `Store.begin_read` or `Store.begin_write`. It sees one state of the index throughout."""

    def __init__(self, db: sqlite3.Connection, file_id: tuple[int, int] = (0, 0)) -> None:
        self._db = db
        self.file_id = file_id
        """The device and inode of the database file."""
        self.generations, self.segments = GenerationTable(db), SegmentTable(db)
        self.sources, self.tiles, self.captions = SourceTable(db), TileTable(db), CaptionTable(db)

    @cached_property
    def registry(self) -> RootRegistry:
        return RootRegistry(self._db)

    def get_gallery(self, gallery: Gallery) -> GalleryTable:
        return GalleryTable(self._db, gallery)

    def get_revision(self) -> tuple[str, int]:
        """The live generation's uid, and a number that increases with every change."""
        query = "SELECT (SELECT uid FROM generations WHERE role = 'live'), revision FROM state"
        uid, revision = self._db.execute(query).fetchone()
        return uid, revision

    def write_source(self, generation_id: int, source: StoredSource, tiles: Iterable[EncodedTile]) -> None:
        """Store a source and its tiles, replacing its earlier version."""
        self.tiles.insert(generation_id, self.sources.insert(generation_id, source), tiles)

    def export_live_generation(self, path: Path, bundle_name: str) -> None:
        """Write a new database with the live generation only: no selections, catalogs or deleted rows."""
        with closing(connect(path.absolute().as_uri())) as copy:
            create_schema(copy)
            copy.execute("BEGIN")
            copy.execute("UPDATE state SET revision = ?", self.get_revision()[1:])
            for table, condition in _PUBLISHED_ROWS.items():
                columns = [
                    row[1] for row in copy.execute(f"PRAGMA table_info({table})") if row[1] != "catalogs"
                ]
                rows = self._db.execute(f"SELECT {', '.join(columns)} FROM {table} WHERE {condition}")
                copy.executemany(
                    f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
                    rows,
                )
            copy.execute("UPDATE generations SET bundle = ?", (bundle_name,))
            copy.commit()

    def list_corrupt_pages(self) -> list[str]:
        return [text for (text,) in self._db.execute("PRAGMA integrity_check(5)") if text != "ok"]

    def iter_inconsistencies(self) -> Iterator[str]:
        """A message for each violation of the relations between tables."""
        if orphans := self._db.execute("PRAGMA foreign_key_check").fetchall():
            yield f"{len(orphans)} rows belong to a source or generation that does not exist."
        query = (
            "SELECT path FROM sources WHERE tiles != (SELECT COUNT(*) FROM tiles WHERE source = sources.id)"
        )
        for (path,) in self._db.execute(query):
            yield f"Tiles of {path} are lost; remove it and index it again."

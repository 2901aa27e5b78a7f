"""The `bases` table, which describes the FAISS segments on disk."""

from sqlite3 import Connection
from typing import NamedTuple

from tileseek.store.embeddings import Gallery


class SegmentRecord(NamedTuple):
    name: str
    """Of its directory."""
    kind: str
    """The FAISS factory string."""
    watermark: int
    """The last row id that it covers."""
    size: int
    trained_on: int
    """The gallery's size when its quantizers were trained."""
    checksum: str


_COLUMNS = ", ".join(SegmentRecord._fields)


class SegmentTable:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def read_record(self, generation_id: int, gallery: Gallery) -> SegmentRecord | None:
        query = f"SELECT {_COLUMNS} FROM bases WHERE generation = ? AND gallery = ?"
        row = self._db.execute(query, (generation_id, gallery)).fetchone()
        return SegmentRecord(*row) if row else None

    def list_names(self) -> set[str]:
        return {name for (name,) in self._db.execute("SELECT name FROM bases")}

    def write_record(self, generation_uid: str, gallery: Gallery, record: SegmentRecord) -> None:
        """Does nothing if the generation has been deleted."""
        values = "SELECT id, ?, ?, ?, ?, ?, ?, ? FROM generations WHERE uid = ?"
        query = f"REPLACE INTO bases (generation, gallery, {_COLUMNS}) {values}"
        self._db.execute(query, (gallery, *record, generation_uid))

"""The `captions` table."""

from collections.abc import Iterable
from sqlite3 import Connection

from tileseek.store.sql import IN_ARRAY, to_json_array


class CaptionTable:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def read_texts(self, generation_id: int) -> set[str]:
        return {
            text
            for (text,) in self._db.execute(
                "SELECT text FROM captions WHERE generation = ?", (generation_id,)
            )
        }

    def read_texts_by_row_id(self, row_ids: Iterable[int]) -> dict[int, str]:
        return dict(
            self._db.execute(f"SELECT id, text FROM captions WHERE id {IN_ARRAY}", (to_json_array(row_ids),))
        )

    def insert(self, generation_id: int, captions: Iterable[tuple[str, bytes]]) -> None:
        """`captions` are pairs of a text and its packed embedding."""
        rows = ((generation_id, text, embedding) for text, embedding in captions)
        self._db.executemany("INSERT INTO captions (generation, text, vectors) VALUES (?, ?, ?)", rows)

    def delete(self, generation_id: int, texts: Iterable[str]) -> None:
        query = f"DELETE FROM captions WHERE generation = ? AND text {IN_ARRAY}"
        self._db.execute(query, (generation_id, to_json_array(texts)))

"""Generations: the live encoding of the archive, the one that a migration is building, and the previous one."""

import uuid
from sqlite3 import Connection
from typing import Literal, NamedTuple

Role = Literal["live", "next", "previous"]


class Generation(NamedTuple):
    id: int
    bundle: str
    """The name of its bundle's directory."""
    uid: str
    """Differs between indexes, which `id` does not."""


class GenerationTable:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def get_by_role(self) -> dict[Role, Generation]:
        rows = self._db.execute("SELECT role, id, bundle, uid FROM generations WHERE role IS NOT NULL")
        return {role: Generation(*fields) for role, *fields in rows}

    def get_live(self) -> Generation:
        return self.get_by_role()["live"]

    def list_retired_ids(self) -> list[int]:
        return [row_id for (row_id,) in self._db.execute("SELECT id FROM generations WHERE role IS NULL")]

    def create(self, role: Role, bundle: str) -> Generation:
        """Any generation that had `role` is retired."""
        self.retire(role)
        uid = uuid.uuid4().hex
        query = "INSERT INTO generations (bundle, role, uid) VALUES (?, ?, ?) RETURNING id"
        return Generation(self._db.execute(query, (bundle, role, uid)).fetchone()[0], bundle, uid)

    def promote(self, generation: Generation) -> None:
        """Make `generation` live, and the live one previous."""
        self.retire("previous")  # If that is `generation` itself, it gets its new role below.
        self._db.execute("UPDATE generations SET role = 'previous' WHERE role = 'live'")
        self._db.execute("UPDATE generations SET role = 'live' WHERE id = ?", (generation.id,))

    def retire(self, role: Role) -> None:
        self._db.execute("UPDATE generations SET role = NULL WHERE role = ?", (role,))

    def delete(self, generation_id: int) -> None:
        """Delete a generation and its captions. Its sources must have been deleted."""
        self._db.execute("DELETE FROM captions WHERE generation = ?", (generation_id,))
        self._db.execute("DELETE FROM generations WHERE id = ?", (generation_id,))

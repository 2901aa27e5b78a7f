"""Applying the upgrade steps: in place, or to an in-memory overlay of a read-only index."""

import sqlite3
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from tileseek.encoders.bundle import Bundle
from tileseek.errors import ModelError, StoreError
from tileseek.storage.credentials import Credentials
from tileseek.store.credential_file import update_credentials
from tileseek.store.layout import BUNDLES, DATABASE
from tileseek.store.sql import connect, get_format
from tileseek.store.upgrades import format_2

_STEPS: dict[int, Callable[[sqlite3.Connection], list[str]]] = {2: format_2.upgrade_database}
"""The step that produces each format from the one before. It returns URLs to put in the credentials file.

A step runs inside a transaction, so a kill leaves the previous format. To serve read-only copies, it must not write
to `_BULK_TABLES`.
"""
FORMAT = max(_STEPS)

_BULK_TABLES = ("tiles", "captions")


def check_format(directory: Path, version: int) -> None:
    if version > FORMAT:
        raise StoreError(
            f"The index {directory} has format {version}, and this version reads up to {FORMAT}; upgrade tileseek."
        )
    if version < 1:
        raise StoreError(f"The index {directory} has no format version; {DATABASE} is damaged.")


def is_current_format(edition: Path) -> bool:
    """Whether a published database is readable and has `FORMAT`."""
    with (
        suppress(sqlite3.DatabaseError),
        closing(connect(f"{edition.absolute().as_uri()}?mode=ro&immutable=1")) as db,
    ):
        return get_format(db) == FORMAT
    return False


def upgrade_in_place(db: sqlite3.Connection, directory: Path) -> None:
    """Upgrade within the write transaction of `db`. The changes outside the database are idempotent."""
    update_credentials(directory, _apply_steps(db))
    for (name,) in db.execute("SELECT bundle FROM generations").fetchall():
        with suppress(ModelError):  # `verify` reports an incomplete bundle.
            bundle = Bundle.open(directory / BUNDLES / name)
            if not bundle.manifest.checksums:
                bundle.manifest.write(bundle.directory)


class Overlay:
    """An upgraded in-memory copy of every table but `_BULK_TABLES`, which are read from the original database."""

    def __init__(self, original_uri: str) -> None:
        self._uri, self._original_uri = f"file:/{uuid.uuid4().hex}?vfs=memdb", f"{original_uri}&vfs=unix"
        self._owner = db = self.connect()  # The memory is freed with the last connection.
        db.execute("BEGIN")
        for kind, name, table, statement in db.execute(
            "SELECT type, name, tbl_name, sql FROM original.sqlite_master"
        ).fetchall():
            if statement and table not in _BULK_TABLES and not name.startswith("sqlite_"):
                db.execute(statement)
                if kind == "table":
                    db.execute(f"INSERT INTO main.{name} SELECT * FROM original.{name}")
        db.execute(f"PRAGMA main.user_version = {db.execute('PRAGMA original.user_version').fetchone()[0]}")
        self.credentials = Credentials(_apply_steps(db))
        db.commit()
        db.execute("DETACH original")

    def connect(self) -> sqlite3.Connection:
        db = connect(self._uri)
        db.execute("ATTACH ? AS original", (self._original_uri,))
        return db

    def close(self) -> None:
        self._owner.close()

    @staticmethod
    def is_current(db: sqlite3.Connection) -> bool:
        """Whether the original is unchanged since the copy, as the transaction of `db` sees it."""
        query = "SELECT (SELECT revision FROM original.state) = (SELECT revision FROM main.state)"
        return bool(db.execute(query).fetchone()[0])


def _apply_steps(db: sqlite3.Connection) -> list[str]:
    signed_urls = []
    for version in range(get_format(db) + 1, FORMAT + 1):
        signed_urls += _STEPS[version](db)
        db.execute(f"PRAGMA main.user_version = {version}")
    return signed_urls

"""Helpers for the store's SQL."""

import json
import sqlite3
from collections.abc import Iterable
from importlib.resources import files

IN_ARRAY = "IN (SELECT value FROM json_each(?))"
"""Tests a column against any number of values, which are bound as `to_json_array(values)`."""


def to_json_array(values: Iterable[object]) -> str:
    return json.dumps(list(values))


def connect(uri: str, timeout: float = 60) -> sqlite3.Connection:
    """A connection in autocommit mode, usable from any thread. SQLite's wait for a lock ignores Ctrl-C."""
    return sqlite3.connect(uri, timeout=timeout, uri=True, isolation_level=None, check_same_thread=False)


def create_schema(db: sqlite3.Connection) -> None:
    """Create the tables in a new file that no other process has opened yet."""
    db.execute("PRAGMA journal_mode = OFF")
    db.executescript(files("tileseek.store").joinpath("schema.sql").read_text("utf-8"))


def get_format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])

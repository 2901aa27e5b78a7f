"""Write connections.

Before SQLite 3.51.3, 3.50.7 and 3.44.6, a checkpoint that overlaps another connection's write can corrupt a WAL
database. Only a write connection checkpoints: after a commit, on request, or when it closes. So each one holds the
`write` lock from before it opens until after it has closed, and readers are opened read-only.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tileseek.store.layout import DATABASE, create_lock
from tileseek.store.sql import connect

_BUSY_TIMEOUT_SECONDS = 0.2
_CHECKPOINT_TIMEOUT_MS = 2000
_VACUUM_PAGES = 4096


@contextmanager
def open_writer(directory: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{(directory / DATABASE).as_uri()}?mode=rw"
    with create_lock(directory, "write"), closing(connect(uri, _BUSY_TIMEOUT_SECONDS)) as db:
        yield db


@contextmanager
def run_transaction(db: sqlite3.Connection) -> Iterator[None]:
    """Commit on success, with a new revision if any row changed. Otherwise closing `db` rolls back."""
    _execute_when_unlocked(db, "BEGIN IMMEDIATE")
    yield
    if db.total_changes:
        db.execute("UPDATE state SET revision = revision + 1")
    db.commit()


def reclaim_space(directory: Path) -> None:
    """Return free pages to the file system, in steps that let other writers in, and truncate the WAL."""
    while True:
        with open_writer(directory) as db:
            if db.execute("SELECT needs_vacuum FROM state").fetchone()[0]:
                _execute_when_unlocked(db, "VACUUM")
                _execute_when_unlocked(db, "UPDATE state SET needs_vacuum = 0")
            if db.execute("PRAGMA freelist_count").fetchone()[0]:
                _execute_when_unlocked(db, f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
            else:
                # A long search postpones the truncation until the next run.
                db.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                return


def _execute_when_unlocked(db: sqlite3.Connection, statement: str) -> None:
    """Wait for another program's write lock in Python, where signals are handled."""
    while True:
        try:
            db.executescript(statement)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
        else:
            return

"""A pool of read-only connections that follows the database file when it is replaced."""

import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tileseek.errors import StoreError
from tileseek.storage.credentials import Credentials
from tileseek.store.layout import DATABASE, EDITIONS, POINTER
from tileseek.store.sql import connect, get_format
from tileseek.store.transaction import Transaction
from tileseek.store.upgrades.runner import FORMAT, Overlay, check_format, upgrade_in_place
from tileseek.store.writer import open_writer, reclaim_space, run_transaction

_log = logging.getLogger(__name__)


class _DatabaseFile(NamedTuple):
    path: Path
    is_published: bool
    file_id: tuple[int, int]
    mtime_ns: int
    """Detects a file that was overwritten in place. A checkpoint changes it too, which only costs a reconnection."""

    @property
    def uri(self) -> str:
        return f"{self.path.as_uri()}?mode=ro{'&immutable=1' * self.is_published}"


class _Reader(NamedTuple):
    file: _DatabaseFile
    db: sqlite3.Connection
    overlay: Overlay | None = None


class ReaderPool:
    """An index in an older format is upgraded in place if it is writable, and otherwise read through an overlay."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._database_path = directory, directory / DATABASE
        self._idle: list[_Reader] = []
        self._overlay: tuple[_DatabaseFile, Overlay] | None = None
        self._overlay_lock = threading.Lock()

    @contextmanager
    def begin_read(self) -> Iterator[Transaction]:
        reader = self._begin_on_current_file()
        try:
            yield Transaction(reader.db, reader.file.file_id)
        finally:
            reader.db.rollback()
            self._idle.append(reader)

    def get_overlay_credentials(self) -> Credentials:
        """The credentials that a read-only index in format 1 has in its database."""
        overlay = self._overlay
        return overlay[1].credentials if overlay else Credentials()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().db.close()
        self._discard_overlay(self._overlay[1] if self._overlay else None)

    def _begin_on_current_file(self) -> _Reader:
        while True:
            reader = self._acquire(self._locate_database())
            try:
                reader.db.execute("BEGIN")
                # This first read also fixes the transaction's snapshot.
                if Overlay.is_current(reader.db) if reader.overlay else get_format(reader.db) == FORMAT:
                    return reader
            except BaseException:
                reader.db.close()
                raise
            reader.db.close()
            self._discard_overlay(reader.overlay)

    def _locate_database(self) -> _DatabaseFile:
        path, is_published = self._database_path, False
        try:
            stat = path.stat()
        except FileNotFoundError, NotADirectoryError:
            try:
                edition = (self._directory / POINTER).read_text("utf-8").partition("\n")[0]
            except FileNotFoundError, NotADirectoryError:
                self.close()  # Frees the disk space of a deleted index.
                raise StoreError(
                    f"There is no index at {self._directory}. Make one: tileseek index SOURCE --index {self._directory}"
                ) from None
            path, is_published = self._directory / EDITIONS / edition, True
            stat = path.stat()
        return _DatabaseFile(path, is_published, (stat.st_dev, stat.st_ino), stat.st_mtime_ns)

    def _acquire(self, file: _DatabaseFile) -> _Reader:
        with suppress(IndexError):
            while (reader := self._idle.pop()).file != file:
                reader.db.close()
            return reader
        db = connect(file.uri)
        try:
            check_format(self._directory, version := get_format(db))
            if version == FORMAT or self._try_upgrade(file):
                self._discard_overlay(self._overlay[1] if self._overlay else None)
                return _Reader(file, db)
        except BaseException:
            db.close()
            raise
        db.close()
        with self._overlay_lock:
            if self._overlay is None or self._overlay[0] != file:
                previous, self._overlay = self._overlay, (file, Overlay(file.uri))
                if previous:
                    previous[1].close()
            return _Reader(file, self._overlay[1].connect(), self._overlay[1])

    def _try_upgrade(self, file: _DatabaseFile) -> bool:
        if file.is_published or not (os.access(self._directory, os.W_OK) and os.access(file.path, os.W_OK)):
            return False
        try:
            with open_writer(self._directory) as db, run_transaction(db):
                if get_format(db) < FORMAT:
                    _log.info("Upgrading the index %s to format %d", self._directory, FORMAT)
                    upgrade_in_place(db, self._directory)
        except (OSError, sqlite3.OperationalError) as error:
            _log.warning("Cannot upgrade the index %s, so it is opened read-only: %s", self._directory, error)
            return False
        with suppress(OSError, sqlite3.OperationalError):  # The next command that writes tries again.
            reclaim_space(self._directory)
        return True

    def _discard_overlay(self, overlay: Overlay | None) -> None:
        with self._overlay_lock:
            if overlay and self._overlay and self._overlay[1] is overlay:
                overlay.close()
                self._overlay = None

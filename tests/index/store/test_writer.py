import sqlite3

import pytest
from filelock import FileLock, Timeout

from tests.support.archives import write_archive
from tileseek import migrate_index, publish_index, remove_sources, update_index, verify_index


def test_a_connection_that_can_checkpoint_exists_only_under_the_write_lock(
    index_directory, archive, other_bundle, tmp_path, monkeypatch
):
    """Older SQLite versions can corrupt the database if a checkpoint overlaps another connection's write."""
    writers, connect = [], sqlite3.connect

    def assert_locked():
        with pytest.raises(Timeout):
            FileLock(index_directory / "locks/write").acquire(blocking=False)

    class Writer(sqlite3.Connection):
        def close(self):
            super().close()
            assert_locked()
            writers.remove(self)

    def connect_and_check(database, **options):
        if "tileseek.sqlite" not in database or "mode=ro" in database:
            return connect(database, **options)
        assert_locked()
        assert writers == []
        writers.append(connect(database, factory=Writer, **options))
        opened_uris.append(database)
        return writers[0]

    opened_uris = []
    monkeypatch.setattr(sqlite3, "connect", connect_and_check)
    write_archive(archive, 2, first=10)
    update_index(index_directory)
    migrate_index(index_directory, other_bundle)
    remove_sources(index_directory, "archive/0.png")
    publish_index(index_directory, tmp_path / "copy")
    assert verify_index(index_directory, rebuild=True) == []
    assert len(opened_uris) > 10
    assert writers == []
    assert (index_directory / "tileseek.sqlite-wal").stat().st_size < 1 << 20

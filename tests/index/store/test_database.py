"""Errors on opening an index."""

import pytest

from tests.support.archives import execute_sql
from tileseek import Index
from tileseek.errors import StoreError


def test_newer_format_is_rejected(index_directory):
    execute_sql(index_directory, "PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="upgrade tileseek"):
        Index.open(index_directory)


def test_inaccessible_index_is_not_reported_as_missing(tmp_path):
    (tmp_path / "index").symlink_to("index")  # Permissions would not stop root.
    with pytest.raises(StoreError, match=r"Cannot use the index .*symbolic links"):
        Index.open(tmp_path / "index")

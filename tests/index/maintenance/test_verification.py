"""Detection and repair of a corrupt index."""

import pytest

from tests.support.archives import (
    execute_sql,
    get_tile_ids,
)
from tileseek import verify_index


def test_verify_detects_and_rebuilds_a_corrupt_faiss_index(index_directory):
    before = get_tile_ids(index_directory)
    assert verify_index(index_directory) == []
    (file,) = index_directory.glob("faiss/tiles-*/index.faiss")
    file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    assert "missing or damaged" in verify_index(index_directory)[0]
    assert verify_index(index_directory, rebuild=True) == []
    assert get_tile_ids(index_directory) == before


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("DELETE FROM tiles WHERE id = 1", "are lost"),
        ("UPDATE tiles SET vectors = zeroblob(length(vectors)) WHERE id = 1", "damaged vectors"),
        ("UPDATE tiles SET vectors = zeroblob(6) WHERE id = 1", "wrong size"),
        ("UPDATE generations SET bundle = 'lost'", "not a bundle"),
    ],
)
def test_verify_detects_a_corrupt_store(index_directory, statement, message):
    execute_sql(index_directory, statement)
    assert message in " ".join(verify_index(index_directory))

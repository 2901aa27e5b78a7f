"""When the base segment is appended to, rebuilt and retrained."""

import numpy as np
import pytest

from tests.support.store import delete_sources_at, refresh_live_segments
from tests.support.synthetic_tiles import (
    SYNTHETIC_TILES,
    TILES_PER_SOURCE,
    get_rows,
    search_tiles,
)
from tileseek import Index, verify_index
from tileseek.search.ranking import Query
from tileseek.store.database import Store
from tileseek.vector_index import builder


def test_index_type_and_retraining_follow_the_row_count(tmp_path, tiny_bundle, monkeypatch):
    monkeypatch.setattr(builder, "MAX_FLAT_ROWS", 500)
    history = []
    with Store.create(tmp_path / "index", tiny_bundle) as store:
        for first, last in [(0, 20), (20, 21), (21, 30), (30, 50), (50, 70), (70, 120)]:
            SYNTHETIC_TILES.write(store, range(first, last))
            base = refresh_live_segments(store)
            history.append((base.kind, base.size, base.trained_on))
    assert history == [
        ("Flat", 500, 500),
        ("Flat", 500, 500),
        ("IVF32,PQ32x4fsr", 750, 750),
        ("IVF32,PQ32x4fsr", 1250, 750),
        ("IVF32,PQ32x4fsr", 1750, 1750),
        ("IVF64,PQ32x4fsr", 3000, 3000),
    ]
    assert len(list((tmp_path / "index" / "faiss").glob("tiles-*"))) == 1


@pytest.mark.parametrize(("deleted_count", "size"), [(1, 2750), (10, 2500)])
def test_base_segment_is_appended_to_until_many_rows_are_deleted(
    deleted_count, size, tmp_path, tiny_bundle, monkeypatch
):
    monkeypatch.setattr(builder, "MAX_FLAT_ROWS", 1000)
    with Store.create(tmp_path / "index", tiny_bundle) as store:
        SYNTHETIC_TILES.write(store, range(90))
        refresh_live_segments(store)
        SYNTHETIC_TILES.write(store, range(90, 110))
        delete_sources_at(store, [f"/synthetic/{n}" for n in range(deleted_count)])
        base = refresh_live_segments(store)
    assert (base.size, base.trained_on) == (size, 2250)
    assert verify_index(tmp_path / "index") == []
    with Index.open(tmp_path / "index") as index:
        for row in range(deleted_count * TILES_PER_SOURCE, 110 * TILES_PER_SOURCE, 97):
            vectors = (SYNTHETIC_TILES.quantized_vectors[row] / 32767).astype(np.float32)
            assert get_rows(search_tiles(index, Query(vectors[0], vectors[1:]), k=1)) == [row]

"""Ranking and filters against brute force, on synthetic vectors, with flat and IVF base segments and a tail."""

import shutil

import faiss
import numpy as np
import pytest
import shapely

from tests.support.store import delete_sources_at, refresh_live_segments
from tests.support.synthetic_tiles import (
    SOURCE_COUNT,
    SYNTHETIC_TILES,
    create_query,
    get_rows,
    search_tiles,
)
from tileseek import Index
from tileseek.store.database import Store
from tileseek.vector_index import builder, faiss_index


@pytest.fixture(scope="module", params=["Flat", "IVF64,PQ32x4fsr"])
def synthetic_directory(request, tmp_path_factory, tiny_bundle):
    """An index with most sources in the base segment, the rest in the tail, and deleted rows in both."""
    synthetic_directory = tmp_path_factory.mktemp("synthetic") / "index"
    with Store.create(synthetic_directory, tiny_bundle) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "MAX_FLAT_ROWS", 10**6 if request.param == "Flat" else 1000)
        patch.setattr(faiss_index, "_NPROBE", 48)  # Fewer than nlist.
        SYNTHETIC_TILES.write(store, range(100))
        refresh_live_segments(store)
        SYNTHETIC_TILES.write(store, range(100, SOURCE_COUNT))
        delete_sources_at(store, [f"/synthetic/{n}" for n in range(0, SOURCE_COUNT, 11)])
    with Index.open(synthetic_directory) as index:
        assert index.get_info().faiss == request.param
    return synthetic_directory


@pytest.fixture(scope="module")
def index(synthetic_directory):
    with Index.open(synthetic_directory) as index:
        yield index


@pytest.mark.parametrize("alpha", [0, 0.5, 0.9, 1])
def test_exact_search_equals_brute_force(index, alpha):
    for seed in range(3):
        expected, scores = SYNTHETIC_TILES.find_top_k(create_query(seed), alpha, 20)
        hits = search_tiles(index, create_query(seed), alpha=alpha, k=20, exact=True)
        assert get_rows(hits) == expected
        np.testing.assert_allclose([hit.score for hit in hits], scores, atol=1e-5)
        assert all(
            hit.score == pytest.approx(alpha * hit.global_score + (1 - alpha) * hit.local_score, abs=1e-6)
            for hit in hits
        )


@pytest.mark.parametrize("alpha", [0, 0.5, 0.9, 1])
def test_default_search_matches_brute_force(index, alpha):
    overlap_counts = [
        len(
            set(get_rows(search_tiles(index, create_query(seed), alpha=alpha)))
            & set(SYNTHETIC_TILES.find_top_k(create_query(seed), alpha, 10)[0])
        )
        for seed in range(20)
    ]
    assert np.mean(overlap_counts) >= 9.8


TRIANGLE = [(162, -18), (179, -18), (179, 18), (162, -18)]
FILTERS = {
    "wide box": (
        {"bbox": (160, -20, 178, 20)},
        SYNTHETIC_TILES.get_intersection_mask(shapely.box(160, -20, 178, 20)),
    ),
    "box across 180": (
        {"bbox": (179.5, -3, -179.5, 3)},
        SYNTHETIC_TILES.get_intersection_mask(shapely.box(179.5, -3, 180.5, 3)),
    ),
    "box with heights": (
        {"bbox": (-170, 0, 0, -165, 5, 9)},
        SYNTHETIC_TILES.get_intersection_mask(shapely.box(190, 0, 195, 5)),
    ),
    "box of one point": (
        {"bbox": (170, 5, 170, 5)},
        SYNTHETIC_TILES.get_intersection_mask(shapely.Point(170, 5)),
    ),
    "triangle": (
        {"intersects": {"type": "Polygon", "coordinates": [TRIANGLE]}},
        SYNTHETIC_TILES.get_intersection_mask(shapely.Polygon(TRIANGLE)),
    ),
    "thin line": (
        {"intersects": {"type": "LineString", "coordinates": [(161, -19), (179, 19)]}},
        SYNTHETIC_TILES.get_intersection_mask(shapely.LineString([(161, -19), (179, 19)])),
    ),
    "one day": ({"datetime": "2024-01-03"}, SYNTHETIC_TILES.source == 2),
    "one instant": ({"datetime": "2024-01-03T14:00:00+02:00"}, SYNTHETIC_TILES.source == 2),
    "until a day's end": (
        {"datetime": "../2024-01-04"},
        SYNTHETIC_TILES.has_date & (SYNTHETIC_TILES.source <= 3),
    ),
    "open end": (
        {"datetime": "2024-02-01T12:00:01Z/"},
        SYNTHETIC_TILES.has_date & (SYNTHETIC_TILES.source > 31),
    ),
    "bbox and interval": (
        {"bbox": (-180, -20, -160, 0), "datetime": "2024-01-10/2024-04-20"},
        SYNTHETIC_TILES.get_intersection_mask(shapely.box(180, -20, 200, 0))
        & SYNTHETIC_TILES.has_date
        & (SYNTHETIC_TILES.source >= 9)
        & (SYNTHETIC_TILES.source <= 110),
    ),
}


@pytest.mark.parametrize("max_brute_force_rows", [0, 10_000])
@pytest.mark.parametrize("name", FILTERS)
def test_filters_are_exact_and_return_k_hits(index, name, max_brute_force_rows, monkeypatch):
    monkeypatch.setattr(faiss_index, "_MAX_BRUTE_FORCE_ROWS", max_brute_force_rows)
    options, mask = FILTERS[name]
    matching_rows = np.flatnonzero(mask & SYNTHETIC_TILES.is_live)
    assert len(matching_rows) > 0
    query = create_query(1)
    assert (
        get_rows(search_tiles(index, query, k=1000, exact=True, **options))
        == SYNTHETIC_TILES.find_top_k(query, 0.9, 1000, mask)[0]
    )
    for k in (1, 10, 300):
        hits = get_rows(search_tiles(index, query, k=k, **options))
        assert len(hits) == min(k, len(matching_rows))
        assert set(hits) <= set(matching_rows)
        assert len(set(hits) & set(SYNTHETIC_TILES.find_top_k(query, 0.9, k, mask)[0])) >= 0.9 * len(hits)


def test_filter_without_matches_returns_no_hits(index):
    assert search_tiles(index, create_query(0), bbox=(0, 0, 1, 1)) == []


def test_date_filter_counts_undated_tiles(index):
    assert search_tiles(index, create_query(0), datetime="2024-01-01/..").undated == np.sum(
        SYNTHETIC_TILES.is_live & ~SYNTHETIC_TILES.has_date
    )
    assert search_tiles(index, create_query(0)).undated is None


def test_min_score_drops_lower_scores(index):
    expected, scores = SYNTHETIC_TILES.find_top_k(create_query(2), 0.9, 8)
    assert (
        get_rows(search_tiles(index, create_query(2), k=500, min_score=(scores[-2] + scores[-1]) / 2))
        == expected[:-1]
    )


def test_missing_base_segment_changes_no_result(synthetic_directory, tmp_path):
    shutil.copytree(synthetic_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("faiss"))
    with Index.open(tmp_path / "copy") as index:
        assert (
            get_rows(search_tiles(index, create_query(0), alpha=1))
            == SYNTHETIC_TILES.find_top_k(create_query(0), 1, 10)[0]
        )


class FakeGpuIndex:
    """Like a FAISS GPU index, this ignores selectors and rejects more than 2,048 results."""

    call_count = 0

    def __init__(self, index):
        self.index, self.add = index, index.add

    def search(self, vectors, count, params=None):
        assert count <= 2048
        self.call_count += 1
        return self.index.search(vectors, count)


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    return lambda clone: monkeypatch.setattr(faiss, "index_cpu_to_gpu", clone, raising=False)


def open_index_on_gpu(synthetic_directory):
    index = Index.open(synthetic_directory)
    with index.open_searcher() as searcher:
        searcher.state.galleries["tiles"].base.vectors.copy_to_gpu()
    return index


def test_gpu_returns_the_same_tiles(index, synthetic_directory, fake_gpu):
    clones = []
    fake_gpu(lambda resources, device, cpu: clones.append(FakeGpuIndex(cpu)) or clones[-1])
    with open_index_on_gpu(synthetic_directory) as gpu_index:
        assert gpu_index.get_info().faiss_device == "cuda"
        for options in [{}, {"k": 800}, *(options for options, _ in FILTERS.values())]:
            assert search_tiles(gpu_index, create_query(3), **options) == search_tiles(
                index, create_query(3), **options
            )
    assert clones[0].call_count > 0


def test_index_too_large_for_the_gpu_stays_on_the_cpu(index, synthetic_directory, fake_gpu):
    def raise_out_of_memory(*_):
        raise RuntimeError("cudaMalloc error out of memory")

    fake_gpu(raise_out_of_memory)
    with open_index_on_gpu(synthetic_directory) as gpu_index:
        assert gpu_index.get_info().faiss_device == "cpu"
        assert search_tiles(gpu_index, create_query(3)) == search_tiles(index, create_query(3))

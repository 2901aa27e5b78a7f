"""Updating an index from a loopback STAC API."""

import json
from functools import partial

import pytest

from tests.support.archives import get_counts, get_tile_ids, list_source_names
from tests.support.stac import serve_items
from tileseek import Index, remove_sources, update_index


@pytest.fixture
def update(tmp_path, tiny_bundle):
    return partial(update_index, tmp_path / "index", bundle=tiny_bundle, captions=["a road"])


@pytest.mark.parametrize("fault", ["later page", "first page", "no next link", "empty"])
def test_a_listing_that_was_not_read_to_its_end_prunes_nothing(server, update, fault):
    serve_items(server, 5, paging="post")
    assert update(f"{server.url}/v1/search").added == 5
    match fault:
        case "later page":
            server.add_fault("^POST", 500)
        case "first page":
            server.add_fault("/v1/search", 404)
        case "no next link":
            server.configure(paging="none")
        case "empty":
            server.configure(items=[])
    report = update(prune=True)
    assert (report.removed, report.tiles, report.missing) == (
        0,
        5,
        3 if fault in ("later page", "no next link") else 5,
    )


def test_a_failed_item_is_kept_while_a_deleted_one_is_pruned(tmp_path, server, update):
    items = serve_items(server, 4)
    update(f"{server.url}/v1/search")
    server.configure(items=items[:3])
    server.add_fault("data/0.tif", 403)
    assert get_counts(update(prune=True)) == {"unchanged": 2, "removed": 1, "missing": 1, "failed": 1}
    assert list_source_names(tmp_path / "index") == [
        f"{server.host}/naip/item-{number}" for number in range(3)
    ]


def test_overlapping_searches_share_an_item(tmp_path, server, update):
    items = serve_items(server, 3)
    first, second = (f"{server.url}/v1/search?ids={ids}" for ids in ("item-0,item-1", "item-1,item-2"))
    update(first)
    assert get_counts(update(second)) == {"added": 1, "unchanged": 2}

    server.add_fault("ids=item-1,item-2", 500)
    server.configure(items=[items[0], items[2]])
    assert update(prune=True).removed == 0  # The search that failed may still list item-1.
    server.configure(items=items, faults=[])
    assert remove_sources(tmp_path / "index", first).removed == 1
    assert get_counts(update(prune=True)) == {"unchanged": 2}


def test_one_item_is_removed_by_name_and_returns_by_its_url(tmp_path, server, update):
    serve_items(server, 3)
    update(f"{server.url}/v1/search")
    tile_ids = get_tile_ids(tmp_path / "index")
    assert remove_sources(tmp_path / "index", f"{server.host}/naip/item-1").removed == 1
    assert get_counts(update(f"{server.url}/v1/search?ids=item-1")) == {"unchanged": 2}
    assert get_counts(update(f"{server.url}/v1/collections/naip/items/item-1")) == {
        "added": 1,
        "unchanged": 2,
    }
    assert get_tile_ids(tmp_path / "index") == tile_ids


def test_a_search_is_indexed_after_its_host_was_removed(tmp_path, server, update):
    serve_items(server, 2)
    update(f"{server.url}/v1/search")
    assert remove_sources(tmp_path / "index", server.host).removed == 2
    assert get_counts(update(f"{server.url}/v1/search?ids=item-1")) == {"added": 1}


def test_a_time_range_matches_any_interval_that_it_intersects(tmp_path, server, update):
    items = serve_items(server, 2)
    items[0]["properties"] = {
        "datetime": None,
        "start_datetime": "2020-01-01T00:00:00Z",
        "end_datetime": "2020-12-31",
    }
    server.configure(items=items)
    update(f"{server.url}/v1/search")
    with Index.open(tmp_path / "index") as index:
        for interval in ("2020-06-15", "2020-12-31T23:00:00Z/2021-01-05", "../2020-01-01"):
            (hit,) = index.search_text("a road", datetime=interval)
            assert (hit.datetime, hit.start_datetime.month, hit.end_datetime.month) == (
                hit.start_datetime,
                1,
                12,
            )
        assert index.search_text("a road", datetime="2019-12-31") == []
        (hit,) = index.search_text("a road", datetime="2021-01-01/..")
        assert (hit.datetime.year, hit.end_datetime) == (2021, None)


def test_a_failed_item_is_reported_once_until_it_is_removed(tmp_path, server, update):
    serve_items(server, 2)
    update([f"{server.url}/v1/search", f"{server.url}/v1"])
    server.add_fault("data/0.tif", 403)
    assert [failure.source for failure in update().failed] == [f"{server.url}/naip/item-0"]
    remove_sources(tmp_path / "index", f"{server.url}/naip/item-0")
    assert get_counts(update()) == {"unchanged": 1}


@pytest.mark.parametrize("content", ["", '{"type": "Fea', '{"stac_version": "1.0.0", "type"'])
def test_a_local_document_that_is_cut_short_prunes_nothing(tmp_path, server, update, content):
    first, second, third = serve_items(server, 3)
    (directory := tmp_path / "items").mkdir()
    documents = {
        "a.json": first,
        "b.json": {"type": "FeatureCollection", "features": [second]},
        "c.json": third,
    }
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document))
    assert update(directory).added == 3
    for name in ("a.json", "b.json"):
        (directory / name).write_text(content)
    assert update(prune=True).tiles == 3
    for name in ("a.json", "b.json"):
        (directory / name).unlink()
    assert update(prune=True).removed == 2

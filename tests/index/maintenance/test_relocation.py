import json

import pytest

from tests.support.archives import get_counts, get_tile_ids, write_archive
from tests.support.imagery import create_landscape, to_planes, write_item, write_raster
from tileseek import Index, repoint_root, update_index
from tileseek.errors import InvalidRequestError


def test_nested_roots_move_with_their_parent(tmp_path, tiny_bundle):
    write_archive(tmp_path / "im/2019", 2)
    write_archive(tmp_path / "im/2020", 2, first=2)
    for name in ("im/2019", "im"):
        update_index(tmp_path / "index", tmp_path / name, bundle=tiny_bundle, captions=["a"])
    tile_ids = get_tile_ids(tmp_path / "index")
    repoint_root(tmp_path / "index", "im", (tmp_path / "im").rename(tmp_path / "new"))
    with Index.open(tmp_path / "index") as index:
        assert index.list_roots() == {"2019": f"{tmp_path}/new/2019", "im": f"{tmp_path}/new"}
        assert all(index.thumbnail(hit.id) for hit in index.search_text("a road"))
    assert get_counts(update_index(tmp_path / "index", prune=True)) == {"unchanged": 4}
    assert get_tile_ids(tmp_path / "index") == tile_ids
    with pytest.raises(InvalidRequestError, match="already the root im"):
        repoint_root(tmp_path / "index", "2019", tmp_path / "new")


@pytest.fixture
def catalog_index(tmp_path, tiny_bundle):
    """An index of `im/catalog.json`, whose two items have their assets in `im/data`."""
    for number in range(2):
        write_raster(tmp_path / f"im/data/{number}.tif", to_planes(create_landscape(seed=number)))
        write_item(tmp_path / f"im/items/{number}.json", {"visual": f"../data/{number}.tif"})
    links = [{"rel": "item", "href": f"items/{number}.json"} for number in range(2)]
    (tmp_path / "im/catalog.json").write_text(
        json.dumps({"type": "Catalog", "stac_version": "1.1.0", "links": links})
    )
    update_index(tmp_path / "index", tmp_path / "im/catalog.json", bundle=tiny_bundle, captions=["a"])
    return tmp_path / "index"


@pytest.mark.parametrize("damaged_file", ["catalog.json", "items/0.json"])
def test_an_unreadable_catalog_prunes_nothing_after_a_repoint(catalog_index, tmp_path, damaged_file):
    repoint_root(catalog_index, "im", (tmp_path / "im").rename(tmp_path / "new"))
    (tmp_path / "new" / damaged_file).write_text("{")
    report = update_index(catalog_index, prune=True)
    assert (report.removed, report.tiles, len(report.failed)) == (0, 2, 1)


def test_a_repointed_catalog_still_prunes_a_deleted_item(catalog_index, tmp_path):
    repoint_root(catalog_index, "im", (tmp_path / "im").rename(tmp_path / "new"))
    path = tmp_path / "new/catalog.json"
    path.write_text(path.read_text().replace("items/1.json", "items/0.json"))
    assert get_counts(update_index(catalog_index, prune=True)) == {"removed": 1, "unchanged": 1}

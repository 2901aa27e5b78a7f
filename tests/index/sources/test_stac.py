import json

import numpy as np
import pytest

from tests.support.imagery import (
    compute_min_correlation,
    create_landscape,
    discover_single_source,
    read_full_image,
    to_planes,
    write_item,
    write_raster,
)
from tileseek.sources.discovery import discover_sources

IMAGE = create_landscape(48, 48)
RED, GREEN, BLUE = to_planes(IMAGE).astype(np.uint16) * 20


def write_catalog(path, **links):
    link_records = [{"rel": rel, "href": href} for rel, hrefs in links.items() for href in hrefs]
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"type": "Catalog", "stac_version": "1.1.0", "id": "c", "links": link_records})
    )
    return path


def test_image_assets_of_one_item_are_one_source(tmp_path):
    write_raster(tmp_path / "visual.tif", to_planes(IMAGE))
    before = discover_single_source(tmp_path)
    write_raster(tmp_path / "analytic.tif", np.stack([BLUE, GREEN, RED]))
    write_raster(tmp_path / "small.png", to_planes(IMAGE), driver="PNG")
    assets = {
        "analytic": "./analytic.tif",
        "thumbnail": "small.png",
        "udm": "gone.tif",
        "visual": "visual.tif",
    }
    item = write_item(tmp_path / "item.json", assets)
    after = discover_single_source(tmp_path)
    assert after == discover_single_source(item)
    assert after.location == before.location
    assert after.signature != before.signature
    assert after.replaces == (f"{tmp_path}/analytic.tif", f"{tmp_path}/small.png")
    np.testing.assert_array_equal(read_full_image(tmp_path), IMAGE)
    np.testing.assert_array_equal(read_full_image(tmp_path, bands=(3, 2, 1), stretch="0,5100"), IMAGE)


@pytest.mark.parametrize(
    ("field", "key"), [("eo:bands", "common_name"), ("bands", "eo:common_name"), ("bands", "name")]
)
def test_item_defines_the_band_order(tmp_path, field, key):
    write_raster(tmp_path / "my scene.tif", np.stack([GREEN, BLUE, RED]))
    bands = [{key: name} for name in ("green", "blue", "red")]
    write_item(tmp_path / "item.json", {"data": {"href": "my%20scene.tif", field: bands}})
    assert compute_min_correlation(read_full_image(tmp_path), IMAGE) > 0.98


@pytest.mark.parametrize("files", [("x", "y", "z"), ("L8_B4", "L8_B3", "L8_B2")])
def test_item_groups_local_band_files_despite_remote_hrefs(tmp_path, files):
    assets = {}
    for color, name, data in zip(("red", "green", "blue"), files, (RED, GREEN, BLUE), strict=True):
        write_raster(tmp_path / f"{name}.tif", data)
        assets[color] = f"http://127.0.0.1:9/originals/{name}.tif"
    before = {source.location for source in discover_sources(str(tmp_path)).sources}
    write_item(tmp_path / "item.json", assets)
    assert discover_single_source(tmp_path).location in before
    assert compute_min_correlation(read_full_image(tmp_path), IMAGE) > 0.98


def test_catalog_children_are_visited_once(tmp_path):
    for name in "abc":
        write_raster(tmp_path / f"data/{name}.tif", RED)
        write_item(tmp_path / f"sub/{name}.json", {"data": f"../data/{name}.tif"})
    write_catalog(
        tmp_path / "sub/collection.json",
        item=["a.json", "./b.json"],
        child=["../catalog.json"],
        root=["c.json"],
    )
    root = write_catalog(tmp_path / "catalog.json", child=["sub/collection.json"])
    listing = discover_sources(str(root))
    assert [source.location for source in listing.sources] == [f"{tmp_path}/data/{name}.tif" for name in "ab"]
    assert listing.failures == []
    (tmp_path / "sub/b.json").unlink()
    (failure,) = discover_sources(str(root)).failures
    assert failure.location == str(root)
    assert "b.json" in failure.reason


@pytest.mark.parametrize(
    ("corrupt_text", "reason"),
    [
        (lambda text: text[:-5], "not valid JSON"),
        (lambda text: text.replace("Feature", "feature"), "type"),
        (lambda text: text.replace("href", "ref"), "the asset data has no href"),
        (lambda text: text.replace("2021-06-01T10:00:00Z", "01/06/2021"), "01/06/2021"),
    ],
)
def test_malformed_item_is_reported_and_its_image_is_discovered(tmp_path, corrupt_text, reason):
    write_raster(tmp_path / "a.tif", RED)
    item = write_item(tmp_path / "item.json", {"data": "a.tif"})
    item.write_text(corrupt_text(item.read_text()))
    listing = discover_sources(str(tmp_path))
    assert [source.location for source in listing.sources] == [f"{tmp_path}/a.tif"]
    assert reason in listing.failures[0].reason

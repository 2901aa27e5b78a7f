"""STAC documents and assets over HTTP."""

import json

import numpy as np

from tests.support.imagery import (
    create_landscape,
    discover_single_source,
    read_full_image,
    to_planes,
    write_item,
    write_raster,
)
from tileseek.imagery.options import ReadOptions
from tileseek.sources.discovery import discover_sources
from tileseek.sources.providers import open_source
from tileseek.storage.credentials import Credentials

IMAGE = create_landscape(48, 48)


def test_paginated_search_is_followed(tmp_path, server):
    write_raster(tmp_path / "data/a.tif", to_planes(IMAGE))
    for page, links in (("search", [{"rel": "next", "href": "page2"}]), ("page2", [])):
        item = json.loads(write_item(tmp_path / f"{page}-item.json", {"visual": "data/a.tif"}).read_text())
        (tmp_path / page).write_text(
            json.dumps({"type": "FeatureCollection", "features": [item], "links": links})
        )
    sources = discover_sources(f"{server.url}/search").sources
    assert [source.location for source in sources] == [
        f"{server.url}/search#{page}-item" for page in ("page2", "search")
    ]
    with open_source(
        sources[0].location, sources[0].spec, ReadOptions(), Credentials(sources[0].urls)
    ) as scene:
        np.testing.assert_array_equal(next(scene.tiles(48)).pixels, IMAGE)


def test_local_item_may_have_remote_assets(tmp_path, server):
    write_raster(tmp_path / "data/a.tif", to_planes(IMAGE))
    item = write_item(tmp_path / "items/a.json", {"visual": f"{server.url}/data/a.tif?token=1"})
    assert discover_single_source(item.parent).location == str(item)
    np.testing.assert_array_equal(read_full_image(item.parent), IMAGE)


def test_remote_item_cannot_reference_a_local_file(tmp_path, server):
    path = write_raster(tmp_path / "a.tif", to_planes(IMAGE))
    write_item(tmp_path / "item.json", {"visual": path.as_uri()})
    listing = discover_sources(f"{server.url}/item.json")
    assert (listing.sources, len(listing.failures)) == ([], 1)

"""Discovery from a loopback STAC API."""

import json

import numpy as np
import pytest

from tests.support.imagery import (
    create_landscape,
    discover_single_source,
    read_full_image,
    to_planes,
    write_raster,
)
from tests.support.stac import create_item, route_through_proxy, serve_items
from tileseek.sources.discovery import discover_sources
from tileseek.sources.spec import SourceSpec
from tileseek.sources.stac import crawler
from tileseek.storage import planetary_computer

PIXELS = create_landscape(48, 48)


def list_item_ids(listing):
    return [source.location.rpartition("/")[2] for source in listing.sources]


def write_page(path, features, **fields):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **fields}))


@pytest.mark.parametrize("paging", ["get", "post", "merge"])
def test_every_page_of_a_search_is_read_with_its_parameters(server, paging):
    serve_items(server, 7, paging=paging)
    expected = [f"item-{number}" for number in (0, 2, 3, 5, 6)]
    listing = discover_sources(
        f"{server.url}/v1/search?collections=naip&bbox=1,2,3,4&ids={','.join(expected)}"
    )
    assert [source.location for source in listing.sources] == [
        f"{server.url}/naip/{item_id}" for item_id in expected
    ]
    assert listing.is_complete
    assert len(
        server.list_requests(r'(?s)^POST.*"bbox": \[1.0, 2.0' if paging == "merge" else "^POST")
    ) == 2 * (paging != "get")


@pytest.mark.parametrize("path", ["", "/", "/collections", "/search"])
def test_each_entry_point_lists_all_collections(server, path):
    items = serve_items(server, 5)
    server.configure(items=[item | {"collection": f"c{number % 3}"} for number, item in enumerate(items)])
    listing = discover_sources(f"{server.url}/v1{path}")
    assert (sorted(list_item_ids(listing)), listing.failures) == ([item["id"] for item in items], [])


def test_an_item_is_the_same_source_by_any_route(server):
    serve_items(server, 1)
    paths = ("search", "collections/naip", "collections/naip/items", "collections/naip/items/item-0")
    sources = [discover_single_source(f"{server.url}/v1/{path}") for path in paths]
    assert len({(source.location, source.signature, source.spec) for source in sources}) == 1


def test_an_empty_page_is_not_a_failure_and_does_not_end_the_listing(tmp_path, server):
    listing = discover_sources(f"{server.url}/v1/search")
    assert (listing.sources, listing.failures) == ([], [])
    write_page(tmp_path / "first", [], links=[{"rel": "next", "href": "second"}])
    write_page(tmp_path / "second", serve_items(server, 1))
    assert list_item_ids(discover_sources(f"{server.url}/first")) == ["item-0"]


@pytest.mark.parametrize("fault", [403, 404, 429, "href", "datetime", "assets", "scheme"])
def test_a_bad_item_fails_alone(server, fault):
    items = serve_items(server, 5)
    match fault:
        case "href":
            del items[0]["assets"]["visual"]["href"]
        case "datetime":
            items[0]["properties"]["datetime"] = "yesterday"
        case "assets":
            items[0]["assets"] = {}
        case "scheme":
            items[0]["assets"]["visual"]["href"] = "az://container/0.tif"
        case status:
            server.add_fault("data/0.tif", status)
    items[1]["assets"]["thumbnail"] = {"type": "image/png"}
    server.configure(items=items)
    listing = discover_sources(f"{server.url}/v1/search")
    assert list_item_ids(listing) == ["item-1", "item-2", "item-3", "item-4"]
    (failure,) = listing.failures
    assert failure.location == f"{server.url}/naip/item-0"
    assert {"assets": "no image asset", "scheme": "az://container/0.tif"}.get(
        fault, str(fault)
    ) in failure.reason
    assert listing.is_complete


@pytest.mark.parametrize(
    ("link", "reason"),
    [
        ({"href": "first"}, "cycle"),
        ({"href": "absent"}, "404"),
        ({"href": "ftp://example.invalid/2"}, "cannot follow"),
        ({"href": "file:///etc/hostname"}, "cannot follow"),
        ({"href": "second", "method": "DELETE"}, "unsupported method"),
        ({}, "cannot follow"),
    ],
)
def test_a_next_link_that_cannot_be_followed_makes_the_listing_incomplete(tmp_path, server, link, reason):
    write_page(tmp_path / "first", serve_items(server, 1), links=[{"rel": "next", **link}])
    listing = discover_sources(f"{server.url}/first")
    assert (list_item_ids(listing), listing.is_complete) == (["item-0"], False)
    assert reason in listing.failures[0].reason


def test_a_search_past_the_item_limit_is_refused_at_its_first_page(server, monkeypatch):
    monkeypatch.setattr(crawler, "MAX_ITEMS", 4)
    serve_items(server, 5)
    assert "narrow the search" in discover_sources(f"{server.url}/v1/search").failures[0].reason
    assert not server.list_requests("token=|data/")


def test_different_items_with_one_identity_are_reported(server):
    server.configure(items=[item | {"id": "same"} for item in serve_items(server, 2)])
    listing = discover_sources(f"{server.url}/v1/search")
    assert len(listing.sources) == 1
    assert "two items with different assets" in listing.failures[0].reason


def test_relative_references_follow_a_redirect(tmp_path, server):
    write_raster(tmp_path / "moved/items/a.tif", to_planes(PIXELS))
    (tmp_path / "moved/items/a.json").write_text(json.dumps(create_item("a", {"visual": "./a.tif"})))
    catalog = {"type": "Catalog", "stac_version": "1.1.0", "links": [{"rel": "item", "href": "items/a.json"}]}
    (tmp_path / "moved/catalog.json").write_text(json.dumps(catalog))
    server.add_fault("^GET /catalog.json", 302, headers={"Location": "/moved/catalog.json"})
    np.testing.assert_array_equal(read_full_image(f"{server.url}/catalog.json"), PIXELS)


@pytest.mark.parametrize(
    ("coarse", "fine"),
    [
        ({"gsd": 60}, {"gsd": 10}),
        ({"proj:shape": [8, 8]}, {"proj:shape": [48, 48]}),
        ({"raster:bands": [{"spatial_resolution": 20}]}, {"raster:bands": [{"spatial_resolution": 10}]}),
        ({"roles": ["visual", "overview"]}, {}),
    ],
)
def test_the_finest_visual_asset_is_selected(tmp_path, server, coarse, fine):
    write_raster(tmp_path / "fine.tif", to_planes(PIXELS))
    assets = {
        "a": {"href": "/coarse.tif", "roles": ["visual"]} | coarse,
        "b": {"href": "/fine.tif", "roles": ["visual"]} | fine,
    }
    for ordered in (assets, dict(reversed(assets.items()))):
        server.configure(items=[create_item("a", ordered)])
        np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)


def test_the_resolution_in_an_asset_key_counts(tmp_path, server):
    for band in "234":
        write_raster(tmp_path / f"B0{band}_10m.tif", PIXELS[..., 0])
    keys = ["TCI_60m", *(f"B0{band}_{metres}m" for metres in (20, 10) for band in "234")]
    server.configure(items=[create_item("a", {key: f"/{key}.tif" for key in keys})])
    spec = SourceSpec.from_json(discover_single_source(f"{server.url}/v1/search").spec)
    assert (spec.visual, spec.band_files) == (
        None,
        {band: f"{server.url}/B0{band}_10m.tif" for band in (2, 3, 4)},
    )


@pytest.mark.parametrize(
    "href", ["/forbidden.tif", "s3://bucket/forbidden.tif", "ftp://example.invalid/a.tif", None]
)
def test_an_alternate_is_used_if_the_href_cannot_be_read(tmp_path, server, href):
    write_raster(tmp_path / "a.tif", to_planes(PIXELS))
    server.add_fault("forbidden", 403)
    asset = {"href": href, "type": "image/tiff", "alternate": {"https": {"href": f"{server.url}/a.tif"}}}
    server.configure(items=[create_item("a", {"visual": asset})])
    np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)


def test_a_public_gs_asset_is_read_over_http(tmp_path, server):
    write_raster(tmp_path / "public/a b.tif", to_planes(PIXELS))
    server.configure(items=[create_item("a", {"visual": "gs://public/a b.tif"})])
    np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)


def test_an_item_older_than_stac_1_is_migrated(tmp_path, server):
    write_raster(tmp_path / "a.tif", to_planes(PIXELS)[::-1])
    bands = [{"name": name, "common_name": name} for name in ("blue", "green", "red")]
    item = create_item("a", {"data": {"href": "/a.tif", "eo:bands": [0, 1, 2]}}, **{"eo:bands": bands})
    server.configure(items=[item | {"stac_version": "0.9.0", "stac_extensions": ["eo"], "links": []}])
    np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)


def test_planetary_computer_assets_are_signed_when_they_are_read(server, monkeypatch):
    monkeypatch.setattr(planetary_computer, "_tokens", {})
    route_through_proxy(monkeypatch, server)
    serve_items(
        server, 1, base_url="http://naipeuwest.blob.core.windows.net", secret="sv=1&sig=first", paging="post"
    )
    source = discover_single_source(f"{server.url}/v1/search")
    assert "sig=" not in repr(source)
    np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)
    assert len(server.list_requests("^GET /sas/naipeuwest/data\n")) == 1
    server.configure(secret="sv=1&sig=second")  # The first token expires.
    np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)
    assert len(server.list_requests("^GET /sas/")) == 2


def test_no_token_is_requested_for_a_readable_blob(server, monkeypatch):
    monkeypatch.setattr(planetary_computer, "_tokens", {})
    route_through_proxy(monkeypatch, server)
    serve_items(server, 1, base_url="http://public.blob.core.windows.net")
    np.testing.assert_array_equal(read_full_image(f"{server.url}/v1/search"), PIXELS)
    assert not server.list_requests("/sas/")


@pytest.mark.parametrize(
    ("query", "is_renewed"), [("?sv=1&sig=expired", False), ("?sv=1&skoid=a&sig=expired", True)]
)
def test_only_an_expired_token_of_planetary_computers_kind_is_replaced(
    server, monkeypatch, query, is_renewed
):
    monkeypatch.setattr(planetary_computer, "_tokens", {})
    route_through_proxy(monkeypatch, server)
    serve_items(server, 1, base_url="http://account.blob.core.windows.net", query=query, secret="sig=current")
    listing = discover_sources(f"{server.url}/v1/search")
    assert len(listing.sources) == len(server.list_requests("^GET /sas/")) == is_renewed
